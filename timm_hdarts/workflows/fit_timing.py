"""The measurements that `fit` plans from."""

import time
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import torch

from timm_hdarts.data.affine_augmentation import AffineAugmentation
from timm_hdarts.data.config import DataConfig
from timm_hdarts.data.subset import Subset
from timm_hdarts.errors import InputError
from timm_hdarts.models.network import HdartsNet
from timm_hdarts.training.distributed import DistributedContext
from timm_hdarts.training.recipes import RECIPES
from timm_hdarts.training.step import TrainingStep
from timm_hdarts.training.teacher import BATCH_SIZE, LEVEL_COUNT, Teacher
from timm_hdarts.workflows.fit_network import REFERENCE_GENOTYPE, NetworkShape

_WARMUP_CALLS = 2  # the first compiles the kernels, and the second captures a CUDA graph
_TIMED_CALLS = 3
_DECODED_IMAGE_COUNT = 16
_CPU_TEACHER_BATCH_SIZE = 2


def measure_step_seconds(shape: NetworkShape, batch_size: int, class_count: int, context: DistributedContext) -> float:
    """Times a training step of the reference genotype's network, with its augmentation."""
    model = HdartsNet(REFERENCE_GENOTYPE, shape.stem, shape.depth, shape.channels, class_count)
    step = TrainingStep(model.to(context.device), RECIPES["compact"], context)
    augmentation = AffineAugmentation(size=shape.img_size, flip=True, cutmix=False)
    images = torch.randn(batch_size, 3, shape.img_size, shape.img_size, device=context.device)
    labels = torch.arange(batch_size, device=context.device) % class_count
    return _measure_seconds(lambda: step(augmentation.augment_batch(images)[0], labels, 0.01).cpu())


def measure_decoding_seconds(subset: Subset, img_size: int) -> float:
    """Times the decoding and resizing of one image in one thread."""
    indices, transform = (
        subset.subsample(_DECODED_IMAGE_COUNT).indices,
        DataConfig((3, img_size, img_size)).create_transform(),
    )
    durations = []
    for index in indices.tolist():
        start_time = time.monotonic()
        with suppress(InputError):  # the run reports every unreadable image
            transform(subset.reader.load_sample(index).decoded.image)
        durations.append(time.monotonic() - start_time)
    return float(np.median(durations))


def measure_teacher_seconds(teacher: Teacher) -> float:
    """Times the teacher on one image."""
    batch_size = _CPU_TEACHER_BATCH_SIZE if teacher.device.type == "cpu" else BATCH_SIZE
    images = torch.zeros(batch_size, *teacher.timm_config["input_size"], device=teacher.device)
    return _measure_seconds(lambda: teacher.run_batch(images, LEVEL_COUNT, True)[0].cpu()) / batch_size


def _measure_seconds(function: Callable[[], object]) -> float:
    durations = []
    for _ in range(_WARMUP_CALLS + _TIMED_CALLS):
        start_time = time.monotonic()
        function()
        durations.append(time.monotonic() - start_time)
    return float(np.median(durations[_WARMUP_CALLS:]))
