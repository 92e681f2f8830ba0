"""A search's `alphas.json`, from which genotypes are derived."""

import json
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from timm_hdarts.errors import InputError
from timm_hdarts.genotype.loading import MAX_BYTES
from timm_hdarts.genotype.schema import CELL_NAMES, Genotype
from timm_hdarts.search.budget import Budget
from timm_hdarts.search.derivation.argmax import compute_log_probabilities, select_top_edges
from timm_hdarts.search.derivation.budget import CandidateScores
from timm_hdarts.search.space import PAPER_SPACE, SearchSpace
from timm_hdarts.utils.outputs import RUN_FILE, write_output_file

FORMAT = 1
FILE_NAME = "alphas.json"


def save_alphas(directory: Path, alphas: Tensor, scores: CandidateScores, provenance: Mapping[str, Any]) -> None:
    tables: dict[str, Any] = {"alphas": alphas}
    if scores.removal_steps is not None:  # otherwise the scores follow from the alphas
        tables |= {"scores": scores.scores, "removal_steps": scores.removal_steps}
    content = {
        "format": FORMAT,
        "candidates": scores.space.candidates,
        "nodes": scores.space.node_count,
        "provenance": provenance,
        **{key: dict(zip(CELL_NAMES, table.tolist(), strict=True)) for key, table in tables.items()},
    }
    write_output_file(directory / FILE_NAME, json.dumps(content) + "\n", RUN_FILE)


def load_scores(run: str | os.PathLike[str]) -> tuple[CandidateScores, dict[str, Any]]:
    """Returns the scores and the provenance in a run directory or an alphas file."""
    path = Path(run) / FILE_NAME if Path(run).is_dir() else Path(run)
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is over {MAX_BYTES:,} bytes long")
        content = json.loads(path.read_bytes())
        if content["format"] != FORMAT:
            raise ValueError(f"it has format {content['format']!r}, and this release reads format {FORMAT}")
        provenance = dict(content.get("provenance", {}))
        get_search_budget(provenance)
        return _parse_scores(content, get_search_settings(provenance).get("sharing") == "shared"), provenance
    except OSError as error:
        if seed_directory := next(path.parent.glob(f"seed-*/{FILE_NAME}"), None):
            raise InputError(f"{run} holds several searches; name one, such as {seed_directory.parent}") from None
        raise InputError(f"cannot read {path}: {error.strerror}. A search writes it after its first epoch") from None
    except (ValueError, TypeError, KeyError, RecursionError, OverflowError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{path} is not a search's alphas file: {reason}") from None


def derive_from_file(run: str | os.PathLike[str], budget: Budget | None = None) -> Genotype:
    """Returns the best genotype within `budget`, or by default within the budget of the search, if it had one."""
    scores, provenance = load_scores(run)
    if budget is not None:
        data = provenance.get("data")
        class_count = data.get("classes") if isinstance(data, Mapping) else None
        provenance["budget"] = budget.resolve_classes(class_count if isinstance(class_count, int) else None).to_dict()
    return derive_from_scores(scores, provenance)


def derive_from_scores(scores: CandidateScores, provenance: dict[str, Any]) -> Genotype:
    """Returns the best genotype within the budget that `provenance` records, if any."""
    choices = scores.select_choices(get_search_budget(provenance))
    return replace(scores.space.build_genotype(choices), provenance=provenance)


def get_search_settings(provenance: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns the settings of the search that found a genotype, which are empty for any other genotype."""
    settings = provenance.get("settings")
    return settings if isinstance(settings, Mapping) else {}


def get_search_budget(provenance: Mapping[str, Any]) -> Budget | None:
    fields = provenance.get("budget") or get_search_settings(provenance).get("budget")
    return Budget(**fields) if fields else None


def _parse_scores(content: dict[str, Any], is_shared: bool) -> CandidateScores:
    space = SearchSpace(tuple(content["candidates"]), content.get("nodes", PAPER_SPACE.node_count))

    def parse_table(key: str) -> np.ndarray:
        table = np.array([content[key][name] for name in CELL_NAMES], np.float64)
        if table.shape != space.shape or not np.isfinite(table).all():
            raise ValueError(f"it needs finite {key} of shape {space.shape} for {', '.join(space.candidates)}")
        return table

    scores = CandidateScores(
        space, "shared" if is_shared else "level", compute_log_probabilities(torch.from_numpy(parse_table("alphas")))
    )
    if "removal_steps" not in content:
        return scores
    removal_steps = parse_table("removal_steps")
    if any(removal_steps[choice] for choice in select_top_edges(space, removal_steps == 0)):
        raise ValueError("its removal_steps leave a node with fewer than two edges")
    return replace(scores, scores=parse_table("scores"), removal_steps=removal_steps)
