"""The settings of `fit`, and the plan that it makes from them and stores in plan.json."""

import bisect
import json
import math
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from timm_hdarts.data.cache import estimate_median_size
from timm_hdarts.data.splits import DatasetSplits
from timm_hdarts.data.subset import Subset
from timm_hdarts.errors import InputError, require_range
from timm_hdarts.models.cell import MIN_DEPTH
from timm_hdarts.optim.weight_optimizer import MuonSettings
from timm_hdarts.search.budget import MAX_LIMIT
from timm_hdarts.training.config import Settings, require_non_negative
from timm_hdarts.training.distributed import DistributedContext
from timm_hdarts.training.recipes import RECIPES, Recipe
from timm_hdarts.training.teacher import Teacher
from timm_hdarts.training.timed_classification import INFERENCE_COST
from timm_hdarts.utils.logging import format_duration
from timm_hdarts.utils.outputs import RUN_FILE, write_output_file
from timm_hdarts.workflows import fit_timing
from timm_hdarts.workflows.fit_network import (
    NetworkShape,
    choose_network_shape,
    compute_target_views,
    list_network_shapes,
)

PLAN_FORMAT = 1
DEFAULT_TIME = 30 * 60
DEFAULT_MAX_EPOCHS = 1000
SEARCH_FRACTION = 0.08  # of the time that remains after planning
SEARCH_CHANNELS, SEARCH_BATCH_SIZE = 8, 32
MIN_SEARCH_STEPS, MAX_SEARCH_STEPS = 20, 3000
MIN_TRAINING_STEPS = 50
_SEARCH_STEP_COST = 5  # the mean step of a pruning search, relative to a training step of a network of its size
_MAX_PREPARATION_FRACTION = 0.4  # of the remaining time, for decoding the images and running the teacher
_MIN_IMAGES_PER_CLASS = 10  # if the time budget limits the images
_MIN_CUTMIX_EPOCHS = 150  # CutMix slows a short run more than it regularizes it
_TOTAL_WEIGHT_DECAY = 4.5  # Muon's learning rate times its weight decay, summed over the steps


@dataclass(frozen=True, kw_only=True)
class FitSettings:
    """The settings of `fit`. A run refuses to resume with others.

    Attributes:
        max_mult_adds: The limit on the model's mult-adds for one image.
        max_params: The limit on the model's parameters.
        time: The wall-clock budget in seconds. By default it is 30 minutes, or unlimited if `epochs` is given.
        teacher: A pretrained model to distill, as in `TrainSettings`.
        epochs: The most passes over the training images. Without `time`, no choice depends on the machine's speed.
        limit: The maximum number of images of each split.
        flip: Whether to mirror training images at random.
        seed: The seed of the search and of the training.
    """

    max_mult_adds: int | None = None
    max_params: int | None = None
    time: float | None = None
    teacher: str | os.PathLike[str] | None = None
    epochs: int | None = None
    limit: int | None = None
    flip: bool = True
    seed: int = 0

    def __post_init__(self) -> None:
        Settings(epochs=self.epochs, limit=self.limit, seed=self.seed)
        require_non_negative("time", self.time)
        for name in ("max_mult_adds", "max_params"):
            if getattr(self, name) is not None:
                require_range(name, getattr(self, name), 0, MAX_LIMIT)

    @property
    def time_limit(self) -> float:
        return self.time if self.time is not None else math.inf if self.epochs else DEFAULT_TIME

    def serialize(self) -> dict[str, Any]:
        names = ("max_mult_adds", "max_params", "time", "epochs", "limit", "flip", "seed")
        return {name: getattr(self, name) for name in names} | {"teacher": self.teacher and str(self.teacher)}


@dataclass
class FitPlan:
    """The content of plan.json. Each attribute is a stored key, and `uses_search` and `elapsed_seconds` change."""

    settings: dict[str, Any]
    stem: str
    img_size: int
    depth: int
    channels: int
    class_count: int
    limit: int | None
    batch_size: int
    max_epochs: int
    expected_epochs: int
    weight_decay: float  # Muon's
    cutmix: bool
    search_img_size: int
    search_images: int
    search_epochs: int
    search_seconds: float | None  # None without a time limit
    uses_search: bool
    elapsed_seconds: float = 0.0
    inputs: dict[str, Any] | None = (
        None  # the digests of the data and the teacher; None in a plan of an earlier release
    )

    @property
    def shape(self) -> NetworkShape:
        return NetworkShape(self.stem, self.img_size, self.depth, self.channels)

    def create_recipe(self) -> Recipe:
        return replace(
            RECIPES["compact"],
            epochs=self.max_epochs,
            batch_size=self.batch_size,
            muon=MuonSettings(lr_scale=0.2, weight_decay=self.weight_decay),
            auto_augment="affine_cutmix" if self.cutmix else "affine",
        )

    def save(self, path: Path) -> None:
        write_output_file(path, json.dumps({"format": PLAN_FORMAT, **vars(self)}, indent=2) + "\n", RUN_FILE)


def load_plan(path: Path) -> FitPlan:
    try:
        stored = json.loads(path.read_bytes())
        plan = None if stored.pop("format") > PLAN_FORMAT else FitPlan(**stored)
    except (ValueError, RecursionError, TypeError, KeyError, AttributeError):
        raise InputError(f"{path} is damaged or does not belong to `hdarts fit`; choose another --out") from None
    if plan is None:
        raise InputError(f"{path} has a format that needs a newer timm_hdarts")
    return plan


