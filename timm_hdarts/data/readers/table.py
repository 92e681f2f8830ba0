"""Finds the header and the image, label and split columns of a label table."""

import re
from collections.abc import Sequence, Set
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Self

from timm_hdarts.data.columns import LABEL_COLUMN_NAME, ColumnNames, choose_label_column, find_named_column, is_numeric
from timm_hdarts.data.readers.image_index import ImageIndex, has_image_extension
from timm_hdarts.data.readers.table_rows import Row, read_rows
from timm_hdarts.data.split_names import parse_split_role
from timm_hdarts.data.subset import format_names
from timm_hdarts.errors import InputError

_SAMPLED_ROWS = 200
_IMAGE_COLUMN_NAME = re.compile(r"(?!.*mask)(.*(image|img|file|path|photo|picture).*|id|name)", re.IGNORECASE)
_ROW_NUMBER_COLUMN_NAME = re.compile(r"|unnamed: \d+|index|#", re.IGNORECASE)
_SPLIT_COLUMN_NAME = re.compile(r"split|(sub|data ?)?set|partition|usage|phase", re.IGNORECASE)
# pandas writes the integers of a column with gaps as 1.0, and numpy.savetxt writes 1.000000000000000000e+00.
_FLOAT = re.compile(r"-?\d+[.,]0+|-?\d(\.\d+)?[eE]\+0\d")


@dataclass(frozen=True)
class LabelTable:
    """`columns` holds the cells by column name. Without a header, the names are "1", "2" and so on."""

    path: Path
    columns: dict[str, list[str]]
    line_numbers: list[int]
    image_column: str
    has_header: bool

    @classmethod
    def read(cls, path: Path, index: ImageIndex, names: ColumnNames) -> Self | None:
        """Returns None if no column refers to the images of `index`."""
        row_iterator = read_rows(path)
        sample = list(islice(row_iterator, _SAMPLED_ROWS))
        width = max((len(row.cells) for row in sample), default=0)
        matches = [[index.find_images(row.get_cell(column))[:1] for row in sample] for column in range(width)]
        if not any(map(any, matches)):
            return None
        header, start = _find_header(sample, matches, names)
        column_names = _name_columns(header, width)
        if names.image is None:
            image_column = _choose_image_column(path, column_names, sample[start:], [x[start:] for x in matches])
        else:
            image_column = find_named_column(names.image, column_names, path)
        if image_column is None:
            return None
        rows = [row for row in chain(sample[start:], row_iterator) if row.cells != header]  # concatenated files
        if header and (row := next((row for row in rows if any(row.cells[len(header) :])), None)):
            raise InputError(
                f"{path}, line {row.line_number}: {len(row.cells)} cells, but the header has {len(header)}; quote "
                "values that contain the delimiter"
            )
        columns = {name: [row.get_cell(column) for row in rows] for column, name in enumerate(column_names)}
        if header:
            for name, title in zip(column_names, header, strict=False):
                if _ROW_NUMBER_COLUMN_NAME.fullmatch(title) and name != image_column and name != names.label:
                    del columns[name]
        return cls(path, columns, [row.line_number for row in rows], image_column, bool(header))

    def find_split_column(self) -> str | None:
        for name, values in self.columns.items():
            if name != self.image_column and not LABEL_COLUMN_NAME.fullmatch(name) and len(set(values)) <= 10:
                roles = set(map(parse_split_role, set(values)))
                if None not in roles or ("train" in roles and _SPLIT_COLUMN_NAME.fullmatch(name)):
                    return name
        return None

    def find_label_columns(self) -> list[str]:
        """Returns the label column, or the columns of a one-hot encoding. It is empty if there are no labels."""
        excluded = (self.image_column, self.find_split_column())
        columns = {
            name: values
            for name, values in self.columns.items()
            if name not in excluded and (any(values) or LABEL_COLUMN_NAME.fullmatch(name))
        }
        if len(columns) == 1 and (is_numeric(*columns.values()) or not self.has_header) and len(self.columns) == 2:
            return list(columns)
        if self.has_header and not any(map(LABEL_COLUMN_NAME.fullmatch, columns)):
            flags = [name for name, values in columns.items() if set(_normalize_numbers([*set(values)])) <= {"0", "1"}]
            if len(flags) > 1 and all(label in flags for label in self.get_labels(flags)):
                return flags
        if not self.has_header:  # as in Tiny-ImageNet, where a bounding box follows the class
            text_columns = {name: values for name, values in columns.items() if not is_numeric(values)}
            if len(text_columns) == 1:
                return list(text_columns)
        name = choose_label_column(columns, self.path)
        return [] if name is None else [name]

    def find_class_columns(self, classes: Set[str]) -> list[str]:
        """Like `find_label_columns`, where the `classes` are known. Numbers count only in a column named for labels."""
        if len(flags := [name for name in self.columns if name in classes]) > 1 and self.has_header:
            return flags
        columns = {
            name: values
            for name, values in self.columns.items()
            if name != self.image_column
            and (LABEL_COLUMN_NAME.fullmatch(name) or not (self.has_header and is_numeric(values)))
            and 2 * sum(label in classes for label in self.get_labels([name])) > len(values)
        }
        name = choose_label_column(columns, self.path) if len(columns) > 1 else next(iter(columns), None)
        return [] if name is None else [name]

    def get_labels(self, names: Sequence[str]) -> list[str]:
        """Returns each row's label in the columns `names`. It is "" for a one-hot row without exactly one 1."""
        columns = [_normalize_numbers(self.columns[name]) for name in names]
        if len(columns) == 1:
            return columns[0]
        return [names[row.index("1")] if row.count("1") == 1 else "" for row in zip(*columns, strict=True)]


