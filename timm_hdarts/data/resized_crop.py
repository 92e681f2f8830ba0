"""ImageNet's random resized crop, with the distribution of timm's and torchvision's."""

import math
import random
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from timm.data.transforms import str_to_pil_interp
from torch import Tensor
from torch.nn import functional

_AREA_RANGE = (0.08, 1.0)
_MAX_ASPECT_RATIO = 4 / 3
_MAX_ATTEMPTS = 10
_MAX_JPEG_REDUCTION = 8


class Box(NamedTuple):
    top: int
    left: int
    height: int
    width: int

    def get_reduction(self, output_side: int) -> int:
        """Returns the largest factor of JPEG's reduced decoding that leaves the box `output_side` pixels a side."""
        return min(_MAX_JPEG_REDUCTION, 2 ** (max(1, min(self.height, self.width) // output_side).bit_length() - 1))

    def get_corners(self, stored_size: tuple[int, int], decoded_size: tuple[int, int]) -> tuple[int, int, int, int]:
        """Returns left, top, right and bottom in the decoded image, which may be reduced, or rotated by its EXIF data.

        Both sizes are (width, height). A transposed box is as probable in the rotated image as the box in the file.
        """
        horizontal = [x / stored_size[0] for x in (self.left, self.left + self.width)]
        vertical = [y / stored_size[1] for y in (self.top, self.top + self.height)]
        if (decoded_size[0] - decoded_size[1]) * (stored_size[0] - stored_size[1]) < 0:
            horizontal, vertical = vertical, horizontal
        left, right = (round(x * decoded_size[0]) for x in horizontal)
        top, bottom = (round(y * decoded_size[1]) for y in vertical)
        return left, top, right, bottom


def sample_box(width: int, height: int, rng: random.Random) -> Box:
    for _ in range(_MAX_ATTEMPTS):
        area, ratio = rng.uniform(*_AREA_RANGE) * width * height, _MAX_ASPECT_RATIO ** rng.uniform(-1, 1)
        box_width, box_height = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < box_width <= width and 0 < box_height <= height:
            return Box(rng.randint(0, height - box_height), rng.randint(0, width - box_width), box_height, box_width)
    box_width, box_height = min(width, round(height * _MAX_ASPECT_RATIO)), min(height, round(width * _MAX_ASPECT_RATIO))
    return Box((height - box_height) // 2, (width - box_width) // 2, box_height, box_width)


def resize_pixels(pixels: Tensor, size: tuple[int, int], interpolation: str) -> Tensor:
    """Resizes uint8 (row, column, channel) `pixels` to (height, width)."""
    if interpolation in ("bilinear", "bicubic"):  # PyTorch has these filters of Pillow's, and is faster
        batch = pixels.contiguous()[None].permute(0, 3, 1, 2)
        return functional.interpolate(batch, size, mode=interpolation, antialias=True)[0].permute(1, 2, 0)
    image = Image.fromarray(pixels.squeeze(2).numpy()).resize(size[::-1], str_to_pil_interp(interpolation))
    return convert_to_pixels(image)


def convert_to_pixels(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.atleast_3d(np.array(image)))
