"""Tabulates searches and training runs, with one row for the runs that differ only in their seed."""

import json
import os
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from timm.models import get_model_args

from timm_hdarts.errors import InputError
from timm_hdarts.genotype.loading import load_builtin_genotypes
from timm_hdarts.genotype.schema import FORMAT, Genotype
from timm_hdarts.models.complexity import (
    ModelComplexity,
    compute_complexity,
    compute_genotype_complexity,
)
from timm_hdarts.models.io import load_model
from timm_hdarts.reporting.report import Table
from timm_hdarts.search.alphas import derive_from_file, get_search_budget
from timm_hdarts.training.run_directory import RunDirectory
from timm_hdarts.training.schema import EpochMetrics
from timm_hdarts.utils.logging import format_duration
from timm_hdarts.workflows.candidates import compute_genotype_digest
from timm_hdarts.workflows.selection_directory import TRIALS_NAME
from timm_hdarts.workflows.tables import Row, format_mean

_MAX_DIRECTORY_DEPTH = 3


@dataclass(frozen=True)
class Run:
    path: Path
    settings: dict[str, Any]  # those that define its row, with nested keys joined by periods
    metrics: list[EpochMetrics]
    complexity: ModelComplexity | None


def compare(*runs: str | os.PathLike[str]) -> list[Row]:
    """Returns the rows of `hdarts compare --csv`. Runs share a row if only their seeds differ.

    Args:
        runs: Run directories, or directories that hold some, such as that of a search with several seeds.
    """
    groups = load_run_groups(runs)
    common = _find_common_keys([group[0].settings for group in groups])
    return [_summarize_group(group, common) for group in groups]


def load_run_groups(runs: Sequence[str | os.PathLike[str]]) -> list[list[Run]]:
    if not runs:
        raise InputError("there is nothing to compare; name at least one run directory")
    paths = {path.resolve(): path for run in runs for path in _find_runs(Path(run))}
    groups: dict[str, list[Run]] = {}
    for run in map(_load_run, paths.values()):
        groups.setdefault(json.dumps([run.settings, len(run.metrics)], sort_keys=True), []).append(run)
    return list(groups.values())


def create_comparison_table(rows: Sequence[Row]) -> Table:
    columns = ("Run", "Seeds", "Settings", "Epochs", "Parameters", "Mult-adds", "Top-1 (%)", "Derived (%)", "Time")
    cells = [
        (
            row["run"],
            row["seeds"],
            f"{row['command']} {row['settings']}",
            row["epochs"] if row["epochs_done"] == row["epochs"] else f"{row['epochs_done']} of {row['epochs']}",
            *(row[key] and f"{row[key]:,}" for key in ("params", "mult_adds")),
            *(format_mean(row[f"{key}_mean"], row[f"{key}_std"]) for key in ("top1", "derived_top1")),
            format_duration(row["seconds"]),
        )
        for row in rows
    ]
    return Table("Runs", columns, cells)


def _find_runs(path: Path) -> list[Path]:
    def list_runs(directory: Path, depth: int) -> list[Path]:
        if (directory / "settings.json").is_file():
            return [directory]
        children = sorted(directory.glob("seed-*/")) or sorted(directory.glob("*/"))  # not a selection's trials too
        return [run for child in children for run in list_runs(child, depth - 1)] if depth else []

    if not (runs := list_runs(path, _MAX_DIRECTORY_DEPTH)):
        raise InputError(f"{path} is not a run directory and holds none: there is no settings.json")
    return runs


def _load_run(path: Path) -> Run:
    settings = RunDirectory(path).read_settings() or {}
    try:
        metrics_path = path / "metrics.jsonl"
        metrics = list(map(json.loads, metrics_path.read_bytes().splitlines())) if metrics_path.exists() else []
        for row in metrics:
            float(row["seconds"]), float(row.get("val_top1", 0)), float(row.get("derived_top1", 0))
        genotype = settings.get("genotype") and Genotype.from_dict({"format": FORMAT, "cells": settings["genotype"]})
        data = settings["data"]
        shown = {key: value for key, value in settings.items() if key not in ("format", "seed", "data")}
        shown |= {"genotype": genotype and _name_genotype(genotype)}
        shown |= {"data": {key: data.get(key) for key in ("training", "validation")}}
        if loss := settings.get("architecture_loss"):
            shown["architecture_loss"] = _identify_loss(loss, path)
        complexity = _compute_search_complexity(path) if settings["command"] == "search" and metrics else None
        if settings["command"] == "train" and (network := _create_trained_network(path, settings, genotype)):
            size = settings["img_size"]
            complexity = compute_complexity(network, (network.pretrained_cfg["input_size"][0], size, size))
            # A model directory can carry arguments that settings.json lacks, such as `act_layer`.
            shown = {key: x for key, x in get_model_args(network).items() if key != "num_classes"} | shown
        return Run(path, _flatten_settings(shown), metrics, complexity)
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise InputError(f"cannot read the run in {path}: {type(error).__name__}: {error}") from None


