"""Decodes batches from the image files, in worker processes that outlive an epoch."""

import gc
import multiprocessing
import os
import random
import signal
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from timm_hdarts._compat import register_process_finalizer
from timm_hdarts.data.augmentation import Augmentation
from timm_hdarts.data.cache import PreprocessedDataset
from timm_hdarts.data.resized_crop import convert_to_pixels, resize_pixels, sample_box
from timm_hdarts.errors import InputError
from timm_hdarts.utils.memory import get_available_memory

MAX_RETAINED_BYTES = 2**30
_WORKER_TERMINATION_TIMEOUT = 60  # seconds


class _Request(NamedTuple):
    indices: np.ndarray
    augmentation: Augmentation | None
    seed: int


class ImageStream:
    """Several iterations may be in progress at once, as in a search. Each then has `workers` processes of its own."""

    def __init__(self, dataset: PreprocessedDataset, workers: int, pin_memory: bool) -> None:
        self._workers, self._pin_memory = workers, pin_memory
        memory_budget = min(MAX_RETAINED_BYTES, get_available_memory() // 16) // max(1, workers)
        self._decoder = _BatchDecoder(dataset, memory_budget // len(dataset.subset))
        self._idle_loaders: list[tuple[DataLoader[Any], list[_Request]]] = []

    def load_pixels(
        self, batches: Sequence[np.ndarray], augmentation: Augmentation | None, seed: int
    ) -> Iterator[Tensor]:
        """Yields uint8 (image, row, column, channel) batches. It applies only the resized crop and its flip."""
        loader, requests = self._idle_loaders.pop() if self._idle_loaders else self._create_loader()
        requests[:] = [_Request(batch, augmentation, seed) for batch in batches]
        try:
            for result in loader:
                if isinstance(result, str):
                    raise InputError(f"an image has become unreadable since the run began: {result}")
                yield result
        except GeneratorExit:  # the caller needs no more batches, and the workers remain usable
            pass
        self._idle_loaders.append((loader, requests))

    def _create_loader(self) -> tuple[DataLoader[Any], list[_Request]]:
        requests: list[_Request] = []
        is_released = multiprocessing.RawValue("b", 0)
        loader = DataLoader(
            self._decoder,
            batch_size=None,
            sampler=requests,
            num_workers=self._workers,
            persistent_workers=self._workers > 0,
            pin_memory=self._pin_memory,
            worker_init_fn=partial(_initialize_worker, is_released),
            generator=torch.Generator(),  # or starting the loader would draw from the generator of the step
        )
        register_process_finalizer(loader, partial(setattr, is_released, "value", 1))
        return loader, requests


def _initialize_worker(is_released: Any, _worker_id: int) -> None:
    """Terminals and schedulers signal all processes of a job, and the trainer needs its workers until it has saved."""
    gc.freeze()  # collecting an inherited DataLoader would try to end the workers of the parent
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(
        signal.SIGTERM, lambda *_: os._exit(0) if is_released.value else signal.alarm(_WORKER_TERMINATION_TIMEOUT)
    )


class _BatchDecoder(Dataset[Tensor | str]):
    """Each image has its own seed, so neither workers, interruptions nor retained images change its augmentation.

    A decoded image of at most `max_image_bytes` is retained in memory for later epochs.
    """

    def __init__(self, dataset: PreprocessedDataset, max_image_bytes: int) -> None:
        self._reader, self._indices, self._config = dataset.subset.reader, dataset.subset.indices, dataset.config
        self._transform, self._max_image_bytes = dataset.config.create_transform(), max_image_bytes
        self._transformed: dict[int, Tensor] = {}
        self._decoded: dict[tuple[int, int], Tensor] = {}  # by image and JPEG reduction
        self._headers: dict[int, tuple[tuple[int, int], bool]] = {}  # the size, and whether it can be reduced

    def __getitem__(self, request: _Request) -> Tensor | str:
        """Returns the pixels, or an error message: raised in a worker, it would be wrapped in a traceback."""
        channels, height, width = self._config.input_size
        batch = torch.empty(len(request.indices), height, width, channels, dtype=torch.uint8)
        try:
            for pixels, index in zip(batch, self._indices[request.indices].tolist(), strict=True):
                if request.augmentation and request.augmentation.resized_crop:
                    rng = random.Random(request.seed << 32 | index)
                    crop = resize_pixels(self._load_crop(index, rng), (height, width), self._config.interpolation)
                    pixels.copy_(crop.flip(1) if request.augmentation.flip and rng.random() < 0.5 else crop)
                else:
                    pixels.copy_(self._load_transformed(index))
        except InputError as error:
            return str(error)
        return batch

    def _load_transformed(self, index: int) -> Tensor:
        if (pixels := self._transformed.get(index)) is None:
            image = self._reader.load_sample(index, self._config.bit_depth).decoded.image
            pixels = torch.from_numpy(self._transform(image))
            if pixels.nbytes <= self._max_image_bytes:
                self._transformed[index] = pixels
        return pixels

    def _load_crop(self, index: int, rng: random.Random) -> Tensor:
        opened, (_, height, width) = None, self._config.input_size
        if (header := self._headers.get(index)) is None:
            opened = self._reader.open_sample(index)
            header = opened.image.size, opened.is_jpeg
        stored_size, is_jpeg = header
        box = sample_box(*stored_size, rng)
        reduction = box.get_reduction(max(height, width)) if is_jpeg else 1
        if (pixels := self._decoded.get((index, reduction))) is None:
            min_size = (stored_size[0] // reduction, stored_size[1] // reduction) if reduction > 1 else None
            opened = opened or self._reader.open_sample(index)
            image = self._reader.decode_sample(opened, self._config.bit_depth, min_size).decoded.image
            image = self._config.convert_image_mode(image)
            if image.width * image.height * self._config.input_size[0] > self._max_image_bytes:
                return convert_to_pixels(image.crop(box.get_corners(stored_size, image.size)))
            pixels = self._decoded[index, reduction] = convert_to_pixels(image)
            self._headers[index] = header
        left, top, right, bottom = box.get_corners(stored_size, (pixels.shape[1], pixels.shape[0]))
        return pixels[top:bottom, left:right]
