"""Labels image files one batch at a time, with the decoding and preprocessing of `evaluate`."""

import csv
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TextIO

import numpy as np
import torch
from PIL import Image
from timm.data import ImageNetInfo, infer_imagenet_subset

from timm_hdarts.data.image import decode_image, translate_decoding_errors
from timm_hdarts.data.readers.base import disambiguate_class_names
from timm_hdarts.data.readers.image_folder import filter_images, list_directory
from timm_hdarts.errors import InputError, require_range
from timm_hdarts.interop.classifier import Classifier, load_classifier
from timm_hdarts.training.config import Precision, RunOptions, Settings, autocast
from timm_hdarts.training.interrupts import translate_oom_errors
from timm_hdarts.training.predictions import select_top_classes
from timm_hdarts.utils.logging import logger
from timm_hdarts.utils.tables import escape_spreadsheet_text

_MAX_DEFAULT_THREADS = 8


@dataclass(frozen=True)
class Prediction:
    """The result for one file.

    Attributes:
        path: The file's path, which starts with the path that it was found under.
        probabilities: The probability of each of the `top_k` classes, by name, in descending order.
        error: Why the file or directory could not be read, in which case `probabilities` is empty.
    """

    path: str
    probabilities: dict[str, float]
    error: str | None = None

    @property
    def label(self) -> str | None:
        """The most probable class, or None after an error."""
        return next(iter(self.probabilities), None)

    @property
    def probability(self) -> float | None:
        """The probability of `label`."""
        return next(iter(self.probabilities.values()), None)


