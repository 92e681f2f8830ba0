"""Derives a genotype from a search's run directory."""

import os
import time
from pathlib import Path
from typing import Literal

from timm_hdarts.data.splits import DataSource
from timm_hdarts.errors import HdartsError, InputError, require_range
from timm_hdarts.genotype.schema import Genotype
from timm_hdarts.search.alphas import derive_from_file
from timm_hdarts.search.budget import Budget
from timm_hdarts.search.data_location import load_data_location
from timm_hdarts.search.derivation.perturbation import DEFAULT_SCORING_IMAGES, DEFAULT_TUNING_STEPS, PerturbationTask
from timm_hdarts.search.settings import SearchSettings
from timm_hdarts.search.task import SearchTask
from timm_hdarts.training.config import RunOptions, require_choice
from timm_hdarts.training.distributed import init_distributed
from timm_hdarts.training.run_directory import RunDirectory
from timm_hdarts.training.trainer import Trainer


def derive(
    run: str | os.PathLike[str],
    max_mult_adds: int | None = None,
    *,
    budget: Budget | None = None,
    method: Literal["argmax", "perturbation"] = "argmax",
    data: DataSource | None = None,
    limit: int = DEFAULT_SCORING_IMAGES,
    tuning_steps: int = DEFAULT_TUNING_STEPS,
    options: RunOptions | None = None,
) -> Genotype:
    """Returns the genotype of a search's latest alphas, or the best one within a budget.

    Args:
        run: The search's run directory, or its alphas.json.
        max_mult_adds: Short for `budget=Budget(max_mult_adds=max_mult_adds)`, which applies to the ImageNet network.
        budget: The size that the genotype's network must fit. By default it is the search's own budget, if any.
        method: "argmax" ranks by the alphas. "perturbation" ranks by the loss of accuracy without each candidate. It
            needs the checkpoint and the images of a finished search, and calling it again resumes it.
        data: For "perturbation", the search's images, if they have moved.
        limit: For "perturbation", the number of validation images on which each removal is scored.
        tuning_steps: For "perturbation", the weight updates after each decision.
        options: For "perturbation", the device and the other options of its run.
    """
    require_choice("method", method, ("argmax", "perturbation"))
    if max_mult_adds is not None:
        if budget is not None:
            raise InputError("give max_mult_adds or budget, not both")
        budget = Budget(max_mult_adds=max_mult_adds)
    genotype = derive_from_file(run, budget)  # it also refuses an impossible budget before any long computation
    if method == "argmax":
        return genotype
    require_range("limit", limit, 2, 1_000_000)
    require_range("tuning_steps", tuning_steps, 1, 1_000_000)
    directory = Path(run) if Path(run).is_dir() else Path(run).parent
    return derive_from_file(_run_perturbation(directory, data, limit, tuning_steps, options or RunOptions()), budget)


def _run_perturbation(
    run: Path, data: DataSource | None, scoring_images: int, tuning_steps: int, options: RunOptions
) -> Path:
    """Returns the file of the scores, which serves every budget."""
    start_time, search_directory = time.monotonic(), RunDirectory(run)
    directory = RunDirectory(run / f"perturbation-{scoring_images}-{tuning_steps}")
    with init_distributed(options.device) as context:
        if context.all_reduce_any((result := directory.path / PerturbationTask.result_name).exists())[0]:
            return result
        has_checkpoint = context.all_reduce_any(search_directory.checkpoint_path.exists())[0]
        if not has_checkpoint or (stored := search_directory.load_resumed_settings("search", context)) is None:
            raise InputError(f"perturbation needs the supernet's weights, and {run} has no checkpoint.pt of a search")
        if stored["method"] == "prune":
            raise InputError(f"{run} is a pruning search, whose supernet has no other candidates left to compare")
        directory.load_resumed_settings("derive", context)  # it checks the directory before the images are read
        if data is None:
            data, options = load_data_location(run, options)
        search = SearchTask(data, search_directory, SearchSettings.deserialize(stored), options, context)
        if search.settings["data"] != stored["data"]:
            raise InputError(f"{data} does not hold the images that {run} was searched on; name those with --data")
        task = PerturbationTask(search, search_directory, scoring_images, tuning_steps)
        if Trainer(task, directory, options, context, start_time).run().result is None:
            raise HdartsError("the derivation was stopped and saved. Run the same command again to continue")
        return result
