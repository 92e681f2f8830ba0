"""The text forms of the tables that `select` and `compare` give."""

import csv
import io
from collections.abc import Sequence
from typing import Any

from timm_hdarts.reporting.report import Table
from timm_hdarts.utils.tables import escape_spreadsheet_text

Row = dict[str, Any]


def format_mean(mean: float | None, deviation: float | None) -> str:
    return "" if mean is None else f"{mean:.2f}" + ("" if deviation is None else f" ± {deviation:.2f}")


def format_csv(rows: Sequence[Row]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(rows[0])
    writer.writerows([escape_spreadsheet_text(x) if isinstance(x, str) else x for x in row.values()] for row in rows)
    return text.getvalue()


def format_table(table: Table) -> str:
    """Returns aligned columns that are also a Markdown table."""
    lines = [
        ["" if cell is None else " ".join(str(cell).split()).replace("|", r"\|") for cell in row]
        for row in (table.columns, *table.rows)
    ]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "".join(f"| {' | '.join(map(str.ljust, line, widths))} |\n" for line in lines)
