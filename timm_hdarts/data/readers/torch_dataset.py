"""Reads a map-style `torch.utils.data.Dataset`."""

import hashlib
from collections.abc import Mapping, Sequence, Sized
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, IterableDataset, Subset

from timm_hdarts.data.columns import ColumnNames, encode_labels, find_named_column
from timm_hdarts.data.image import translate_decoding_errors
from timm_hdarts.data.readers.base import Reader, disambiguate_class_names
from timm_hdarts.errors import InputError
from timm_hdarts.utils.logging import track_progress

_DETERMINISM_PROBE_COUNT = 32


class TorchDatasetReader(Reader):
    """Items are (image, label) pairs or mappings. Each is read once here, because nothing else identifies them."""

    def __init__(self, name: str, dataset: Any, columns: ColumnNames) -> None:
        if isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized) or not len(dataset):
            raise InputError(f"{name} must be a map-style Dataset with a length of at least 1")
        self.name, self.columns = name, columns
        self.dataset: Any = dataset
        version, values = hashlib.sha256(), []
        with track_progress(f"Indexing {name}", len(dataset)) as advance:
            for index in range(len(dataset)):
                with translate_decoding_errors(lambda index=index: self.get_image_name(index)):  # type: ignore[misc]
                    image, label = self._read_item(index)
                    content = image.tobytes()
                    if index < _DETERMINISM_PROBE_COUNT and content != self.open_image(index)[1]:
                        raise ValueError("it differs between two reads; remove the dataset's random transforms")
                    version.update(repr((image.size, image.mode, image.getpalette())).encode() + content)
                values.append(label.tolist() if isinstance(label, torch.Tensor) else label)
                advance()
        self.labels, classes = encode_labels(values, _find_class_names(dataset), f"the labels of {name}")
        self.classes, self.version = disambiguate_class_names(classes), version.digest()

    def open_image(self, index: int) -> tuple[Image.Image, bytes]:
        image = self._read_item(index)[0]
        return image, image.tobytes()

    def get_image_name(self, index: int) -> str:
        return f"item {index} of {self.name}"

    def _read_item(self, index: int) -> tuple[Image.Image, Any]:
        item = self.dataset[index]
        if isinstance(item, Mapping):
            image = item[find_named_column(self.columns.image or "image", list(item), "it")]
            label_key = find_named_column(self.columns.label, list(item), "it") if self.columns.label else "label"
            return _convert_to_image(image), item.get(label_key)
        image, label, *_ = (*item, None) if isinstance(item, tuple | list) else (item, None)
        return _convert_to_image(image), label


def _convert_to_image(value: Any) -> Image.Image:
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


def _find_class_names(dataset: Any) -> Sequence[object] | None:
    """Returns torchvision's attribute `classes`, unless a `target_transform` may have renumbered the labels."""
    if isinstance(dataset, Subset):
        return _find_class_names(dataset.dataset)
    if isinstance(dataset, ConcatDataset):
        first, *others = map(_find_class_names, dataset.datasets)
        if any(names != first for names in others):
            raise InputError("the parts of a ConcatDataset have different `classes`, so their labels do not match")
        return first
    names = getattr(dataset, "classes", None)
    return None if names is None or getattr(dataset, "target_transform", None) else list(names)
