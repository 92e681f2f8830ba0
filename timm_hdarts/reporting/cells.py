"""Drawings of a genotype's cells."""

import functools
import io
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from timm_hdarts.genotype.schema import CellGenotype, Genotype
from timm_hdarts.utils.outputs import DRAWING, check_output_file, write_output_file

if TYPE_CHECKING:  # Matplotlib takes half a second to import, so the functions that draw import it
    from matplotlib.figure import Figure

_COLORS = {"sep": "#0b6bb0", "dil": "#00835f", "con": "#8e4aa0", "max": "#b86200", "avg": "#b86200", "ski": "#666666"}
_ROW_HEIGHT, _COLUMN_WIDTH = 0.24, 0.42  # inches
_LABEL_WIDTH = 1.25


def render_figure(figure: "Figure", file_format: str) -> bytes:
    """Returns the same bytes for the same figure, without a timestamp."""
    from matplotlib import rc_context

    buffer = io.BytesIO()
    with rc_context({"svg.hashsalt": "hdarts"}):
        figure.savefig(buffer, format=file_format, dpi=130, metadata={"Date": None} if file_format == "svg" else {})
    return buffer.getvalue()


def draw_genotype(genotype: Genotype, path: str | os.PathLike[str]) -> None:
    """Draws the five cells.

    Args:
        genotype: The cells.
        path: The .svg or .png file to write.
    """
    check_output_file(path, DRAWING)
    write_output_file(path, render_cells(genotype, Path(path).suffix.lower().removeprefix(".")), DRAWING)


@functools.lru_cache(maxsize=4)
def render_cells(genotype: Genotype, file_format: str = "svg") -> bytes:
    """Normal cells on top and reductions below, from the lowest level on the left."""
    from matplotlib.figure import Figure

    nodes = max(len(cell.nodes) for cell in genotype.cells.values())
    row_count = max(len(cell.edges) + len(cell.nodes) / 2 for cell in genotype.cells.values())
    width, height = (nodes + 2) * _COLUMN_WIDTH + _LABEL_WIDTH + 0.5, (row_count + 5.5) * _ROW_HEIGHT
    figure = Figure(figsize=(3 * width, 2 * height), facecolor="white")
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, 3 * width), ylim=(2 * height, 0))
    axes.axis("off")
    for index, (name, cell) in enumerate(genotype.cells.items()):
        _draw_cell(axes, name, cell, index * width / 2 + 0.35, index % 2 * height + _ROW_HEIGHT)
    return render_figure(figure, file_format)


def _draw_cell(axes: Any, name: str, cell: CellGenotype, left: float, top: float) -> None:
    """Each state is a line running down and each edge has a row of its own, so labels can never collide."""
    from matplotlib.patches import FancyArrowPatch, FancyBboxPatch

    columns = [left + state * _COLUMN_WIDTH for state in range(len(cell.nodes) + 2)]
    edge_rows, next_row = [], 2.0
    for node in cell.nodes:
        edge_rows.append([top + (next_row + index) * _ROW_HEIGHT for index in range(len(node))])
        next_row += len(node) + 0.5
    starts = [top + _ROW_HEIGHT] * 2 + [(rows[0] + rows[-1]) / 2 for rows in edge_rows]
    bottom = edge_rows[-1][-1] + 1.3 * _ROW_HEIGHT
    ends = [bottom if state in cell.concat else start for state, start in enumerate(starts)]
    axes.text(left - 0.2, top, name, weight="bold", size=11, va="center")
    for state, (node, rows) in enumerate(zip(cell.nodes, edge_rows, strict=True), start=2):
        for (operation, source), row in zip(node, rows, strict=True):
            color, ends[source] = _COLORS[operation[:3]], max(ends[source], row)
            axes.add_artist(
                FancyArrowPatch(
                    (columns[source], row),
                    (columns[state] - 0.08, row),
                    arrowstyle="-|>",
                    mutation_scale=9,
                    color=color,
                    shrinkA=0,
                    shrinkB=0,
                    zorder=3,
                )
            )
            axes.plot(columns[source], row, "o", color=color, markersize=4, zorder=3)
            axes.text(columns[state] + 0.16, row, operation, color=color, size=9, va="center")
    for state, (column, start, end) in enumerate(zip(columns, starts, ends, strict=True)):
        axes.plot([column, column], [start, end], color="#b8bec6", linewidth=1.5, zorder=1)
        label, row_count = (("k-2", "k-1")[state], 1) if state < 2 else (str(state), len(cell.nodes[state - 2]))
        width, height = 0.18 if state < 2 else 0.08, row_count * _ROW_HEIGHT - 0.14
        corner = (column - width / 2, start - height / 2)
        axes.add_artist(FancyBboxPatch(corner, width, height, "round,pad=0.04", fc="#e9edf2", ec="#5b6570", zorder=4))
        axes.text(column, start, label, size=8, ha="center", va="center_baseline", zorder=5)
    first, last = columns[min(cell.concat)], columns[max(cell.concat)]
    axes.plot([first, last], [bottom, bottom], color="#5b6570", linewidth=4, solid_capstyle="round", marker="o", ms=3)
    axes.text(last + 0.16, bottom, "concatenate", size=9, va="center", color="#333333")
