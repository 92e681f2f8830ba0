"""Augmentation of a whole batch on its device."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from timm_hdarts.data.trivial_augment import MAX_TRANSLATION


@dataclass(frozen=True, kw_only=True)
class Augmentation:
    """`padding` and `cutout` are fractions of the image's side, so that they scale from CIFAR's 4 and 16 pixels."""

    flip: bool = True
    padding: float = 1 / 8
    cutout: float = 0.0
    trivial_augment: bool = False
    max_translation: int | None = MAX_TRANSLATION
    resized_crop: bool = False  # ImageNet's crop and color jitter, in place of the padded crop


def crop_and_flip(images: Tensor, padding: int, flip: bool) -> Tensor:
    """Pads (image, row, column, channel) pixels with black and takes a random crop of the original size."""
    count, height, width, _ = images.shape
    device = images.device
    top, left = torch.randint(2 * padding + 1, (2, count, 1), device=device)
    rows, columns = top + torch.arange(height, device=device), left + torch.arange(width, device=device)
    if flip:
        columns = torch.where(torch.rand(count, 1, device=device) < 0.5, columns.flip(1), columns)
    padded = functional.pad(images, (0, 0, padding, padding, padding, padding))
    return padded[torch.arange(count, device=device)[:, None, None], rows[:, :, None], columns[:, None, :]]


def apply_cutout(images: Tensor, size: int) -> Tensor:
    """Zeroes a square around a random pixel of each (image, row, column, channel) image; it may cross the border."""

    def sample_mask(length: int) -> Tensor:
        start = torch.randint(length, (len(images), 1), device=images.device) - size // 2
        indices = torch.arange(length, device=images.device)
        return (indices >= start) & (indices < start + size)

    return images.masked_fill(
        sample_mask(images.shape[1])[:, :, None, None] & sample_mask(images.shape[2])[:, None, :, None], 0
    )
