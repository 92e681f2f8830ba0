"""Reads a map-style `torch.utils.data.Dataset`."""

import bisect
import hashlib
import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sized
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, IterableDataset, Subset
from torchvision.datasets import DatasetFolder

from timm_hdarts.data.columns import ColumnNames, find_named_column
from timm_hdarts.data.image import translate_decoding_errors
from timm_hdarts.data.labels import ClassNames
from timm_hdarts.data.readers.base import PixelReader
from timm_hdarts.errors import InputError
from timm_hdarts.utils.logging import track_progress

_DETERMINISM_PROBE_COUNT = 32


class TorchDatasetReader(PixelReader):
    """Items are (image, label) pairs or mappings. Each is read once here, because nothing else identifies them."""

    def __init__(self, name: str, dataset: Any, columns: ColumnNames) -> None:
        if isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized) or not len(dataset):
            raise InputError(f"{name} must be a map-style Dataset with a length of at least 1")
        self.name = name
        self.columns = columns
        self.dataset: Any = dataset
        self.version, values = index_items(self, len(dataset), self._read_item)
        self.assign_labels(values, find_class_names(dataset), f"the labels of {name}")

    def read_image(self, index: int) -> Image.Image:
        return self._read_item(index)[0]

    def read_source_file(self, index: int, content: bytes) -> bytes | None:
        path = find_source_path(self.dataset, index)
        return path.read_bytes() if path else None

    def get_image_name(self, index: int) -> str:
        return f"item {index} of {self.name}"

    def _read_item(self, index: int) -> tuple[Image.Image, Any]:
        item = self.dataset[index]
        if isinstance(item, Mapping):
            image = item[find_named_column(self.columns.image or "image", list(item), "it")]
            label_key = find_named_column(self.columns.label, list(item), "it") if self.columns.label else "label"
            return convert_to_image(image), item.get(label_key)
        image, label, *_ = (*item, None) if isinstance(item, tuple | list) else (item, None)
        return convert_to_image(image), label


def index_items(
    reader: PixelReader, item_count: int, read_item: Callable[[int], tuple[Image.Image, Any]]
) -> tuple[bytes, list[Any]]:
    """Reads each item of a dataset that runs the user's code. Returns its `Reader.version` and its label values.

    Args:
        reader: The reader of the dataset, which names its images and finds their files.
        item_count: The length of the dataset.
        read_item: Returns the image and the label at an index.
    """
    version = hashlib.sha256()
    values = []
    with track_progress(f"Indexing {reader.name}", item_count) as advance:
        for index in range(item_count):
            with translate_decoding_errors(partial(reader.get_image_name, index)):
                image, label = read_item(index)
                content = image.tobytes()
                if index < _DETERMINISM_PROBE_COUNT and content != read_item(index)[0].tobytes():
                    raise ValueError("it differs between two reads; remove the dataset's random transforms")
                # `info` holds the EXIF orientation and the transparent color.
                version.update(repr((image.size, image.mode, image.getpalette(), image.info)).encode() + content)
                version.update(reader.read_source_file(index, content) or b"")
            values.append(label.tolist() if isinstance(label, torch.Tensor | np.ndarray) else label)
            advance()
    return version.digest(), values


def convert_to_image(value: Any) -> Image.Image:
    """Converts `value`, a PIL image or a tensor or array of uint8 or of floats from 0 to 1, to a PIL image."""
    if isinstance(value, Image.Image):
        return value
    if not isinstance(value, torch.Tensor | np.ndarray):
        raise TypeError(f"the image must be a PIL image, a tensor or an array, not {type(value).__name__}")
    pixels = value.numpy(force=True) if isinstance(value, torch.Tensor) else value
    if pixels.ndim == 3 and pixels.shape[0] in (1, 3, 4) and pixels.shape[2] not in (1, 3):
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim < 2 or pixels.shape[2:] not in ((), (1,), (3,), (4,)):
        raise ValueError(f"the image must have the shape (H, W), (C, H, W) or (H, W, C), not {tuple(value.shape)}")
    if pixels.dtype != np.uint8:
        if not (pixels.dtype.kind == "f" and pixels.min() > -1 / 510 and pixels.max() < 1 + 1 / 510):
            raise ValueError(
                f"the pixels must be uint8, or floats from 0 to 1, not {pixels.dtype} from {pixels.min():.3g} to "
                f"{pixels.max():.3g}; remove the dataset's normalization"
            )
        pixels = (pixels * 255).round().astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def find_class_names(dataset: Any, uses_class_to_idx: bool = True) -> ClassNames | None:
    """Returns the names of a dataset's integer labels, unless a `target_transform` may have renumbered them.

    Args:
        dataset: A dataset, which may have torchvision's attributes `classes` and `class_to_idx`.
        uses_class_to_idx: Whether `class_to_idx` applies where `classes` is absent or contradicts it.
    """
    if isinstance(dataset, Subset):
        return find_class_names(dataset.dataset, uses_class_to_idx)
    if isinstance(dataset, ConcatDataset):
        first, *others = (find_class_names(part, uses_class_to_idx) for part in dataset.datasets)
        if any(names != first for names in others):
            raise InputError(
                "the parts of a ConcatDataset differ in `classes` or `class_to_idx`, so their labels do not match"
            )
        return first
    if getattr(dataset, "target_transform", None):
        return None
    classes = getattr(dataset, "classes", None)
    classes = [] if classes is None else list(classes)
    index_by_name = getattr(getattr(dataset, "reader", dataset), "class_to_idx", None)  # timm's datasets have a reader
    if not uses_class_to_idx or not isinstance(index_by_name, Mapping):
        return classes or None
    listed_names = dict(enumerate(map(str, classes)))
    shared_names = set(listed_names.values())
    names_by_index = defaultdict(list)
    for name, index in index_by_name.items():
        names_by_index[index].append(str(name))
    # `classes` may rename the classes, as in torchvision's ImageNet, but must not move one of `class_to_idx`.
    is_contradicted = any(
        str(name) in shared_names and listed_names.get(index) != str(name) for name, index in index_by_name.items()
    )
    if classes and not is_contradicted:
        return classes
    return {index: " / ".join(names) for index, names in names_by_index.items()}


def find_source_path(dataset: Any, index: int) -> Path | None:
    """Returns the file that an item of one of torchvision's directory datasets is loaded from.

    Args:
        dataset: Any dataset.
        index: The index of the item.
    """
    if type(dataset) is Subset:
        return find_source_path(dataset.dataset, int(dataset.indices[index]))
    if type(dataset) is ConcatDataset:
        part_index = bisect.bisect_right(dataset.cumulative_sizes, index)
        start = dataset.cumulative_sizes[part_index - 1] if part_index else 0
        return find_source_path(dataset.datasets[part_index], index - start)
    if type(dataset).__getitem__ is not DatasetFolder.__getitem__:  # an override may map indices to other files
        return None
    path = str(dataset.samples[index][0])
    return Path(path) if os.path.isfile(path) else None  # noqa: PTH113 - a custom loader may take any key
