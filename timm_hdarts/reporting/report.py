"""The self-contained HTML report of a run or an evaluation."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import Environment, PackageLoader

from timm_hdarts.genotype.schema import Genotype
from timm_hdarts.reporting.cells import render_cells, render_figure
from timm_hdarts.reporting.error_analysis import ErrorAnalysis
from timm_hdarts.utils.outputs import EVALUATION_REPORT, RUN_FILE, write_output_file

_STYLES = ("o-", "s--", "^-", "d--", "v-")  # distinguishable without color, and where they overlap
_MAX_MARKERS = 30
_TEMPLATES = Environment(loader=PackageLoader("timm_hdarts.reporting", "."), autoescape=True)


class Chart(NamedTuple):
    title: str
    lines: dict[str, list[float]]

    @classmethod
    def from_metrics(cls, title: str, metrics: list[dict[str, Any]], **labels: str) -> "Chart":
        return cls(title, {label: [row[metric] for row in metrics] for metric, label in labels.items()})


class HeatMap(NamedTuple):
    title: str
    rows: Sequence[str]
    columns: Sequence[str]
    probabilities: list[list[float]]


@dataclass(frozen=True)
class Table:
    """Each cell of `rows` is rendered as `str(cell)`, escaped. None is an empty cell."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[object]]


def write_report(
    directory: Path,
    settings: dict[str, Any],
    metrics: list[dict[str, Any]],
    summary: str,
    charts: list[Chart],
    genotype: Genotype | None,
    heat_maps: Sequence[HeatMap] = (),
    warning: str | None = None,
    *,
    tables: Sequence[Table] = (),
    detail_tables: Sequence[Table] = (),
    analysis: ErrorAnalysis | None = None,
) -> None:
    """Writes `directory/report.html`. A section without content is omitted.

    Args:
        directory: The output directory.
        settings: The rows of the settings table, and the `command` for the heading.
        metrics: The metrics of each finished epoch.
        summary: The result, as a sentence without its period.
        charts: The charts by epoch.
        genotype: The cells to draw.
        heat_maps: The probabilities of a search's candidates.
        warning: A sentence to highlight, without its period.
        tables: The tables that follow the summary.
        detail_tables: The tables at the end, before the settings.
        analysis: The errors of the last validation.
    """
    page = _render_page(
        settings=settings,
        metrics=metrics,
        summary=summary,
        warning=warning,
        charts=_encode_data_uri(_render_charts(charts)) if charts else None,
        chart_titles=[chart.title for chart in charts],
        genotype=genotype,
        cells=_encode_data_uri(render_cells(genotype)) if genotype else None,
        heat_maps=heat_maps,
        tables=tables,
        detail_tables=detail_tables,
        analysis=analysis,
    )
    write_output_file(directory / "report.html", page, RUN_FILE)


def write_evaluation_report(file: Path, settings: dict[str, Any], analysis: ErrorAnalysis) -> None:
    """Writes the report of `hdarts eval`.

    Args:
        file: The .html file.
        settings: The rows of the settings table.
        analysis: The result.
    """
    summary = analysis.accuracy.format_summary()
    page = _render_page(settings={"command": "eval"} | settings, summary=summary, analysis=analysis)
    write_output_file(file, page, EVALUATION_REPORT)


def _render_page(**variables: Any) -> str:
    return _TEMPLATES.get_template("report.html.jinja").render(variables, encode_data_uri=_encode_data_uri)


def _render_charts(charts: list[Chart]) -> bytes:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    columns = min(3, len(charts))
    rows = -(-len(charts) // columns)
    figure = Figure(figsize=(4.2 * columns, 3.2 * rows))
    figure.subplots_adjust(left=0.06, right=0.99, bottom=0.15 / rows, top=1 - 0.1 / rows, hspace=0.38, wspace=0.2)
    for index, chart in enumerate(charts, start=1):
        axes = figure.add_subplot(rows, columns, index)
        for (label, values), style in zip(chart.lines.items(), _STYLES, strict=False):
            marker_step = len(values) // _MAX_MARKERS + 1
            axes.plot(
                range(1, len(values) + 1), values, style, label=label, markersize=4, markevery=marker_step, alpha=0.85
            )
        axes.set_title(chart.title, size=11, y=1)
        axes.set_xlabel("epoch")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
        if all(isinstance(value, int) for values in chart.lines.values() for value in values):
            axes.yaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
        axes.grid(alpha=0.25)
        if len(chart.lines) > 1:
            axes.legend(fontsize=8)
    return render_figure(figure, "svg")


def _encode_data_uri(image: bytes, subtype: str = "svg+xml") -> str:
    return f"data:image/{subtype};base64,{base64.b64encode(image).decode()}"
