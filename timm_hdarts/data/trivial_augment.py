"""TrivialAugment (Müller and Hutter, 2021): each image gets one operation, at a random magnitude.

torchvision's version gives a whole batch the same operation. Here every image passes through all of them, at magnitude
zero in all but its own, so that the host never reads the choice back from a GPU.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

_AFFINE_OPERATIONS = ("shear_x", "shear_y", "translate_x", "translate_y", "rotate")
_COLOR_OPERATIONS = ("brightness", "color", "contrast", "sharpness", "posterize", "solarize", "autocontrast")
OPERATIONS = _AFFINE_OPERATIONS + _COLOR_OPERATIONS
MAX_TRANSLATION = 32  # pixels
_MAX_ROTATION = math.radians(135)


def apply_trivial_augment(images: Tensor, max_translation: int | None = MAX_TRANSLATION) -> Tensor:
    """Applies one of `OPERATIONS` or the identity to each image. See `apply_operations` for the arguments."""
    image_count, device = len(images), images.device
    choices = torch.randint(len(OPERATIONS) + 1, (image_count,), device=device)
    mask = torch.arange(len(OPERATIONS), device=device)[:, None] == choices
    return apply_operations(images, mask * (2 * torch.rand(image_count, device=device) - 1), max_translation)


def apply_operations(images: Tensor, magnitudes: Tensor, max_translation: int | None = MAX_TRANSLATION) -> Tensor:
    """Applies all operations.

    Args:
        images: Pixels from 0 to 255, as (image, row, column, channel).
        magnitudes: Values from -1 to 1, as (operation, image).
        max_translation: The translation at magnitude 1, in pixels. It is at most the side, which None stands for.
    """
    x = _apply_affine(images.permute(0, 3, 1, 2).float(), magnitudes[:5], max_translation or math.inf)
    brightness, color, contrast, sharpness, posterize, solarize, autocontrast = magnitudes[5:, :, None, None, None]
    gray = 0.299 * x[:, :1] + 0.587 * x[:, 1:2] + 0.114 * x[:, 2:] if x.shape[1] == 3 else x
    blurred = x.clone()
    blurred[..., 1:-1, 1:-1] = (9 * functional.avg_pool2d(x, 3, 1) + 4 * x[..., 1:-1, 1:-1]) / 13
    mean = gray.mean((2, 3), keepdim=True)
    x = (x + brightness * x + color * (x - gray) + contrast * (x - mean) + sharpness * (x - blurred)).clamp(0, 255)
    x = x - x % 2 ** (6 * posterize.abs()).round()
    x = torch.where(x > 255 * (1 - solarize.abs()), 255 - x, x)
    minimum, maximum = x.amin((2, 3), keepdim=True), x.amax((2, 3), keepdim=True)
    x = torch.where((autocontrast != 0) & (maximum > minimum), (x - minimum) * (255 / (maximum - minimum)), x)
    return x.permute(0, 2, 3, 1).contiguous()


def _apply_affine(x: Tensor, magnitudes: Tensor, max_translation: float) -> Tensor:
    shear_x, shear_y, translate_x, translate_y, rotate = magnitudes
    cosine, sine = (_MAX_ROTATION * rotate).cos(), (_MAX_ROTATION * rotate).sin()
    range_y, range_x = (2 * min(1, max_translation / side) for side in x.shape[2:])  # a side spans -1 to 1 in the grid
    matrices = torch.stack(
        [cosine, shear_x - sine, range_x * translate_x, shear_y + sine, cosine, range_y * translate_y], 1
    )
    grid = functional.affine_grid(matrices.view(-1, 2, 3), list(x.shape), align_corners=False)
    return functional.grid_sample(x, grid, "nearest", align_corners=False)
