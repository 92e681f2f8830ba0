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
    """The result of one class that has images.

    Attributes:
        name: The name of the class.
        images: The number of images with this label.
        correct: The number of those that were classified correctly.
        top1: Their top-1 accuracy (the recall) in percent.
        top1_interval: The 95% Wilson interval of `top1`.
        precision: The percentage of the predictions of this class that were correct, or None if there were none.
        confusions: The number of its images that were predicted as each other class, in descending order.
    """

    name: str
    images: int
    correct: int
    top1: float
    top1_interval: tuple[float, float]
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
        per_class: The result of each class that has images, in the order of the model's logits.
        confusion_matrix: The image counts by label (row) and prediction (column), in the order of `per_class`. It is
            None above `MAX_DENSE_CLASSES` classes. `per_class` always has all nonzero counts, including the
            predictions of classes without images.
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
        """Returns the mean top-1 accuracy of the classes."""
        return fmean(entry.top1 for entry in self.per_class)

    def rank_classes(self) -> list[ClassAccuracy]:
        """Returns the classes from the lowest accuracy to the highest."""
        return sorted(self.per_class, key=lambda x: (x.correct / x.images, -x.images))

    def select_confused_classes(self) -> list[ClassAccuracy]:
        """Returns all classes if they can be displayed, else those of the most frequent confusions."""
        if len(self.per_class) <= MAX_DISPLAYED_CLASSES:
            return self.per_class
        classes = {entry.name: entry for entry in self.per_class}
        pairs = [(count, x.name, name) for x in self.per_class for name, count in x.confusions.items()]
        names = dict.fromkeys(name for _, *pair in sorted(pairs, key=lambda pair: -pair[0]) for name in pair)
        return [classes[name] for name in names if name in classes][:MAX_DISPLAYED_CLASSES]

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
    present_labels = np.unique(labels).tolist()
    per_class = [_summarize_class(classes[x], rows[x], prediction_counts[x]) for x in present_labels]
    matrix = None
    if len(per_class) <= MAX_DENSE_CLASSES:
        names = [entry.name for entry in per_class]
        matrix = [[rows[label].get(name, 0) for name in names] for label in present_labels]
    correct_count = int((labels == predicted).sum())
    return Accuracy(
        top1=100 * correct_count / len(labels),
        top5=100 * top5_count / len(labels),
        images=len(labels),
        split=split,
        excluded_images=excluded_count,
        top1_interval=compute_wilson_interval(correct_count, len(labels)),
        per_class=per_class,
        confusion_matrix=matrix,
    )


def _summarize_class(name: str, row: dict[str, int], prediction_count: int) -> ClassAccuracy:
    image_count, correct_count = sum(row.values()), row.get(name, 0)
    return ClassAccuracy(
        name=name,
        images=image_count,
        correct=correct_count,
        top1=100 * correct_count / image_count,
        top1_interval=compute_wilson_interval(correct_count, image_count),
        precision=100 * correct_count / prediction_count if prediction_count else None,
        confusions={other: count for other, count in row.items() if other != name},
    )
