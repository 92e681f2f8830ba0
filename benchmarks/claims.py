"""Tests the paper's two claims with several searches: `python -m benchmarks.claims DATA --out DIR`."""

import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from matplotlib.figure import Figure
from torch.nn import functional

from timm_hdarts import api
from timm_hdarts.genotype.schema import CELL_NAMES, is_reduction
from timm_hdarts.reporting.cells import render_figure
from timm_hdarts.reporting.report import Table
from timm_hdarts.search.space import PAPER_CANDIDATES
from timm_hdarts.search.task import SearchTask
from timm_hdarts.training.distributed import init_distributed
from timm_hdarts.training.run_directory import RunDirectory
from timm_hdarts.training.schema import EpochMetrics
from timm_hdarts.utils.files import write_atomically
from timm_hdarts.workflows.compare import load_run_groups
from timm_hdarts.workflows.multi_seed import deduct_elapsed_time
from timm_hdarts.workflows.tables import format_mean, format_table
from timm_hdarts_cli import exit_on_user_error, options
from timm_hdarts_cli.output import get_result_or_exit

VARIANTS: list[dict[str, Any]] = [
    {"sharing": "shared", "gamma": 0.0},
    {"sharing": "level", "gamma": 0.0},
    {"sharing": "level", "gamma": 1.0},
    {"sharing": "level", "gamma": 10.0},
]
NORMAL_CELLS = [cell for cell in CELL_NAMES if not is_reduction(cell)]
METRICS: dict[str, Callable[[EpochMetrics], float]] = {
    **{f"Skips, {cell}": lambda row, cell=cell: row["skips"][cell] for cell in CELL_NAMES},
    "Skips, all normal cells": lambda row: sum(row["skips"][cell] for cell in NORMAL_CELLS),
    "Entropy": lambda row: row["entropy"],
    "Edges led by none (%)": lambda row: 100 * row["none_share"],
    "Supernet top-1 (%)": lambda row: row["val_top1"],
    "Rounded top-1 (%)": lambda row: row["rounded_top1"],
    "Derived top-1 (%)": lambda row: row["derived_top1"],
    "Gap (points)": lambda row: row["val_top1"] - row["derived_top1"],
    "Trained top-1 (%)": lambda row: row["trained_top1"],
}
Results = dict[str, list[EpochMetrics]]  # each variant's last epoch, seed by seed


def evaluate_claims(
    data: options.Data,
    out: options.Out,
    seeds: Annotated[int, typer.Option(min=2, help="Searches for each variant.")] = 3,
    epochs: options.Epochs = 20,
    training_epochs: Annotated[int, typer.Option(help="The epochs for which each genotype is then trained.")] = 10,
    batch_size: options.BatchSize = 32,
    depth: options.Depth = 8,
    channels: options.Channels = 8,
    img_size: options.ImageSize = None,
    limit: options.Limit = 6_400,
    device: options.Device = None,
    stop_after: options.StopAfter = None,
    data_dir: options.DataDir = None,
) -> None:
    """Compare shared alphas with per-level ones, and three weights of the entropy loss."""
    start_time, directories = time.monotonic(), {}
    run_options = api.RunOptions(device=device, stop_after=stop_after, data_dir=data_dir)
    scale = {"batch_size": batch_size, "depth": depth, "channels": channels, "img_size": img_size, "limit": limit}
    for seed in range(seeds):
        for variant in VARIANTS:
            directory = out / "{sharing}-gamma{gamma:g}-seed{seed}".format(**variant, seed=seed)
            settings = directories[directory] = api.SearchSettings(**scale, **variant, epochs=epochs, seed=seed)
            get_result_or_exit(api.search(data, directory, settings, deduct_elapsed_time(run_options, start_time)))
    selection = api.select(
        data,
        {directory.name: directory for directory in directories},
        out / "selection",
        api.SelectSettings(**scale, epochs=training_epochs, random=seeds, repeats=1, rounds=1),
        deduct_elapsed_time(run_options, start_time),
    )
    get_result_or_exit(selection)
    trained_top1 = {row["name"]: row["top1_mean"] for row in selection.metrics}
    results = {
        "{sharing}, gamma {gamma:g}".format(**group[0].settings): [
            run.metrics[-1]
            | {"rounded_top1": compute_rounded_top1(data, run.path, directories[run.path], run_options)}
            | {"trained_top1": trained_top1[run.path.name]}
            for run in group
        ]
        for group in load_run_groups(list(directories))
    }
    baseline = format_values([trained_top1[f"random-{number + 1}"] for number in range(seeds)])
    text = f"{format_results(results)}\nMean ± standard deviation of {seeds} seeds. "
    text += f"Random genotypes train to {baseline}%.\n"
    write_atomically(out / "claims.md", text)
    write_atomically(out / "claims.png", render_chart(results))
    print(f"\n{text}Table: {out / 'claims.md'}\nChart: {out / 'claims.png'}")


def compute_rounded_top1(
    data: str, directory: Path, settings: api.SearchSettings, run_options: api.RunOptions
) -> float:
    """Every edge keeps its most probable candidate, `none` included: the part of derivation that entropy acts on."""
    with init_distributed(run_options.device) as context:
        run_directory = RunDirectory(directory)
        task = SearchTask(data, run_directory, settings, run_options, context)
        task.modules.load_state_dict(
            run_directory.decode_checkpoint(run_directory.checkpoint_path.read_bytes())["modules"]
        )
        return task.evaluate_supernet(functional.one_hot(task.alphas().argmax(-1), len(PAPER_CANDIDATES)).float())


def format_values(values: list[float]) -> str:
    return format_mean(statistics.mean(values), statistics.stdev(values))


def format_results(results: Results) -> str:
    rows = [
        [title, *(format_values(list(map(get_metric, runs))) for runs in results.values())]
        for title, get_metric in METRICS.items()
    ]
    return format_table(Table("Claims", ["", *results], rows))


def render_chart(results: Results) -> bytes:
    """A dot for each seed and a bar for their mean."""
    figure = Figure(figsize=(11, 10), layout="constrained")
    for index, (title, get_metric) in enumerate(METRICS.items()):
        axes = figure.add_subplot(-(-len(METRICS) // 4), 4, index + 1)
        for column, rows in enumerate(results.values()):
            values = list(map(get_metric, rows))
            axes.bar(column, statistics.mean(values), color=f"C{column}", alpha=0.3)
            x_positions = [column + 0.5 * (seed / (len(values) - 1) - 0.5) for seed in range(len(values))]
            axes.plot(x_positions, values, "o", color=f"C{column}", markersize=4, clip_on=False)
        axes.set_title(title, size=10)
        axes.set_xticks(range(len(results)), [name.replace(", ", "\n") for name in results], size=7)
        if index < len(CELL_NAMES):
            axes.set_ylim(0, 8)  # a cell's edges
    return render_figure(figure, "png")


if __name__ == "__main__":
    with exit_on_user_error():
        typer.run(evaluate_claims)
