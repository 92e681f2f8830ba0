"""Finds the header, the image column and the splits of a label table."""

import re
import statistics
import unicodedata
from itertools import chain, islice
from pathlib import Path

from timm_hdarts.data.columns import FOLD_NAME, LABEL_COLUMN_NAME, ColumnNames, find_named_column
from timm_hdarts.data.readers.image_index import ImageIndex, has_image_extension
from timm_hdarts.data.readers.table_rows import SAMPLED_ROWS, Row, read_rows
from timm_hdarts.data.split_columns import read_split_columns
from timm_hdarts.data.split_names import UNSPLIT_NAME, find_directory_role, parse_split_role
from timm_hdarts.data.subset import format_names
from timm_hdarts.errors import InputError

MULTI_LABEL = "multi-label data is not supported"
_IMAGE_COLUMN_NAME = re.compile(r"(?i).*(image|img|file|path|photo|picture).*|id|name")
_ROW_NUMBER_COLUMN_NAME = re.compile(r"(?i)\(\d+\)|unnamed: \d+|index|#")
_HEADER_CELLS = ("image", "img", "file", "photo", "picture")  # a file such as image.png matches them too
_ID = re.compile(r"(?s)(?!(V|X|Var|Column ?)1$|Unnamed:).*\d.*")  # R, spreadsheets and pandas number their columns
# pandas writes the integers of a column with gaps as 1.0, and numpy.savetxt writes 1.000000000000000000e+00.
_FLOAT = re.compile(r"-?\d+[.,]0+|-?\d(\.\d+)?[eE]\+0\d")


class LabelTable:
    """`columns` holds the cells by column name, or by "1", "2" and so on. It is empty if no cell names an image."""

    def __init__(self, path: Path, index: ImageIndex, names: ColumnNames, has_labels: bool) -> None:
        self.path = path
        self.index = index
        self.role = (path.parent != index.root and parse_split_role(path.parent.name)) or parse_split_role(path.stem)
        self.columns: dict[str, list[str]] = {}
        row_iterator = read_rows(path, lambda cell: index.match_column([cell])[0])
        sample = list(islice(row_iterator, SAMPLED_ROWS))
        width = max((len(row.cells) for row in sample), default=0)
        matches = [index.match_column([row.get_cell(column) for row in sample]) for column in range(width)]
        if not any(map(any, matches)):
            return
        self.header, start = _find_header(sample, matches)
        rows = [row for row in chain(sample[start:], row_iterator) if row.cells != self.header]  # concatenated files
        self.line_numbers = [row.line_number for row in rows]
        titles = self.header or [str(x + 1) for x in range(statistics.mode(len(row.cells) for row in rows))]
        titles = [x if x and titles.count(x) == 1 else f"{x} ({n})".strip() for n, x in enumerate(titles, 1)]
        columns = {name: [row.get_cell(column) for row in rows] for column, name in enumerate(titles)}
        self.image_column = find_named_column(names.image, titles, path) if names.image else self._find_images(columns)
        if not self.image_column:
            return
        self.columns = {x: cells if x == self.image_column else _normalize_cells(cells) for x, cells in columns.items()}
        unused = {self.image_column, *filter(_ROW_NUMBER_COLUMN_NAME.fullmatch, titles)}
        others = {name: cells for name, cells in self.columns.items() if name not in unused}
        self.split_columns, splits = read_split_columns(others, names, has_labels, path, self._find_directory_roles)
        self.other_columns = {x: others[x] for x in others if not (x in self.split_columns or FOLD_NAME.fullmatch(x))}
        splits = splits if splits and not (self.role and set(splits) == {"train"}) else [UNSPLIT_NAME] * len(rows)
        self.splits = [self.role if self.role and split == UNSPLIT_NAME else split for split in splits]
        for row, (_, cells) in enumerate(rows if self.split_columns or not has_labels else []):
            if any(cells[len(titles) :]):
                raise self.create_error(row, f"{len(cells)} cells, but the header has {len(titles)}; check the quotes")

    def create_error(self, row: int, message: str) -> InputError:
        return InputError(f"{self.path}, line {self.line_numbers[row]}: {message}")

    def _find_directory_roles(self) -> list[str | None]:
        matches = self.index.match_column(self.columns[self.image_column])
        return [find_directory_role(paths[0], ()) if len(paths) == 1 else None for paths in matches]

    def _find_images(self, columns: dict[str, list[str]]) -> str:
        """Returns the image column. Small integers may match by accident, so extensions and column names come first."""
        files = {name: self.index.match_column(cells[:SAMPLED_ROWS]) for name, cells in columns.items()}
        ranks = {}
        for name, cells in columns.items():
            if (count := len(set(chain(*files[name])))) and "mask" not in name.lower():
                is_unique = 2 * count > len(files[name]) and not LABEL_COLUMN_NAME.fullmatch(name)
                is_named = bool(_IMAGE_COLUMN_NAME.fullmatch(name))
                ranks[name] = (any(map(has_image_extension, cells[:SAMPLED_ROWS])), is_named, is_unique)
        best = [name for name, rank in ranks.items() if any(rank) and rank == max(ranks.values())]
        best.sort(key=lambda name: sum(len(paths) != 1 for paths in files[name]))  # a path is more exact than a name
        if not all({*x} <= {*y} for name in best for x, y in zip(files[best[0]], files[name], strict=True)):
            raise InputError(f"{self.path} has the image columns {format_names(best)}; name one with --image-column")
        return best[0] if best else ""


def _normalize_cells(values: list[str]) -> list[str]:
    numbers = {value: float(value.replace(",", ".")) for value in set(values) if _FLOAT.fullmatch(value)}
    integers = {value: str(int(number)) for value, number in numbers.items() if number.is_integer()}
    return [integers.get(value) or unicodedata.normalize("NFC", value) for value in values]


def _find_header(rows: list[Row], matches: list[list[list[str]]]) -> tuple[list[str], int]:
    """Returns the widest row above the first image that is not data, and the index of the first row of data."""
    column = max(range(len(matches)), key=lambda index: len(set(chain(*matches[index]))))
    cells = [row.get_cell(column) for row in rows]
    start = next((i for i, cell in enumerate(cells) if matches[column][i] and cell.lower() not in _HEADER_CELLS), 0)
    widths = {i: sum(map(bool, rows[i].cells[: len(rows[start].cells)])) for i in range(start)}  # a title has one cell
    headers = [i for i in widths if widths[i] > 1 and not (has_image_extension(cells[i]) or _ID.fullmatch(cells[i]))]
    if (index := max(headers, key=lambda i: (widths[i], i), default=None)) is not None:
        header = rows[index].cells
        shared = {x for _, row in rows[start:] if row != header for x, y in zip(header, row, strict=False) if x == y}
        # A value that recurs in its column is data, except for the numbers that name one-hot columns.
        is_data = any(map(str.isalpha if _IMAGE_COLUMN_NAME.fullmatch(cells[index]) else bool, shared))
        if not is_data or any(map(LABEL_COLUMN_NAME.fullmatch, header)):
            return header, index + 1
    return [], next((i for i in widths if widths[i] > 1), start)
