"""Matches the rows of label tables with image files, and groups them into splits."""

import functools
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence, Set
from pathlib import Path
from typing import NamedTuple

from timm_hdarts.data.columns import LABEL_COLUMN_NAME, ColumnNames, encode_labels, find_named_column, is_numeric
from timm_hdarts.data.readers.image_folder import ImageFileReader
from timm_hdarts.data.readers.image_index import ImageIndex
from timm_hdarts.data.readers.table import LabelTable
from timm_hdarts.data.split_names import UNSPLIT_NAME, parse_split_role
from timm_hdarts.data.subset import Subset, format_names
from timm_hdarts.errors import InputError
from timm_hdarts.utils.logging import logger

_MISSING_VALUE = re.compile(r"|\?|#?n/?a|nan|null|-?inf|#[a-z/0]+[!?]", re.IGNORECASE)  # the last is Excel's #REF!
_CONTROL_CHARACTER = re.compile("[\0-\x1f]")
_SURROGATE = re.compile("[\ud800-\udfff]")


class TableSplit(NamedTuple):
    name: str
    root: Path
    label_by_path: dict[str, str]

    def load(self) -> Subset:
        """Orders the images as class directories would, so that the order of the rows has no effect."""
        paths = sorted(self.label_by_path)
        labels, classes = encode_labels([self.label_by_path[path] for path in paths], None, self.name)
        order = labels.argsort(kind="stable")
        reader = ImageFileReader(self.root, (paths[index] for index in order))
        reader.labels, reader.classes = labels[order], classes
        return Subset.from_reader(reader, self.name)


class _Entry(NamedTuple):
    line_number: int
    image: str
    label: str
    candidates: list[str]  # the image files that match


def read_table_splits(
    paths: Sequence[Path], index: ImageIndex, names: ColumnNames, classes: Set[str] = frozenset()
) -> dict[str, TableSplit]:
    """Returns the labeled splits in the tables at `paths`. It ignores tables that refer to no image of `index`.

    `classes` are those of the training directories, if there are any. They then identify the label column.
    """
    tables = [table for path in paths if (table := LabelTable.read(path, index, names))]
    roles = {table.path: _get_table_role(table.path, index.root) for table in tables}
    tables.sort(key=lambda table: (roles[table.path] != "train", roles[table.path] is not None))
    splits: dict[str, TableSplit] = {}
    sources: dict[str, Path] = {}
    training_columns: list[str] = []
    for table in tables:
        role = roles[table.path]
        if role is None and "train" in sources and roles[sources["train"]]:
            continue  # metadata, or all rows before they were split
        if classes:
            label_columns = table.find_class_columns(classes)
        else:
            label_columns = _find_label_columns(table, names.label, training_columns, is_required=len(tables) == 1)
        if not label_columns:
            logger.warning(f"{table.path} has no column of class labels, so its images are not used")
            continue
        training_columns = training_columns or (label_columns if table.has_header else [])
        for name, label_by_path in _group_rows(table, table.get_labels(label_columns), role, index).items():
            if name in splits:
                raise InputError(
                    f"{sources[name]} and {table.path} could both hold the {name} labels; give one as the data"
                )
            splits[name], sources[name] = TableSplit(name, index.root, label_by_path), table.path
    if UNSPLIT_NAME in splits and len(splits) > 1:  # labels.csv beside test.csv
        eval_paths = {path for name in splits if name != UNSPLIT_NAME for path in splits[name].label_by_path}
        remaining = {path: x for path, x in splits.pop(UNSPLIT_NAME).label_by_path.items() if path not in eval_paths}
        splits |= {"train": TableSplit("train", index.root, remaining)} if remaining else {}
    return splits


def _get_table_role(path: Path, root: Path) -> str | None:
    return (path.parent != root and parse_split_role(path.parent.name)) or parse_split_role(path.stem)


def _find_label_columns(
    table: LabelTable, name: str | None, training_columns: list[str], is_required: bool
) -> list[str]:
    """A later table has the label columns of the first, so that the metadata of unlabeled images is not a label."""
    if training_columns and table.columns.keys() >= set(training_columns):
        return training_columns
    if name is not None:
        return [] if training_columns else [find_named_column(name, list(table.columns), table.path)]
    if training_columns and table.has_header and not any(map(LABEL_COLUMN_NAME.fullmatch, table.columns)):
        return []
    if not (columns := table.find_label_columns()) and is_required:
        raise InputError(
            f"{table.path} has no label column among {format_names(list(table.columns))}; name it with --label-column"
        )
    return columns


