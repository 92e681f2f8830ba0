"""Reads images that are held in an array, such as those of an .npz file."""

import hashlib
import re
import zipfile
import zlib
from pathlib import Path

import numpy as np
from PIL import Image

from timm_hdarts.data.readers.base import PixelReader
from timm_hdarts.data.split_names import UNSPLIT_NAME
from timm_hdarts.errors import InputError
from timm_hdarts.utils.memory import get_available_memory

_IMAGE_WORDS, _LABEL_WORDS = "images?|imgs?|x|data", "labels?|targets?|y"


class ArrayReader(PixelReader):
    """Images in an array.

    Args:
        name: The origin of `images`, for error messages.
        images: A uint8 array, with the channels first, last or absent.
        labels: One label value for each image.
        class_names: The names of integer labels, if they have any.
    """

    def __init__(self, name: str, images: np.ndarray, labels: np.ndarray, class_names: list[str] | None) -> None:
        if images.ndim == 4 and images.shape[1] in (1, 3) and images.shape[3] not in (1, 3):
            images = images.transpose(0, 2, 3, 1)
        shape = images.shape
        if images.dtype != np.uint8 or len(shape) < 3 or shape[3:] not in ((), (1,), (3,)) or 0 in shape:
            raise InputError(f"{name} must be uint8 with shape (N, H, W) or (N, H, W, 3), not {images.dtype} {shape}")
        if len(labels) != len(images):
            raise InputError(f"{name} has {len(images):,} images, but there are {len(labels):,} labels")
        self.name = name
        self.images = np.ascontiguousarray(images)
        self.version = hashlib.sha256(self.images.data).digest() + repr(shape).encode()
        self.assign_labels(labels, class_names, f"the labels of {name}")

    def read_image(self, index: int) -> Image.Image:
        pixels = self.images[index]
        return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def list_array_splits(path: Path) -> dict[str, tuple[str, str | None]]:
    """Returns the names of each split's image array and label array, such as train_images or x_train, and y_train."""
    try:
        with zipfile.ZipFile(path) as archive:
            names = [name.removesuffix(".npy") for name in archive.namelist()]
            byte_count = sum(member.file_size for member in archive.infolist())
    except zipfile.BadZipFile as error:
        raise InputError(f"{path} is not a valid .npz file: {error}") from None
    if byte_count > get_available_memory():
        raise InputError(f"the arrays in {path} take {byte_count / 1e9:.1f} GB, which exceeds the available memory")
    images, labels = (_find_arrays(names, words) for words in (_IMAGE_WORDS, _LABEL_WORDS))
    if images.keys().isdisjoint(labels):
        raise InputError(f"{path} needs the arrays train_images and train_labels, but has {', '.join(names[:10])}")
    return {split: (name, labels.get(split)) for split, name in images.items()}


def read_array_split(path: Path, image_name: str, label_name: str) -> ArrayReader:
    try:
        with np.load(path, allow_pickle=False) as archive:
            images, values = archive[image_name], np.atleast_1d(archive[label_name])
            values = values.astype(str) if values.dtype.kind == "S" else values
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"cannot read {image_name} and {label_name} in {path}: {error}") from None
    return ArrayReader(f"{image_name} in {path}", images, values, None)


def _find_arrays(names: list[str], words: str) -> dict[str, str]:
    """Returns the `names` that start or end with one of `words`, by the rest of the name. Earlier words win."""
    arrays: dict[str, str] = {}
    for word in words.split("|"):
        for name in names:
            if match := re.fullmatch(rf"(.+)_{word}|{word}(?:_(.+))?", name.lower()):
                arrays.setdefault(match[1] or match[2] or UNSPLIT_NAME, name)
    return arrays
