"""Finds label tables, and reads their cells."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from timm_hdarts.data.readers.image_folder import list_directory
from timm_hdarts.errors import InputError

MAX_TABLE_BYTES = 256 * 2**20
SAMPLED_ROWS = 200
_TABLE_NAME = re.compile(r".*\.[ct]sv|.*(annot|label|ground_?truth|train|val|test).*\.txt", re.IGNORECASE)
_IGNORED_TABLE_NAME = re.compile(r".*submission.*|~\$.*", re.IGNORECASE)  # Kaggle's template, Excel's lock file


class Row(NamedTuple):
    line_number: int
    cells: list[str]

    def get_cell(self, index: int) -> str:
        return self.cells[index] if index < len(self.cells) else ""


def list_tables(directory: Path) -> list[Path]:
    names = filter(_TABLE_NAME.fullmatch, list_directory(directory)[1])
    return [directory / name for name in sorted(names) if not _IGNORED_TABLE_NAME.fullmatch(name)]


def read_rows(path: Path, names_image: Callable[[str], object]) -> Iterator[Row]:
    """Yields the rows that are not blank, with stripped cells. Bytes that are not UTF-8 become surrogates."""
    line_number = 1
    try:
        if path.stat().st_size > MAX_TABLE_BYTES:
            raise InputError(f"{path} exceeds the limit of {MAX_TABLE_BYTES >> 20} MiB for a label table")
        with path.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
            sample = list(islice(file, SAMPLED_ROWS))
            if any("\0" in line for line in sample):
                raise InputError(f"{path} is not UTF-8 text; save a label table as CSV in UTF-8")
            # Spaces after a closing quote are an error in strict mode, which is needed to detect an unclosed quote.
            lines = (line.rstrip(" \r\n") + "\n" for line in chain(sample, file))
            delimiter = _choose_delimiter(sample, names_image)
            reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
            for cells in reader:
                if any(cells := [cell.strip() for cell in cells]):
                    yield Row(line_number, cells)
                line_number = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line_number}: invalid CSV ({error}); check the quotes") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def _choose_delimiter(lines: list[str], names_image: Callable[[str], object]) -> str:
    """Of the delimiters that isolate the image names, returns the one that gives the most rows one width."""
    samples = {x: list(csv.reader(lines, delimiter=x, skipinitialspace=True)) for x in "\t;,| "}
    match_counts = {x: sum(any(names_image(cell.strip()) for cell in row) for row in samples[x]) for x in samples}
    widths = {x: Counter(len(row) for row in samples[x] if len(row) > 1) for x in samples}
    delimiters = [x for x in "\t;,|" if 2 * match_counts[x] >= max(match_counts.values())]
    return max(delimiters, key=lambda x: max(widths[x].values(), default=0), default=" ")
