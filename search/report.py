"""The metrics of a search's alphas, and its report."""

from pathlib import Path
from typing import Any

import numpy as np

from timm_hdarts.genotype.schema import CELL_NAMES, PARAMETER_FREE, Genotype
from timm_hdarts.reporting.report import Chart, HeatMap, Table, write_report
from timm_hdarts.search.derivation.argmax import format_collapse_warning
from timm_hdarts.search.derivation.budget import CandidateScores


def compute_alpha_metrics(scores: CandidateScores, genotype: Genotype) -> dict[str, Any]:
    top_candidates = np.array(scores.space.candidates)[scores.scores.argmax(-1)]
    metrics = {
        "none_share": (top_candidates == "none").astype(np.float32).mean().item(),
        "skips": {name: cell.count("skip_connect") for name, cell in genotype.cells.items()},
        "parameter_free": {name: cell.count(*PARAMETER_FREE) for name, cell in genotype.cells.items()},
    }
    return metrics if scores.removal_steps is None else metrics | {"candidates": int((scores.removal_steps == 0).sum())}


def write_search_report(
    directory: Path,
    settings: dict[str, Any],
    metrics: list[Any],
    summary: str,
    scores: CandidateScores,
    genotype: Genotype,
) -> None:
    space, weights, tables = scores.space, np.exp(scores.scores), []
    if scores.removal_steps is None:
        unit, method_chart = "edge", Chart("Edges led by none (%)", {"none": [100 * x["none_share"] for x in metrics]})
    else:
        unit, method_chart = "node", Chart.from_metrics("Remaining candidates", metrics, candidates="candidates")
        weights[scores.removal_steps > 0] = 0
        tables = _create_removal_tables(scores, scores.removal_steps, metrics[0]["steps"])
    charts = [
        Chart.from_metrics(
            "Top-1 accuracy (%)", metrics, train_top1="training batches", val_top1="supernet", derived_top1="derived"
        ),
        Chart(
            "Gap: supernet minus derived (points)", {"gap": [row["val_top1"] - row["derived_top1"] for row in metrics]}
        ),
        Chart.from_metrics(f"Entropy (nats per {unit})", metrics, entropy="entropy"),
        Chart("Skip connections", {name: [row["skips"][name] for row in metrics] for name in CELL_NAMES}),
        method_chart,
        Chart.from_metrics("Training loss", metrics, train_loss="loss"),
    ]
    heat_maps = [
        HeatMap(name, _format_edges(scores), space.candidates, cell)
        for name, cell in zip(CELL_NAMES, weights.tolist(), strict=True)
    ]
    warning = format_collapse_warning(genotype)
    write_report(directory, settings, metrics, summary, charts, genotype, heat_maps, warning, detail_tables=tables)


def _format_edges(scores: CandidateScores) -> list[str]:
    return [f"{source} → {target}" for target, source in scores.space.edges]


def _create_removal_tables(scores: CandidateScores, removal_steps: np.ndarray, steps_per_epoch: int) -> list[Table]:
    return [
        Table(
            f"{name}: the epochs after which each candidate was removed",
            ["edge", *scores.space.candidates],
            [
                [edge, *(f"{(step - 1) / steps_per_epoch:.2f}" if step else "kept" for step in row)]
                for edge, row in zip(_format_edges(scores), cell, strict=True)
            ],
        )
        for name, cell in zip(CELL_NAMES, removal_steps, strict=True)
    ]
