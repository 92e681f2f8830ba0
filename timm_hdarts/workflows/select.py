"""Ranks genotypes by short training, with successive halving."""

import math
import os
import time
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

from timm_hdarts.data.splits import DEFAULT_HOLDOUT, DatasetSplits, DataSource
from timm_hdarts.data.subset import Subset
from timm_hdarts.errors import InputError, require_range
from timm_hdarts.models.cell import check_network_size
from timm_hdarts.models.complexity import compute_network_complexity
from timm_hdarts.models.registry import MAX_CIFAR_STEM_SIZE
from timm_hdarts.training.classification import ClassificationTask, TrainSettings
from timm_hdarts.training.config import RunOptions, Settings, require_holdout
from timm_hdarts.training.distributed import DistributedContext, init_distributed
from timm_hdarts.training.recipes import Recipe
from timm_hdarts.training.run_directory import RunDirectory
from timm_hdarts.training.schema import EpochMetrics, get_data_version
from timm_hdarts.training.task import Outcome
from timm_hdarts.training.trainer import Trainer
from timm_hdarts.utils.logging import logger
from timm_hdarts.workflows.candidates import Candidates, compute_genotype_digest, load_candidates, sample_candidates
from timm_hdarts.workflows.ranking import Candidate, create_rows, rank_candidates, save_ranking
from timm_hdarts.workflows.selection_directory import (
    TRIALS_NAME,
    check_selection_directory,
    lock_selection_directory,
    require_same_trial_settings,
)
from timm_hdarts.workflows.selection_images import split_selection_images

DEFAULTS: dict[str, Any] = {"depth": 8, "channels": 16, "epochs": 4, "limit": 12_800}
MAX_CANDIDATES = 10_000


@dataclass(frozen=True, kw_only=True)
class SelectSettings(Settings):
    """The settings of `select`, besides those of `Settings`, which describe the training runs of the last round.

    Attributes:
        random: The number of uniformly sampled genotypes to add as a baseline.
        repeats: The number of seeds with which each genotype is trained in each round.
        rounds: The maximum number of rounds. With 1, every genotype gets the same training.
        holdout: The fraction of the training images to score on.
        recipe: A key of `RECIPES`, or a `Recipe`.
    """

    random: int = 0
    repeats: int = 2
    rounds: int | None = None
    holdout: float = DEFAULT_HOLDOUT
    recipe: str | Recipe = "fast"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range("random", self.random, 0, MAX_CANDIDATES)
        require_range("repeats", self.repeats, 1, 100)
        if self.rounds is not None:
            require_range("rounds", self.rounds, 1, 100)
        require_holdout(self.holdout)
        settings = self.get_train_settings()
        assert settings.depth is not None and settings.channels is not None
        check_network_size(settings.depth, settings.channels)

    def get_train_settings(self) -> TrainSettings:
        values = {field.name: getattr(self, field.name) for field in fields(Settings)}
        return TrainSettings(**DEFAULTS | {name: x for name, x in values.items() if x is not None}, recipe=self.recipe)


def select(
    data: DataSource,
    candidates: Candidates,
    out: str | os.PathLike[str],
    settings: SelectSettings | None = None,
    options: RunOptions | None = None,
) -> Outcome:
    """Ranks genotypes, and writes the best as `out/genotype.json`. Calling it again resumes the selection.

    Each round trains the remaining genotypes from scratch and keeps the better half, and the next has twice the epochs.
    The `metrics` of a finished outcome are the rows of `out/results.csv`.

    Args:
        data: The images. Only the training images are read.
        candidates: Anything that `load_genotype` accepts, in a list or by name.
        out: The directory of the results and the training runs.
        settings: The options that determine the result.
        options: The options that may change when the selection resumes.
    """
    start_time, settings, options = time.monotonic(), settings or SelectSettings(), options or RunOptions()
    loaded = load_candidates(candidates)
    loaded += sample_candidates(settings.random, settings.seed, loaded[0].genotype if loaded else None)
    if not loaded:
        raise InputError("there is nothing to select from; name at least one genotype, or give --random N")
    with init_distributed(options.device) as context:
        check_selection_directory(Path(out), context)
        dataset = options.open_dataset(data, find_data_version(Path(out), context))
        images = split_selection_images(dataset, loaded, settings.holdout, context)
        for message in images.warnings:
            logger.warning(f"{message}.")
        warning = "; ".join(images.warnings) or None
        splits = _FixedSplits(dataset, images.training, images.scored)
        train_settings = settings.get_train_settings()
        runner = _TrialRunner(Path(out, TRIALS_NAME), splits, options, context, start_time)
        with lock_selection_directory(Path(out), context):
            if stopped := runner.run_rounds(loaded, train_settings, settings.repeats, settings.rounds):
                return replace(stopped, metrics=[])
            ranked = rank_candidates(loaded)
            shown = {"command": "select", **asdict(train_settings), "repeats": settings.repeats, "pretrained": None}
            context.run_on_primary(lambda: save_ranking(Path(out), ranked, shown, warning))
        return Outcome(Path(out, "genotype.json"), create_rows(ranked), None, context.is_primary)


