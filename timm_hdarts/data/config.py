"""How images are converted to a model's input."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
from PIL import Image
from timm.data import create_transform

from timm_hdarts.data.aspect_ratio import limit_aspect_ratio
from timm_hdarts.errors import InputError, require_range

MAX_IMAGE_SIZE = 4096
MAX_CACHED_SIZE = 128

# A run and its model record the version of the rules that read their dataset, so that both keep their meaning.
# Version 1 takes each top-level directory other than `train` and `val` for a class, holds images out by index,
# replaces undecodable bytes in class names, and scales 16-bit samples by their full range.
# Version 2 reads no label table, and only the splits train, validation and test of a Hugging Face dataset.
# Version 3 holds a JPEG file out by its compressed data, and makes a class of each integer up to the largest label. It
# ignores `class_to_idx`, and the transform and image mode of a Hugging Face dataset. legacy.py has those rules.
DATA_VERSION = 4


@dataclass(frozen=True)
class DataConfig:
    """The evaluation transform, in the terms of timm's data configs. `bit_depth` is that of `load_image`."""

    input_size: tuple[int, int, int]
    crop_pct: float = 1.0
    interpolation: str = "bilinear"
    crop_mode: str = "center"
    bit_depth: int | None = None

    def __post_init__(self) -> None:
        for side in self.input_size[1:]:
            require_range("the image size", side, 1, MAX_IMAGE_SIZE)
        if self.input_size[0] not in (1, 3):
            raise InputError(f"image files give 1 or 3 channels, but the model takes {self.input_size[0]}")
        if not 0.1 <= self.crop_pct <= 2:
            raise InputError(f"crop_pct must be from 0.1 to 2, not {self.crop_pct}")

    @classmethod
    def from_timm(cls, config: dict[str, Any], bit_depth: int | None = None) -> Self:
        channels, height, width = config["input_size"]
        return cls(
            (channels, height, width), config["crop_pct"], config["interpolation"], config["crop_mode"], bit_depth
        )

    def to_timm(self) -> dict[str, Any]:
        return {
            "input_size": self.input_size,
            "crop_pct": self.crop_pct,
            "interpolation": self.interpolation,
            "crop_mode": self.crop_mode,
        }

    @property
    def is_cacheable(self) -> bool:
        return max(self.input_size[1:]) <= MAX_CACHED_SIZE

    def create_transform(self) -> Callable[[Image.Image], np.ndarray]:
        """Returns timm's transform of an RGB image, so that validate.py sees the same pixels.

        Its output is uint8, with the dimensions (row, column, channel).
        """
        return partial(self._transform_image, create_transform(**self.to_timm(), use_prefetcher=True))

    def _transform_image(self, timm_transform: Callable[[Image.Image], Any], image: Image.Image) -> np.ndarray:
        image, (_, height, width) = self.convert_image_mode(image), self.input_size
        if image.size == (width, height) and self.crop_pct == 1:
            return np.atleast_3d(np.array(image))
        scaled_size = (math.floor(width / self.crop_pct), math.floor(height / self.crop_pct))
        image = limit_aspect_ratio(image, scaled_size, self.crop_mode, self.interpolation)
        return np.asarray(timm_transform(image)).transpose(1, 2, 0)

    def convert_image_mode(self, image: Image.Image) -> Image.Image:
        return image.convert("L") if self.input_size[0] == 1 else image