def predict(
    model: str | os.PathLike[str],
    paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    *,
    top_k: int = 1,
    batch_size: int = 128,
    precision: Precision = "fp32",
    options: RunOptions | None = None,
) -> Iterator[Prediction]:
    """Returns an iterator over the prediction for each image. It reads one batch at a time.

    An unreadable file is logged as a warning and gives a `Prediction` with an `error`.

    Args:
        model: A model directory, a run directory, `hf-hub:USER/REPO`, a timm name with pretrained weights, or an .onnx
            file from `export_onnx`.
        paths: One or more image files or directories. Directories are searched recursively.
        top_k: The maximum number of classes for each image.
        batch_size: The images per step.
        precision: "fp32", or "bf16" for autocast. An ONNX file has its own precision.
        options: The device, and the number of decoding threads as `workers`.
    """
    require_range("top_k", top_k, 1, 1_000_000)
    require_range("batch_size", batch_size, 1, 1_000_000)
    Settings(precision=precision)
    options = options or RunOptions()
    roots = [os.path.expanduser(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]  # noqa: PTH111
    thread_count = min(_MAX_DEFAULT_THREADS, torch.get_num_threads()) if options.workers is None else options.workers
    predictor = _Predictor(load_classifier(model, options.device), roots, top_k, precision)
    return predictor.iterate_predictions(batch_size, thread_count)


def write_predictions(predictions: Iterable[Prediction], file: TextIO) -> tuple[int, int]:
    """Writes one CSV row for each image and class. Returns the numbers of labeled images and of errors.

    Args:
        predictions: The result of `predict`.
        file: The text stream to write to.

    Raises:
        InputError: If no image was labeled. Nothing has then been written.
    """
    writer = csv.writer(file, lineterminator="\n")
    # With this terminator, the minimal quoting of Python 3.11 lets a carriage return split a row.
    quoting_writer = csv.writer(file, lineterminator="\n", quoting=csv.QUOTE_ALL)
    image_count = error_count = 0
    for prediction in predictions:
        if prediction.error:
            error_count += 1
            continue
        if not image_count:
            writer.writerow(["path", "label", "probability"])
        image_count += 1
        for label, probability in prediction.probabilities.items():
            row = escape_spreadsheet_text(prediction.path), escape_spreadsheet_text(label), f"{probability:.6g}"
            (quoting_writer if "\r" in prediction.path + label else writer).writerow(row)
    if not image_count:
        raise InputError("none of the paths is or contains a readable image")
    return image_count, error_count


class _File(NamedTuple):
    path: str
    error: str | None = None
    pixels: np.ndarray | None = None  # (row, column, channel), once it is loaded
    bit_depth: int | None = None  # the depth that a 16-bit file was scaled from


class _Predictor:
    def __init__(self, classifier: Classifier, roots: list[str], top_k: int, precision: Precision) -> None:
        self.classifier, self.roots, self.top_k, self.precision = classifier, roots, top_k, precision
        self.transform = classifier.config.create_transform()
        self.mean, self.std = (
            255 * torch.tensor(x, device=classifier.device) for x in (classifier.mean, classifier.std)
        )
        self.bit_depth = classifier.config.bit_depth
        self.classes = _describe_wordnet_ids(classifier.classes)

    def iterate_predictions(self, batch_size: int, thread_count: int) -> Iterator[Prediction]:
        files = _find_images(self.roots)
        with ThreadPoolExecutor(max(1, thread_count)) as pool:
            map_files: Callable[..., Iterator[_File]] = pool.map if thread_count > 1 else map
            while batch := list(islice(files, batch_size)):
                samples = list(map_files(self._load_pixels, batch))
                results = iter(self._classify([sample.pixels for sample in samples if sample.pixels is not None]))
                for sample in samples:
                    if sample.error:
                        logger.warning(f"skipped {sample.error}")
                    if self.bit_depth and (sample.bit_depth or 0) > self.bit_depth:
                        logger.warning(
                            f"{sample.path} is scaled from {sample.bit_depth} bits, because its samples exceed the "
                            f"{self.bit_depth} bits that the model was trained on."
                        )
                    yield Prediction(sample.path, {} if sample.error else next(results), sample.error)

    def _load_pixels(self, file: _File) -> _File:
        if file.error:
            return file
        try:
            with translate_decoding_errors(lambda: file.path), Image.open(file.path) as image:
                decoded = decode_image(image, lambda: Image.open(file.path), self.bit_depth)
                pixels = self.transform(decoded.image)
        except InputError as error:
            return file._replace(error=str(error))
        return file._replace(pixels=pixels, bit_depth=decoded.bit_depth)

    @torch.no_grad()
    def _classify(self, pixels: list[np.ndarray]) -> list[dict[str, float]]:
        if not pixels:
            return []
        device = self.classifier.device
        with translate_oom_errors():
            images = (torch.from_numpy(np.ascontiguousarray(np.stack(pixels))).to(device) - self.mean) / self.std
            with autocast(device, self.precision):
                logits = self.classifier.forward(images.permute(0, 3, 1, 2))
        probabilities, indices = (x.tolist() for x in select_top_classes(logits, self.top_k))
        return [
            {self.classes[index]: probability for index, probability in zip(*row, strict=True)}
            for row in zip(indices, probabilities, strict=True)
        ]


def _describe_wordnet_ids(classes: list[str]) -> list[str]:
    """Returns readable names if `classes` are the WordNet IDs of one of timm's ImageNet label sets."""
    subset = infer_imagenet_subset({"num_classes": len(classes)})
    if subset is None or classes != (label_set := ImageNetInfo(subset)).label_names():
        return classes
    return disambiguate_class_names(list(map(label_set.label_name_to_description, classes)))


def _find_images(roots: list[str]) -> Iterator[_File]:
    """Yields each root that is not a directory, whatever its extension, and the images below each that is."""
    for root in roots:
        if not os.path.isdir(root):  # noqa: PTH112 - Path.is_dir raises PermissionError
            yield _File(root)
            continue
        files = _walk_directory(root, set())
        yield next(files, _File(root, f"{root}: the directory contains no image files"))
        yield from files


def _walk_directory(directory: str, visited: set[Path]) -> Iterator[_File]:
    """Unlike a dataset's listing, it continues after an unreadable directory."""
    if (resolved := Path(directory).resolve()) in visited:
        return
    visited.add(resolved)
    try:
        subdirectories, names = list_directory(resolved)
    except OSError as error:
        yield _File(directory, f"{directory}: {error.strerror}")
        return
    prefix = directory.removesuffix(os.sep) + os.sep
    yield from (_File(prefix + name) for name in sorted(filter_images(names)))
    for name in sorted(subdirectories):
        yield from _walk_directory(prefix + name, visited)
