"""What the trainer needs from a search or a training run, and what it returns."""

from abc import ABC, abstractmethod
from collections.abc import Generator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from timm_hdarts.training.schema import EpochMetrics

StepIterator = Generator[Tensor, None, None]


class Task(ABC):
    title: str
    result_name: str  # the file or directory that a finished run leaves
    settings: dict[str, Any]  # the content of settings.json
    seed: int
    epochs: int
    steps_per_epoch: int
    starts_workers: bool  # whether a validation starts loader processes
    modules: nn.ModuleDict
    optimizers: list[torch.optim.Optimizer]
    min_log_interval = 0.0  # seconds between the log lines of epochs
    min_checkpoint_interval = 0.0  # seconds between the checkpoints at the ends of epochs

    @property
    def total_steps(self) -> int:
        """A task may change it, with `epochs`, during a step. The last epoch then ends early."""
        return self.epochs * self.steps_per_epoch

    def prepare_steps(self) -> None:  # noqa: B027 - it is optional
        """Does the expensive setup, once the directory has accepted `settings` and before a checkpoint is restored."""

    def on_resume(self) -> None:  # noqa: B027 - it is optional
        """Called after `modules` and `optimizers` are restored from a checkpoint."""

    @abstractmethod
    def iterate_steps(self, epoch: int, first_step: int) -> StepIterator:
        """Takes one step per iteration, and yields its loss and accuracy, still on the device."""

    @abstractmethod
    def validate(self) -> EpochMetrics: ...

    @abstractmethod
    def format_metrics(self, metrics: EpochMetrics) -> str:
        """Returns the task's part of an epoch's log line."""

    def format_warning(self) -> str | None:
        """Called after `validate`."""
        return None

    def on_epoch_end(self, directory: Path, metrics: list[EpochMetrics]) -> None:  # noqa: B027 - it is optional
        """Writes the files that must be current after each epoch."""

    @abstractmethod
    def write_report(self, directory: Path, metrics: list[EpochMetrics]) -> None:
        """Writes the report of the epoch that `on_epoch_end` was last called for."""

    @abstractmethod
    def save_result(self, directory: Path, metrics: list[EpochMetrics]) -> None: ...


@dataclass(frozen=True)
class Outcome:
    """The state in which a call left its run.

    Attributes:
        result: The genotype file or model directory, or None if the run stopped early.
        metrics: The lines of metrics.jsonl.
        signal: The number of the signal that stopped the run, if any.
        leads: Whether this is the primary process, which writes the files.
    """

    result: Path | None
    metrics: list[EpochMetrics]
    signal: int | None = None
    leads: bool = True
