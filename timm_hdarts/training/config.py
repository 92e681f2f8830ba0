"""The options that `search` and `train` share."""

import math
import os
from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch

from timm_hdarts.data.columns import ColumnNames
from timm_hdarts.data.config import DATA_VERSION, MAX_IMAGE_SIZE
from timm_hdarts.data.splits import DatasetSplits, DataSource
from timm_hdarts.errors import InputError, require_range
from timm_hdarts.training.recipes import Recipe

Precision = Literal["fp32", "bf16"]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Options that determine the result, so a run refuses to resume with others. None takes the default.

    Attributes:
        epochs: The number of passes over the training images.
        batch_size: The images per step, over all processes.
        lr: The peak learning rate of the weights.
        depth: The number of cells.
        channels: The width of the first level.
        img_size: The side, in pixels, that images are resized and cropped to.
        limit: The maximum number of images of each split.
        flip: Whether to mirror training images at random.
        seed: The seed of the initial weights, the data order and the augmentation.
        precision: "fp32", or "bf16" for autocast.
    """

    epochs: int | None = None
    batch_size: int | None = None
    lr: float | None = None
    depth: int | None = None
    channels: int | None = None
    img_size: int | None = None
    limit: int | None = None
    flip: bool = True
    seed: int = 0
    precision: Precision = "fp32"

    def __post_init__(self) -> None:
        ranges = {"epochs": (1, 100_000), "batch_size": (2, 1_000_000), "img_size": (4, MAX_IMAGE_SIZE)}
        for name, bounds in (ranges | {"limit": (4, 2**31 - 1), "seed": (0, 2**63 - 1)}).items():
            if getattr(self, name) is not None:
                require_range(name, getattr(self, name), *bounds)
        require_non_negative("lr", self.lr)
        require_choice("precision", self.precision, ("fp32", "bf16"))

    def override_recipe(self, recipe: Recipe) -> Recipe:
        return replace(
            recipe,
            epochs=self.epochs or recipe.epochs,
            batch_size=self.batch_size or recipe.batch_size,
            lr=recipe.lr if self.lr is None else self.lr,
        )


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """Options that may change when a run resumes.

    Attributes:
        device: "cpu", "cuda" or "cuda:N". By default a GPU if there is one.
        stop_after: The seconds after which to save and stop.
        checkpoint_every: The seconds between checkpoints within an epoch.
        workers: The number of threads or processes that decode large images.
        data_dir: The directory that holds or receives a named dataset.
        image_column: The image column of a label table or a Hugging Face dataset. By default it is found by content.
        label_column: The label column, likewise. A run resumes only if the columns give the same images and labels.
        split_column: The column that gives each row's split, or "none" if no column does.
        tensorboard: Whether to log the metrics for TensorBoard too.
    """

    device: str | None = None
    stop_after: float | None = None
    checkpoint_every: float = 180
    workers: int | None = None
    data_dir: Path | None = None
    image_column: str | None = None
    label_column: str | None = None
    split_column: str | None = None
    tensorboard: bool = False

    def __post_init__(self) -> None:
        require_non_negative("stop_after", self.stop_after)
        require_non_negative("checkpoint_every", self.checkpoint_every)
        if self.workers is not None:
            require_range("workers", self.workers, 0, 1024)

    def open_dataset(self, data: DataSource, data_version: int = DATA_VERSION) -> DatasetSplits:
        columns = ColumnNames(self.image_column, self.label_column, self.split_column)
        return DatasetSplits(data, self.data_dir, self.workers, data_version, columns)

    def get_loader_workers(self, device: torch.device) -> int:
        """The default is lower on a CPU, where decoding competes with the network for the cores."""
        core_count = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        default = min(16, core_count // 8 if device.type == "cpu" else core_count)
        return default if self.workers is None else self.workers


def autocast(device: torch.device, precision: Precision) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, torch.bfloat16) if precision == "bf16" else nullcontext()


def require_non_negative(name: str, value: float | None) -> None:
    if value is not None and not (math.isfinite(value) and value >= 0):
        raise InputError(f"{name} must be a finite number of at least 0, not {value}")


def require_holdout(holdout: float | None) -> None:
    if holdout is not None and not 0 < holdout < 1:
        raise InputError(f"holdout must lie between 0 and 1, not {holdout}")


def require_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise InputError(f"{name} must be one of {', '.join(map(str, choices))}, not {value!r}")
