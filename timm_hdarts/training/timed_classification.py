"""A training run whose length follows the clock, so that its schedules end at a deadline."""

import math
import time
from collections import deque
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from timm_hdarts.data.sampling import sample_stratified
from timm_hdarts.training.classification import ClassificationTask
from timm_hdarts.training.schema import EpochMetrics

INFERENCE_COST = 0.3  # of a validation batch, relative to a training step
_WINDOW_STEPS = 200  # over which the step time is averaged
_MIN_WINDOW_STEPS = 3
_MIN_SAMPLE_SIZE = 32
_SAMPLE_DIVISOR = 16  # an epoch is validated on one image for this many training images


class DeadlineSchedule(nn.Module):
    """Re-estimates at each step how many more fit before a deadline, and spreads the remaining progress over those.

    Its buffers are saved in the checkpoint.

    Args:
        max_steps: The number of steps if time permits.
        deadline: The `time.monotonic()` at which to end, or infinity.
        reserved_steps: The work that must also end by `deadline`, as a number of steps.
    """

    def __init__(self, max_steps: int, deadline: float, reserved_steps: float) -> None:
        super().__init__()
        self.max_steps, self.deadline, self.reserved_steps = max_steps, deadline, reserved_steps
        self.total_steps: Tensor
        self.progress: Tensor
        self.register_buffer("total_steps", torch.tensor(max_steps))
        self.register_buffer("progress", torch.zeros((), dtype=torch.float64))
        self._start_times: deque[float] = deque(maxlen=_WINDOW_STEPS + 1)
        self._is_first_step = True

    def advance(self, step: int, now: float) -> float:
        """Returns the progress, from 0 to 1, of the step with this index, which starts at the time `now`."""
        times = self._start_times
        if not self._is_first_step:  # it compiles the kernels
            times.append(now)
        self._is_first_step = False
        if len(times) > _MIN_WINDOW_STEPS:
            step_seconds = max((times[-1] - times[0]) / (len(times) - 1), 1e-9)
            remaining_steps = (self.deadline - now) / step_seconds - self.reserved_steps
            self.total_steps.fill_(int(min(self.max_steps, step + max(1, remaining_steps))))
        progress = self.progress.item()
        self.progress += (1 - progress) / (int(self.total_steps) - step)
        return progress


class TimedClassificationTask(ClassificationTask):
    """Trains for the recipe's epochs or until `deadline`, in one process.

    Epochs are validated on a sample, and the last one on all images.

    Args:
        arguments: Those of `ClassificationTask`.
        deadline: The `time.monotonic()` by which the last validation ends, or infinity.
    """

    min_log_interval, min_checkpoint_interval = 15.0, 5.0

    def __init__(self, *arguments: Any, deadline: float) -> None:
        super().__init__(*arguments)
        indices = self.data.validation_indices
        validation_steps = INFERENCE_COST * len(indices) / self.sampler.batch_size
        self.schedule = DeadlineSchedule(self.epochs * self.steps_per_epoch, deadline, validation_steps)
        sample_size = min(len(indices), max(_MIN_SAMPLE_SIZE, self.sampler.image_count // _SAMPLE_DIVISOR))
        sample = sample_stratified(self.data.validation.subset.labels[indices], sample_size, seed=0)
        self._full_validator, self.validator = self.validator, replace(self.validator, indices=indices[sample])

    def prepare_steps(self) -> None:
        super().prepare_steps()
        self.modules["schedule"] = self.schedule  # it stays on the CPU

    @property
    def total_steps(self) -> int:
        return int(self.schedule.total_steps)

    def advance_schedule(self, step: int) -> float:
        progress = self.schedule.advance(step, time.monotonic())
        self._follow_schedule()
        return progress * self.total_steps

    def on_resume(self) -> None:
        self._follow_schedule()

    def _follow_schedule(self) -> None:
        self.epochs = math.ceil(self.total_steps / self.steps_per_epoch)
        if self.schedule.progress >= 1 - 1e-12:  # the last step has begun
            self.validator = self._full_validator

    def format_metrics(self, metrics: EpochMetrics) -> str:
        if self.validator is self._full_validator:
            return super().format_metrics(metrics)
        return (
            f"top-1 {metrics['val_top1']:.1f}% on {metrics['val_images']:,} of the {self.data.validation_name} images"
        )