def _identify_loss(loss: dict[str, Any], path: Path) -> dict[str, Any]:
    """An earlier release stored no `values`, so a loss that may hold some equals only that of the same call."""
    if "values" in loss or (loss["name"].isidentifier() and "digest" in loss):
        return loss
    directory = path.resolve()
    is_series = directory.name.startswith("seed-") and (directory.parent / TRIALS_NAME).is_dir()
    return loss | {"run": str(directory.parent if is_series else directory)}


def _compute_search_complexity(path: Path) -> ModelComplexity:
    """A search counts as its budget's network, or else as its CIFAR network."""
    derived = derive_from_file(path)
    budget = get_search_budget(derived.provenance)
    return budget.compute_complexity(derived) if budget else compute_genotype_complexity(derived, "cifar")


def _create_trained_network(path: Path, settings: dict[str, Any], genotype: Genotype | None) -> Any:
    """Returns the run's network without weights, or None for an unfinished run of another package's model."""
    if (path / "model").exists():
        return load_model(path, pretrained=False)
    if not genotype:
        return None
    arguments = {"genotype": genotype, "depth": settings["depth"], "channels": settings["channels"]}
    arguments |= {key: settings.get(key) for key in ("stem_channels", "squeeze_excite")}  # stored only if given
    return load_model(settings["model"], pretrained=False, num_classes=len(settings["data"]["classes"]), **arguments)


def _name_genotype(genotype: Genotype) -> str:
    names = [name for name, builtin in load_builtin_genotypes().items() if builtin == genotype]
    return names[0] if names else compute_genotype_digest(genotype)


def _flatten_settings(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if isinstance(value, dict):
            flat |= _flatten_settings(value, f"{prefix}{key}.")
        elif value is not None:
            flat[prefix + key] = ",".join(map(str, value)) if isinstance(value, list) else value
    return flat


def _find_common_keys(all_settings: list[dict[str, Any]]) -> dict[str, set[str]]:
    """Returns, by command, the keys whose value is the same in all its runs."""
    common: dict[str, set[tuple[str, Any]]] = {}
    for settings in all_settings:
        common.setdefault(settings["command"], set(settings.items())).intersection_update(settings.items())
    return {command: {key for key, _ in items} for command, items in common.items()}


def _summarize_group(group: list[Run], common_keys: dict[str, set[str]]) -> Row:
    settings, complexities = group[0].settings, [run.complexity for run in group if run.complexity]
    hidden = common_keys[settings["command"]] - {"model", "method"} | {"epochs"}
    row = {
        "run": str(group[0].path) + (f" and {len(group) - 1} more" if len(group) > 1 else ""),
        "seeds": len(group),
        "command": settings["command"],
        "settings": " ".join(f"{key}={value}" for key, value in settings.items() if key not in hidden),
        "epochs_done": len(group[0].metrics),
        "epochs": settings.get("epochs", 1),
    }
    for key in ("params", "mult_adds"):
        row[key] = round(statistics.mean(getattr(x, key) for x in complexities)) if complexities else None
    for column, key in (("top1", "val_top1"), ("derived_top1", "derived_top1")):
        values = [run.metrics[-1][key] for run in group if run.metrics and key in run.metrics[-1]]
        row[f"{column}_mean"] = round(statistics.mean(values), 4) if values else None
        row[f"{column}_std"] = round(statistics.stdev(values), 4) if len(values) > 1 else None
    return row | {"seconds": round(statistics.mean(sum(x["seconds"] for x in run.metrics) for run in group), 1)}