def plan_rounds(candidate_count: int, final_epochs: int, max_rounds: int | None) -> list[tuple[int, int]]:
    """Returns the number of candidates and of epochs in each round. No round has under one epoch or two candidates."""
    round_count = max(1, min(math.ceil(math.log2(candidate_count)), final_epochs.bit_length(), max_rounds or 100))
    return [
        (math.ceil(candidate_count / 2**index), final_epochs >> (round_count - 1 - index))
        for index in range(round_count)
    ]


def find_data_version(path: Path, context: DistributedContext) -> int:
    """Returns the data version of a selection's stored runs, which its later runs must share.

    Args:
        path: The output directory of `select`, or of a search with several seeds.
        context: The processes of the run.
    """

    def read_data_version() -> bytes:
        checkpoints = [*path.glob(f"{TRIALS_NAME}/*/checkpoint.pt"), *path.glob("seed-*/checkpoint.pt")]
        settings = RunDirectory(checkpoints[0].parent).read_settings() if checkpoints else None
        return str(get_data_version(settings)).encode()

    return int(context.run_on_primary(read_data_version))


class _FixedSplits(DatasetSplits):
    def __init__(self, dataset: DatasetSplits, training: Subset, validation: Subset) -> None:
        vars(self).update(vars(dataset))
        self._fixed_splits = training, validation

    def load_training_and_validation(self, holdout: float | None = None) -> tuple[Subset, Subset]:
        return self._fixed_splits


class _TrialTask(ClassificationTask):
    def write_report(self, directory: Path, metrics: list[EpochMetrics]) -> None:
        """A trial is often shorter than drawing its report would be."""


@dataclass(frozen=True)
class _TrialRunner:
    directory: Path
    splits: _FixedSplits
    options: RunOptions
    context: DistributedContext
    start_time: float

    def run_rounds(
        self, candidates: list[Candidate], settings: TrainSettings, repeats: int, max_rounds: int | None
    ) -> Outcome | None:
        """Updates the results of `candidates`. Returns the outcome of a trial that was stopped, if any."""
        assert settings.epochs is not None
        schedule = plan_rounds(len(candidates), settings.epochs, max_rounds)
        for number, (count, epochs) in enumerate(schedule, start=1):
            candidates = rank_candidates(candidates)[:count] if number > 1 else candidates
            for candidate in candidates:
                candidate.round_number, candidate.epochs, candidate.accuracies = number, epochs, []
                for repeat in range(repeats):
                    logger.info(f"Round {number} of {len(schedule)}: {candidate.name}, run {repeat + 1} of {repeats}")
                    outcome = self.run_trial(candidate, replace(settings, epochs=epochs, seed=settings.seed + repeat))
                    if outcome.result is None:
                        return outcome
        return None

    def run_trial(self, candidate: Candidate, settings: TrainSettings) -> Outcome:
        """Starts or resumes one training run, and adds its result to `candidate`.

        The run's directory is named by its cells, so a selection with more candidates reuses it.
        """
        digest = compute_genotype_digest(candidate.genotype)
        directory = RunDirectory(self.directory / f"{digest}-epochs-{settings.epochs}-seed-{settings.seed}")
        stem = "imagenet" if (settings.img_size or 0) > MAX_CIFAR_STEM_SIZE else "cifar"
        resumed = directory.load_resumed_settings("train", self.context)
        settings = replace(settings, genotype=candidate.genotype)
        task = _TrialTask(f"hdarts_{stem}", self.splits, settings, self.options, self.context, resumed)
        require_same_trial_settings(directory.path, task.settings, self.context)
        outcome = Trainer(task, directory, self.options, self.context, self.start_time).run()
        if outcome.result is not None:
            candidate.accuracies.append(outcome.metrics[-1]["val_top1"])
            candidate.image_count = outcome.metrics[-1]["val_images"]
            sizes = {key: task.settings[key] for key in ("depth", "channels", "img_size")}
            candidate.complexity = compute_network_complexity(
                candidate.genotype, stem, **sizes, num_classes=len(task.classes)
            )
        return outcome
