"""Joins label tables on their images, and groups the images into splits."""

import os
from collections import defaultdict
from pathlib import Path

from timm_hdarts.data.labels import encode_labels
from timm_hdarts.data.readers.image_folder import ImageFileReader
from timm_hdarts.data.readers.table import MULTI_LABEL, LabelTable
from timm_hdarts.data.split_names import UNSPLIT_NAME, find_directory_role, is_split_name, parse_split_role
from timm_hdarts.data.subset import Subset, format_names
from timm_hdarts.utils.logging import logger


def load_table_split(name: str, root: Path, label_by_path: dict[str, str]) -> Subset:
    """Orders the images as class directories would, so that the order of the rows has no effect."""
    paths = sorted(label_by_path)
    labels, classes = encode_labels([label_by_path[path] for path in paths], None, name)
    order = labels.argsort(kind="stable")
    reader = ImageFileReader(root, (paths[index] for index in order))
    reader.labels = labels[order]
    reader.classes = classes
    return Subset.from_reader(reader, name)


def join_tables(tables: list[tuple[LabelTable, list[str]]], known: dict[str, str]) -> dict[str, dict[str, str]]:
    """Returns the label of each path by split, from tables with their labels and the `known` training images."""
    label_by_path = dict(known)
    classes = frozenset([*known.values(), *(x for _, labels in tables for x in set(labels) if not is_split_name(x))])
    members = defaultdict(set, train=set(known))
    for table, labels in tables:
        # Without test/, the names in Kaggle's unlabeled test.csv match the files of train.csv that are numbered alike.
        ignored = members["train"] if table.role == "test" and not known and not any(labels) else set()
        ignored = {path for path in ignored if find_directory_role(path, classes) == "train"}
        for split in dict.fromkeys(table.splits):
            is_training = split in ("train", UNSPLIT_NAME)
            rows = [x for x, name in enumerate(table.splits) if name == split and (labels[x] or not is_training)]
            for row, path in _match_rows(table, rows, labels, classes).items():
                if (label := labels[row]) and (other := label_by_path.setdefault(path, label)) != label:
                    raise table.create_error(row, f"{path!r} has the labels {other!r} and {label!r}; {MULTI_LABEL}")
                members[split] |= {path} - ignored
    unsplit = members.pop(UNSPLIT_NAME, set()).difference(*members.values())
    common_directory = os.path.commonprefix(list(unsplit)).rpartition(os.sep)[0]  # noqa: RUF071 - paths may be absolute
    for path in unsplit:
        members[find_directory_role(path.removeprefix(common_directory), classes) or "train"].add(path)
    if withheld := members["train"] & set().union(*(paths for name, paths in members.items() if name != "train")):
        logger.info(f"{len(withheld):,} image(s) are not trained on, because a table assigns them to another split")
        members["train"] -= withheld
    if members["train"] == unsplit == label_by_path.keys() and parse_split_role(common_directory) != "train":
        members = defaultdict(set, {UNSPLIT_NAME: unsplit})
    splits = {name: {x: label_by_path[x] for x in paths & label_by_path.keys()} for name, paths in members.items()}
    return {name: split for name, split in splits.items() if name and split}


def _match_rows(table: LabelTable, rows: list[int], labels: list[str], classes: frozenset[str]) -> dict[int, str]:
    """Returns the image of each of `rows`, which share a split. File names may repeat between train/ and test/."""
    images = table.columns[table.image_column]
    matches = dict(zip(rows, table.index.match_column([images[row] for row in rows]), strict=True))
    roles = {x: find_directory_role(x, classes) for paths in matches.values() for x in paths}
    scopes = [table.splits[row] for row in rows[:1]] + ["train"] * any(len(x) > 1 for x in matches.values())
    scope = next((name for name in scopes if name in roles.values()), None)
    for row, paths in matches.items():
        if scope and (len(paths) > 1 or not {"/", "\\"}.intersection(images[row])):
            paths = [path for path in paths if roles[path] in (scope, None)]
        if len(paths) > 1:  # the row may name the directory, as its class or in a column of its own
            cells = {cells[row] for cells in table.columns.values()}
            if len(paths := [path for path in paths if Path(path).parent.name in cells] or paths) > 1:
                raise table.create_error(row, f"{images[row]!r} could be any of {format_names(paths)}; give its path")
        matches[row] = paths
    if missing := [row for row in rows if not matches[row]]:
        location = f"the {scope} images of {table.index.root}" if scope else table.index.root
        listing = format_names([images[row] for row in missing])
        error = table.create_error(missing[0], f"{len(missing):,} image(s) are not found in {location}: {listing}")
        if any(labels[row] for row in missing):
            raise error
        logger.warning(error)
    return {row: paths[0] for row, paths in matches.items() if paths}