def create_plan(
    dataset: DatasetSplits,
    settings: FitSettings,
    context: DistributedContext,
    get_remaining_seconds: Callable[[], float],
) -> FitPlan:
    """Chooses the network, and divides the time between the search and the training.

    Args:
        dataset: The images. Only their number and size steer a choice.
        settings: The budgets.
        context: The device to measure.
        get_remaining_seconds: Returns the time that is left before the export, which may be infinite.
    """
    training, validation = (subset.subsample(settings.limit) for subset in dataset.load_training_and_validation())
    native_size, class_count = estimate_median_size(training), len(training.classes)
    shapes = list_network_shapes(native_size, len(training), class_count, settings.max_params, settings.max_mult_adds)
    teacher = Teacher(settings.teacher, context.device) if settings.teacher else None
    limit, preparation_seconds, is_timed = settings.limit, 0.0, math.isfinite(settings.time_limit)
    if is_timed:
        limit, preparation_seconds = _limit_images(
            training, validation, shapes[0].img_size, teacher, settings, get_remaining_seconds()
        )
    image_count, validation_count = (min(len(subset), limit or len(subset)) for subset in (training, validation))
    batch_size = (32 if image_count <= 10_000 else 64) * (1 if context.device.type == "cpu" else 2)
    steps_per_epoch, max_epochs = max(1.0, image_count / batch_size), settings.epochs or DEFAULT_MAX_EPOCHS
    shape, step_count = shapes[0], max_epochs * steps_per_epoch
    search_size = 16 if shape.stem == "cifar" else 24
    search_seconds, search_steps = None, max(MIN_SEARCH_STEPS, SEARCH_FRACTION * step_count)
    if is_timed:
        search_shape = NetworkShape("cifar", search_size, MIN_DEPTH, SEARCH_CHANNELS)
        search_step_seconds = _SEARCH_STEP_COST * fit_timing.measure_step_seconds(
            search_shape, SEARCH_BATCH_SIZE, class_count, context
        )
        target_steps = min(step_count, compute_target_views(shape.stem, image_count) / batch_size)
        shape, step_seconds = choose_network_shape(
            shapes,
            (1 - SEARCH_FRACTION) * (get_remaining_seconds() - preparation_seconds) / target_steps,
            lambda candidate: fit_timing.measure_step_seconds(candidate, batch_size, class_count, context),
        )
        seconds = get_remaining_seconds() - preparation_seconds
        seconds -= INFERENCE_COST * validation_count / batch_size * step_seconds
        if (deficit := min(step_count, MIN_TRAINING_STEPS) * step_seconds - seconds) > 0:
            raise _create_time_error(settings, deficit, f"a training step takes {step_seconds:.2f} s here")
        search_seconds = SEARCH_FRACTION * min(seconds, step_count * step_seconds)
        search_steps = search_seconds / search_step_seconds
        step_count = min(step_count, (seconds - search_seconds) / step_seconds)
    search_images = min(image_count, 2 * SEARCH_BATCH_SIZE * int(min(search_steps, MAX_SEARCH_STEPS)))
    search_steps_per_epoch = max(1, search_images / (2 * SEARCH_BATCH_SIZE))
    expected_epochs = max(1, round(step_count / steps_per_epoch))
    mean_muon_lr = 0.2 * RECIPES["compact"].lr / 2
    return FitPlan(
        settings=settings.serialize(),
        **vars(shape),
        class_count=class_count,
        limit=limit,
        batch_size=batch_size,
        max_epochs=max_epochs,
        expected_epochs=expected_epochs,
        weight_decay=round(min(0.2, max(0.01, _TOTAL_WEIGHT_DECAY / (mean_muon_lr * step_count))), 3),
        cutmix=expected_epochs >= _MIN_CUTMIX_EPOCHS,
        search_img_size=search_size,
        search_images=search_images,
        search_epochs=max(1, round(min(search_steps, MAX_SEARCH_STEPS) / search_steps_per_epoch)),
        search_seconds=search_seconds,
        uses_search=search_steps >= MIN_SEARCH_STEPS and search_images >= 4,
    )


def _limit_images(
    training: Subset, validation: Subset, img_size: int, teacher: Teacher | None, settings: FitSettings, seconds: float
) -> tuple[int | None, float]:
    """Returns the most images per split that there is time to prepare, and the seconds that preparing them takes."""
    decoding_seconds = fit_timing.measure_decoding_seconds(training, img_size)
    teacher_seconds = decoding_seconds + fit_timing.measure_teacher_seconds(teacher) if teacher else 0.0

    def estimate_seconds(limit: int) -> float:
        return limit * (decoding_seconds + teacher_seconds) + min(limit, len(validation)) * decoding_seconds

    max_seconds = _MAX_PREPARATION_FRACTION * seconds
    if estimate_seconds(len(training)) <= max_seconds:
        return settings.limit, estimate_seconds(len(training))
    min_count = min(len(training), _MIN_IMAGES_PER_CLASS * len(training.classes))
    if (limit := bisect.bisect(range(1, len(training)), max_seconds, key=estimate_seconds)) < min_count:
        deficit = estimate_seconds(min_count) / _MAX_PREPARATION_FRACTION - seconds
        raise _create_time_error(settings, deficit, "too few images can be read and trained on")
    return limit, estimate_seconds(limit)


def _create_time_error(settings: FitSettings, deficit: float, reason: str) -> InputError:
    suggestion = math.ceil(1.2 * (settings.time_limit + deficit) / 60)
    return InputError(
        f"a time budget of {format_duration(settings.time_limit)} is too short: after startup and export, {reason}. "
        f"Try --time {suggestion}m or more"
    )