def _group_rows(table: LabelTable, labels: list[str], role: str | None, index: ImageIndex) -> dict[str, dict[str, str]]:
    """Returns the label of each image by split. That is the row's, else the table's, else the image directory's."""
    split_column, get_role = table.find_split_column(), functools.cache(parse_split_role)
    split_values = table.columns[split_column] if split_column else [role or UNSPLIT_NAME] * len(labels)
    entries, find_images = defaultdict(list), functools.cache(index.find_images)
    for line_number, image, label, value in zip(
        table.line_numbers, table.columns[table.image_column], labels, split_values, strict=True
    ):
        if label and not value:
            raise InputError(f"{table.path}, line {line_number}: the column {split_column!r} names no split")
        entry = _Entry(line_number, image, unicodedata.normalize("NFC", label), find_images(image))
        entries[get_role(value) or value.lower()].append(entry)
    groups = {}
    for name, split_entries in entries.items():
        if labeled := _select_labeled_entries(table.path, name, split_entries):
            groups[name] = _match_images(table.path, name, labeled, index.root)
    if list(groups) == [UNSPLIT_NAME]:
        by_directory: defaultdict[str, dict[str, str]] = defaultdict(dict)
        for path, label in groups[UNSPLIT_NAME].items():
            by_directory[_get_directory_role(path) or UNSPLIT_NAME][path] = label
        if "train" in by_directory and UNSPLIT_NAME not in by_directory:
            return by_directory
    return groups


def _select_labeled_entries(table: Path, split: str, entries: list[_Entry]) -> list[_Entry]:
    """Among class names, NA may be a class. Among numbers it is a missing value, as -1 is if no other label occurs."""
    labels = dict.fromkeys(entry.label for entry in entries)
    present = [label for label in labels if not _MISSING_VALUE.fullmatch(label)]
    if present in ([], ["-1"]):
        logger.warning(f"the {split} rows of {table} have no labels, so their images are not used")
        return []
    valid_labels = set(present) if is_numeric(present) else labels.keys() - {""}
    spellings: dict[str, str] = {}
    for label in filter(valid_labels.__contains__, labels):
        key = unicodedata.normalize("NFKC", label).rstrip(".")
        if _SURROGATE.search(label):
            problem = "is not UTF-8; save the table as CSV in UTF-8"
        elif _CONTROL_CHARACTER.search(label):
            problem = "has a line break or another control character"
        elif (other := spellings.setdefault(key.casefold() if len(key) > 1 else key, label)) != label:
            problem = f"is another spelling of {other!r}; use one spelling for each class"  # but a and A may differ
        else:
            continue
        line_number = next(entry.line_number for entry in entries if entry.label == label)
        raise InputError(f"{table}, line {line_number}: the label {label[:100]!r} {problem}")
    if unlabeled := [entry.line_number for entry in entries if entry.label not in valid_labels]:
        logger.warning(f"{len(unlabeled):,} row(s) of {table} have no label and are not used, from line {unlabeled[0]}")
    return [entry for entry in entries if entry.label in valid_labels]


def _match_images(table: Path, split: str, entries: list[_Entry], root: Path) -> dict[str, str]:
    # File names may repeat between train/ and test/, so all bare names of a split must be in one of them.
    candidates = {entry.image: entry.candidates for entry in entries}
    roles = {_get_directory_role(path) for paths in candidates.values() for path in paths}
    is_ambiguous = any(len(entry.candidates) > 1 for entry in entries)
    scope = split if split in roles else "train" if is_ambiguous and "train" in roles else None
    label_by_path: dict[str, str] = {}
    missing = []
    for line_number, image, label, paths in entries:
        if scope and (len(paths) > 1 or not re.search(r"[/\\]", image)):
            paths = [path for path in paths if _get_directory_role(path) in (scope, None)]
        if len(paths) > 1:
            raise InputError(
                f"{table}, line {line_number}: {image!r} could be any of {format_names(paths)}; give its path in the "
                "table"
            )
        if not paths:
            missing.append((line_number, image))
        elif label_by_path.setdefault(paths[0], label) != label:
            raise InputError(
                f"{table}, line {line_number}: {image!r} has the labels {label_by_path[paths[0]]!r} and {label!r}; an "
                "image must have one label"
            )
    if missing:
        raise InputError(
            f"{table}, line {missing[0][0]}: {len(missing):,} image(s) are not found in {root}: "
            f"{format_names([image for _, image in missing])}. Add the files or remove their rows"
        )
    return label_by_path


def _get_directory_role(path: str) -> str | None:
    return _parse_directory_role(path.rpartition(os.sep)[0])


@functools.lru_cache(maxsize=1024)
def _parse_directory_role(directory: str) -> str | None:
    """Reads the first component, or the second below a directory such as images."""
    first, _, rest = directory.partition(os.sep)
    second = rest.partition(os.sep)[0]
    return parse_split_role(first) or (parse_split_role(second) if second.isalpha() else None)