def _normalize_numbers(values: list[str]) -> list[str]:
    numbers = {value: float(value.replace(",", ".")) for value in set(values) if _FLOAT.fullmatch(value)}
    integers = {value: str(int(number)) for value, number in numbers.items() if number.is_integer()}
    return [integers.get(value, value) for value in values]


def _find_header(rows: list[Row], matches: list[list[list[str]]], names: ColumnNames) -> tuple[list[str], int]:
    """Returns the header, which is empty if there is none, and the index of the first row of data."""
    column = max(range(len(matches)), key=lambda index: len(set(chain(*matches[index]))))
    first_match = next(index for index, paths in enumerate(matches[column]) if paths)
    scores = {}
    for index, row in enumerate(rows[:first_match]):  # titles, the header, and rows whose image is missing
        known_count = sum(
            cell in names or bool(LABEL_COLUMN_NAME.fullmatch(cell) or _IMAGE_COLUMN_NAME.fullmatch(cell))
            for cell in row.cells
            if not re.search(r"[\d.:]", cell)
        )
        if (cell_count := sum(map(bool, row.cells))) > 1 or (known_count and index + 1 == first_match):
            scores[index] = (not _is_file_name(row.get_cell(column)), min(known_count, 2), cell_count, index)
    if scores and (best := max(scores.values()))[0]:
        return rows[best[-1]].cells, best[-1] + 1
    return [], next(index for index, row in enumerate(rows) if index == first_match or sum(map(bool, row.cells)) > 1)


def _is_file_name(cell: str) -> bool:
    return has_image_extension(cell) or bool(re.fullmatch(r"\S*\d\S*", cell) and not re.fullmatch(r"[A-Za-z]+1", cell))


def _name_columns(header: list[str], width: int) -> list[str]:
    names = [name if header.count(name) == 1 else name and f"{name} ({index})" for index, name in enumerate(header, 1)]
    return [name or str(index) for index, name in enumerate(names + [""] * (0 if header else width), 1)]


def _choose_image_column(path: Path, names: list[str], rows: list[Row], matches: list[list[list[str]]]) -> str | None:
    """A column of small integers may match numbered files by accident, so extensions and column names come first."""
    ranks = {}
    for column, name in enumerate(names):
        if match_count := len(set(chain(*matches[column]))):
            has_extension = any(has_image_extension(row.get_cell(column)) for row in rows)
            is_named = bool(_IMAGE_COLUMN_NAME.fullmatch(name))
            is_unique = 2 * match_count > len(rows)
            if has_extension or is_named or (is_unique and not LABEL_COLUMN_NAME.fullmatch(name)):
                ranks[column] = (has_extension, is_named, is_unique)
    best = [column for column, rank in ranks.items() if rank == max(ranks.values())]
    has_paths = [column for column in best if "/" in rows[0].get_cell(column).replace("\\", "/")]
    file_names = {tuple(Path(*paths).name for paths in matches[column]) for column in best}
    if len(file_names) > 1 or any(matches[column] != matches[has_paths[0]] for column in has_paths):
        raise InputError(
            f"the columns {format_names([names[column] for column in best])} of {path} could each hold the images; "
            "name one with --image-column"
        )
    return names[(has_paths or best)[0]] if best else None
