"""The statistics of a classifier's errors. They take memory in proportion to the images plus the classes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import NormalDist, fmean
from typing import NamedTuple

import numpy as np

MAX_DENSE_CLASSES = 2000
MAX_DISPLAYED_CLASSES = 24
_Z_SCORE = NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class ClassAccuracy:
    """The result of one class. A percentage of zero images is None.

    Attributes:
        name: The name of the class.
        images: The number of images with this label.
        correct: The number of those that were classified correctly.
        top1: Their top-1 accuracy (the recall) in percent.
        top1_interval: The 95% Wilson interval of `top1`.
        precision: The percentage of the predictions of this class that were correct.
        confusions: The number of its images that were predicted as each other class, in descending order.
    """

    name: str
    images: int
    correct: int
    top1: float | None
    top1_interval: tuple[float, float] | None
    precision: float | None
    confusions: dict[str, int]

    def count_predictions(self, name: str) -> int:
        """Returns the number of this class's images that were predicted as the class `name`."""
        return self.correct if name == self.name else self.confusions.get(name, 0)


@dataclass(frozen=True)
class Accuracy:
    """The fields are the keys of `hdarts eval --json`.

    Attributes:
        top1: The top-1 accuracy in percent.
        top5: The top-5 accuracy in percent.
        images: The number of images that were scored.
        split: The name of their split.
        excluded_images: The number of images that were left out because the model was trained on them.
        top1_interval: The 95% Wilson interval of `top1`.
        per_class: The result of each of the model's classes, in the order of its logits.
        confusion_matrix: The image counts by label (row) and prediction (column), in the order of `per_class`. It is
            None above `MAX_DENSE_CLASSES` classes, where `per_class` still has all nonzero counts.
    """

    top1: float
    top5: float
    images: int
    split: str
    excluded_images: int
    top1_interval: tuple[float, float]
    per_class: list[ClassAccuracy] = field(repr=False)
    confusion_matrix: list[list[int]] | None = field(repr=False)

    def compute_balanced_top1(self) -> float:
        """Returns the mean top-1 accuracy of the classes that have images."""
        return fmean(entry.top1 for entry in self.per_class if entry.top1 is not None)

    def rank_classes(self) -> list[ClassAccuracy]:
        """Returns the classes that have images, from the lowest accuracy to the highest."""
        return sorted((x for x in self.per_class if x.images), key=lambda x: (x.correct / x.images, -x.images))

    def get_occurring_classes(self) -> list[ClassAccuracy]:
        """Returns the classes that occur as a label or as a prediction."""
        return [entry for entry in self.per_class if entry.images or entry.precision is not None]

    def select_confused_classes(self) -> list[ClassAccuracy]:
        """Returns all occurring classes if they can be displayed, else the most often confused pairs."""
        classes = {entry.name: entry for entry in self.get_occurring_classes()}
        if len(classes) <= MAX_DISPLAYED_CLASSES:
            return list(classes.values())
        pairs = [(count, x.name, name) for x in self.per_class for name, count in x.confusions.items()]
        names = dict.fromkeys(name for _, *pair in sorted(pairs, key=lambda pair: -pair[0]) for name in pair)
        return [classes[name] for name in list(names)[:MAX_DISPLAYED_CLASSES]]

    def format_summary(self) -> str:
        text = f"top-1 {self.top1:.2f}%, top-5 {self.top5:.2f}% on the {self.split} images ({self.images:,})"
        excluded = f", without {self.excluded_images:,} that the model was trained on" if self.excluded_images else ""
        return text + excluded


class Mistake(NamedTuple):
    image_name: str
    label: str
    prediction: str
    probability: float
    thumbnail: bytes | None  # a JPEG file, or None if the image has become unreadable


class ErrorAnalysis(NamedTuple):
    accuracy: Accuracy
    mistakes: list[Mistake]  # the most confident first


def compute_wilson_interval(correct_count: int, image_count: int) -> tuple[float, float]:
    """Returns the 95% Wilson score interval of an accuracy, in percent.

    Args:
        correct_count: The number of correct predictions.
        image_count: The number of predictions; at least 1.
    """
    wrong_count = image_count - correct_count
    center, denominator = correct_count + _Z_SCORE**2 / 2, image_count + _Z_SCORE**2
    radius = _Z_SCORE * math.sqrt(correct_count * wrong_count / image_count + _Z_SCORE**2 / 4)
    lower, upper = (100 * bound / denominator for bound in (center - radius, center + radius))
    return lower if correct_count else 0.0, upper if wrong_count else 100.0


def summarize_predictions(
    labels: np.ndarray, predicted: np.ndarray, top5_count: int, classes: Sequence[str], split: str, excluded_count: int
) -> Accuracy:
    """Returns the statistics of at least one prediction.

    Args:
        labels: The index in `classes` of each image's label.
        predicted: The index in `classes` of each image's prediction.
        top5_count: The number of images whose label is among the five highest logits.
        classes: The distinct class names.
        split: See `Accuracy.split`.
        excluded_count: See `Accuracy.excluded_images`.
    """
    pairs, pair_counts = np.unique(labels.astype(np.int64) * len(classes) + predicted, return_counts=True)
    rows: list[dict[str, int]] = [{} for _ in classes]
    for index in np.argsort(-pair_counts, kind="stable"):
        label, prediction = divmod(int(pairs[index]), len(classes))
        rows[label][classes[prediction]] = int(pair_counts[index])
    prediction_counts = np.bincount(predicted, minlength=len(classes)).tolist()
    matrix = None
    if len(classes) <= MAX_DENSE_CLASSES:
        matrix = np.zeros((len(classes), len(classes)), np.int64)
        matrix.flat[pairs] = pair_counts
    correct_count = int((labels == predicted).sum())
    return Accuracy(
        top1=100 * correct_count / len(labels),
        top5=100 * top5_count / len(labels),
        images=len(labels),
        split=split,
        excluded_images=excluded_count,
        top1_interval=compute_wilson_interval(correct_count, len(labels)),
        per_class=list(map(_summarize_class, classes, rows, prediction_counts)),
        confusion_matrix=None if matrix is None else matrix.tolist(),
    )


def _summarize_class(name: str, row: dict[str, int], prediction_count: int) -> ClassAccuracy:
    image_count, correct_count = sum(row.values()), row.get(name, 0)
    return ClassAccuracy(
        name=name,
        images=image_count,
        correct=correct_count,
        top1=100 * correct_count / image_count if image_count else None,
        top1_interval=compute_wilson_interval(correct_count, image_count) if image_count else None,
        precision=100 * correct_count / prediction_count if prediction_count else None,
        confusions={other: count for other, count in row.items() if other != name},
    )
