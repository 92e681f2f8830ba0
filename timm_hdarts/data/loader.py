"""Normalized batches on the device, from the image cache or streamed from the files."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from timm_hdarts.data.augmentation import Augmentation, apply_cutout, crop_and_flip
from timm_hdarts.data.cache import PreprocessedDataset
from timm_hdarts.data.color_jitter import apply_color_jitter, sample_color_jitter
from timm_hdarts.data.streaming import ImageStream
from timm_hdarts.data.trivial_augment import apply_trivial_augment

Batch = tuple[Tensor, Tensor]


class Loader:
    def __init__(
        self,
        dataset: PreprocessedDataset,
        mean: Sequence[float],
        std: Sequence[float],
        device: torch.device,
        workers: int,
    ) -> None:
        self.dataset, self.device, self.workers = dataset, device, workers
        # Repeated along a row, because broadcasting over three channels defeats the CPU's vector instructions.
        width = dataset.config.input_size[2]
        self._mean, self._std = (255 * torch.tensor(values, device=device).repeat(width, 1) for values in (mean, std))
        self._labels = torch.tensor(dataset.subset.labels, device=device)
        self._device_pixels: Tensor | None = None
        pixels = dataset.pixels
        self._stream = ImageStream(dataset, workers, pin_memory=device.type == "cuda")
        self.starts_workers = pixels is None and workers > 0
        if pixels is not None and device.type == "cuda" and pixels.nbytes < torch.cuda.mem_get_info(device)[0] / 8:
            self._device_pixels = torch.tensor(pixels, device=device)

    def load_batches(
        self, batches: Sequence[np.ndarray], augmentation: Augmentation | None = None, seed: int = 0
    ) -> Iterator[Batch]:
        """Yields the images and labels at each array of indices in `batches`.

        A batch is augmented from PyTorch's generator when it is requested. Resized crops come from `seed`.
        """
        if not batches:
            return
        device_batches = torch.tensor(np.concatenate(batches), device=self.device).split(list(map(len, batches)))
        pixel_batches = self._load_pixels(batches, device_batches, augmentation, seed)
        for indices, images in zip(device_batches, pixel_batches, strict=True):
            side = min(images.shape[1:3])
            if augmentation and augmentation.resized_crop and self.dataset.pixels is None:
                images = apply_color_jitter(images, *sample_color_jitter(len(images)))
            if augmentation and augmentation.trivial_augment:
                images = apply_trivial_augment(images, augmentation.max_translation)
            if augmentation and not augmentation.resized_crop:
                images = crop_and_flip(images, round(augmentation.padding * side), augmentation.flip)
            images = images.float().sub_(self._mean).div_(self._std)
            if augmentation and augmentation.cutout:
                images = apply_cutout(images, round(augmentation.cutout * side))
            yield images.permute(0, 3, 1, 2), self._labels[indices].long()

    def _load_pixels(
        self,
        batches: Sequence[np.ndarray],
        device_batches: Sequence[Tensor],
        augmentation: Augmentation | None,
        seed: int,
    ) -> Iterator[Tensor]:
        if self._device_pixels is not None:
            return (self._device_pixels[indices] for indices in device_batches)
        if (pixels := self.dataset.pixels) is not None:
            return (torch.from_numpy(pixels[batch]).to(self.device, non_blocking=True) for batch in batches)
        return (x.to(self.device, non_blocking=True) for x in self._stream.load_pixels(batches, augmentation, seed))
