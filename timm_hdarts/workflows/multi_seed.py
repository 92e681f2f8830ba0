"""The paper's protocol: several searches that differ in their seed, and a selection among their genotypes."""

import math
import os
import time
from dataclasses import fields, replace
from pathlib import Path

from timm_hdarts.data.splits import DEFAULT_HOLDOUT, DataSource
from timm_hdarts.errors import InputError, require_range
from timm_hdarts.genotype.loading import parse_genotype
from timm_hdarts.genotype.schema import Genotype
from timm_hdarts.search import task
from timm_hdarts.search.function_identity import DescribedFunction
from timm_hdarts.search.settings import SearchSettings
from timm_hdarts.training.config import RunOptions, Settings
from timm_hdarts.training.distributed import init_distributed
from timm_hdarts.training.task import Outcome
from timm_hdarts.utils.logging import logger
from timm_hdarts.workflows.select import SelectSettings, find_data_version, select
from timm_hdarts.workflows.selection_directory import (
    check_selection_directory,
    lock_selection_directory,
    require_same_seed_series,
)

MAX_SEEDS = 1000
SELECTION_EPOCH_FRACTION = 1 / 3  # of a search's epochs, for the last round


def search(
    data: DataSource,
    out: str | os.PathLike[str],
    settings: SearchSettings | None = None,
    options: RunOptions | None = None,
    *,
    seeds: int | None = None,
    random: int = 0,
) -> Outcome:
    """Searches on the training images, and writes `out/genotype.json`. Calling it again resumes the run.

    Args:
        data: An image directory, a label table, an .npz file, a dataset name or a dataset object.
        out: The run directory.
        settings: The options that determine the result.
        options: The options that may change when the run resumes.
        seeds: The number of searches, from `settings.seed` on. Each runs in `out/seed-K`, and the outcome is then that
            of `select` among their genotypes. `settings.holdout` defaults to 0.1 in that case.
        random: With `seeds`, the number of uniformly sampled genotypes to add to the selection.
    """
    if seeds is None:
        if random:
            raise InputError("--random adds genotypes to the selection after several searches, so it needs --seeds")
        return task.search(data, out, settings, options)
    start_time, options, settings = time.monotonic(), options or RunOptions(), settings or SearchSettings()
    require_range("seeds", seeds, 1, MAX_SEEDS)
    settings = replace(settings.apply_preset(), holdout=settings.holdout or DEFAULT_HOLDOUT)
    if settings.architecture_loss is not None:
        settings = replace(settings, architecture_loss=DescribedFunction(settings.architecture_loss))
    select_settings = _derive_select_settings(settings, random)
    with init_distributed(options.device) as context:
        check_selection_directory(Path(out), context)
        require_same_seed_series(Path(out), f"seed-{settings.seed}", context)
        dataset = options.open_dataset(data)  # refuses a wrong name before `out` is created
        if settings.budget and not Path(out).exists():  # and likewise a budget that nothing fits
            replace(settings, budget=settings.budget.resolve_classes(len(dataset.load_training()[0].classes)))
        genotypes: dict[str, Genotype] = {}
        with lock_selection_directory(Path(out), context):
            data_version = find_data_version(Path(out), context)
            for seed in range(settings.seed, settings.seed + seeds):
                logger.info(f"Search {len(genotypes) + 1} of {seeds}, with seed {seed}")
                name, seed_settings = f"seed-{seed}", replace(settings, seed=seed)
                seed_options = deduct_elapsed_time(options, start_time)
                outcome = task.search(data, Path(out, name), seed_settings, seed_options, data_version)
                if outcome.result is None:
                    return outcome
                genotypes[name] = parse_genotype(context.run_on_primary(outcome.result.read_bytes).decode())
        return select(data, genotypes, out, select_settings, deduct_elapsed_time(options, start_time))


def deduct_elapsed_time(options: RunOptions, start_time: float) -> RunOptions:
    """Returns the options of the next of several runs that share `stop_after` since the monotonic `start_time`."""
    if options.stop_after is None:
        return options
    return replace(options, stop_after=max(0.0, start_time + options.stop_after - time.monotonic()))


def _derive_select_settings(settings: SearchSettings, random: int) -> SelectSettings:
    """The selection trains networks of the supernet's size, with the search's image size and limit."""
    assert settings.epochs is not None and settings.holdout is not None
    shared = {field.name: getattr(settings, field.name) for field in fields(Settings)}
    shared |= {"epochs": math.ceil(SELECTION_EPOCH_FRACTION * settings.epochs), "lr": None}
    return SelectSettings(**shared, holdout=settings.holdout, random=random)
