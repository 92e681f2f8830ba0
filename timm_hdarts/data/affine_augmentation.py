"""Augmentation whose geometry is known, so that it can also be applied to a teacher's feature maps."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from timm_hdarts.data.augmentation import apply_cutout
from timm_hdarts.data.config import DataConfig

MAX_LOW_RESOLUTION = 64  # pixels; up to this size, an image has little detail to crop or blur
CROP_PCT = 0.875  # of the evaluation transform above that size, which matches the mean scale of a training crop
_MAX_ASPECT_RATIO = 4 / 3
_CUTMIX_PROBABILITY = 0.7
_CUTMIX_GRID_SIZE = 4  # a box covers whole cells of this grid, and so whole positions of a small feature map


@dataclass(frozen=True)
class BatchTransform:
    """The random geometry of one batch.

    Attributes:
        matrices: Each image's 2x3 map from output to input coordinates, both from -1 to 1.
        cutmix_mask: As (image, 1, row, column), 1 where an image is replaced by its predecessor in the batch.
    """

    matrices: Tensor
    cutmix_mask: Tensor | None

    def apply_to_maps(self, maps: Tensor, size: int) -> Tensor:
        """Transforms NCHW images or feature maps of any resolution, and returns them with a side of `size`."""
        grid = functional.affine_grid(self.matrices, [len(maps), 1, size, size], align_corners=False)
        maps = functional.grid_sample(maps, grid, padding_mode="reflection", align_corners=False)
        if self.cutmix_mask is None:
            return maps
        return maps.lerp(maps.roll(1, 0), functional.adaptive_avg_pool2d(self.cutmix_mask, size))

    def apply_to_labels(self, labels: Tensor, class_count: int) -> Tensor:
        """Returns the class indices `labels`, or with CutMix their mixed probabilities."""
        if self.cutmix_mask is None:
            return labels
        return self.apply_to_probabilities(functional.one_hot(labels, class_count).float())

    def apply_to_probabilities(self, probabilities: Tensor) -> Tensor:
        """Mixes (image, class) probabilities in proportion to the areas of the two images."""
        if self.cutmix_mask is None:
            return probabilities
        return probabilities.lerp(probabilities.roll(1, 0), self.cutmix_mask.mean((2, 3)))


@dataclass(frozen=True, kw_only=True)
class AffineAugmentation:
    """A random crop, rotation and flip in one resampling, after color jitter, and optionally CutMix.

    Attributes:
        size: The side of the output in pixels.
        flip: Whether to mirror images at random.
        cutmix: Whether to paste a box of another image of the batch (Yun et al., 2019).
        cutout: The side of the cutout square, as a fraction of `size`.
    """

    size: int
    flip: bool
    cutmix: bool
    cutout: float = 0.0

    def get_source_config(self, config: DataConfig) -> DataConfig:
        """Returns the transform that gives the whole central square, at the scale of the evaluation `config`."""
        side = round(self.size / config.crop_pct)
        return replace(config, input_size=(config.input_size[0], side, side), crop_pct=1.0)

    def augment_batch(self, images: Tensor) -> tuple[Tensor, BatchTransform]:
        """Augments normalized NCHW `images` from PyTorch's generator."""
        count, device = len(images), images.device
        transform = BatchTransform(
            self._sample_matrices(count, device), _sample_cutmix_mask(count, device) if self.cutmix else None
        )
        jittered = jitter_colors(images, 0.2 if self.size <= MAX_LOW_RESOLUTION else 0.4)
        images = transform.apply_to_maps(jittered, self.size)
        if self.cutout:
            images = apply_cutout(images.movedim(1, -1), round(self.cutout * self.size)).movedim(-1, 1)
        return images.contiguous(memory_format=torch.channels_last), transform  # the layout that `Loader` yields

    def _sample_matrices(self, count: int, device: torch.device) -> Tensor:
        area, aspect, shift_x, shift_y, rotation, flip = 2 * torch.rand(6, count, device=device) - 1
        if self.size <= MAX_LOW_RESOLUTION:  # the crop may be larger than the image, and may cross its border
            scale, max_angle, max_overhang = 1 + 0.15 * area, 0.1, 0.25
        else:
            scale, max_angle, max_overhang = (0.65 + 0.35 * area).sqrt(), 0.2, 0.0
        stretch = (aspect * math.log(_MAX_ASPECT_RATIO) / 2).exp()
        width, height = scale * stretch, scale / stretch
        x, y = (shift * (1 - side).clamp_min(max_overhang) for shift, side in ((shift_x, width), (shift_y, height)))
        if self.flip:
            width = width.copysign(flip)
        cosine, sine = (max_angle * rotation).cos(), (max_angle * rotation).sin()
        return torch.stack([width * cosine, -height * sine, x, width * sine, height * cosine, y], 1).view(-1, 2, 3)


def jitter_colors(images: Tensor, magnitude: float) -> Tensor:
    """Scales each normalized image's contrast and saturation by up to 1 ± `magnitude`, and shifts its brightness."""
    brightness, contrast, saturation = magnitude * (2 * torch.rand(3, len(images), 1, 1, 1, device=images.device) - 1)
    gray = images.mean(1, keepdim=True)
    offset = 1.5 * brightness - contrast * gray.mean((2, 3), keepdim=True) - (1 + contrast) * saturation * gray
    return torch.addcmul(offset, images, (1 + contrast) * (1 + saturation))


def _sample_cutmix_mask(count: int, device: torch.device) -> Tensor:
    lengths = torch.randint(1, _CUTMIX_GRID_SIZE, (2, count, 1), device=device)
    starts = (torch.rand(2, count, 1, device=device) * (_CUTMIX_GRID_SIZE + 1 - lengths)).floor()
    cells = torch.arange(_CUTMIX_GRID_SIZE, device=device)
    rows, columns = (cells >= starts) & (cells < starts + lengths)
    is_mixed = torch.rand(count, 1, 1, device=device) < _CUTMIX_PROBABILITY
    return (rows[:, :, None] & columns[:, None, :] & is_mixed)[:, None].float()
