"""Finds the label tables of a dataset, and lists the splits that they give."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from pathlib import Path

from timm_hdarts.data.columns import ColumnNames, find_named_column
from timm_hdarts.data.layout_checks import exclude_masks
from timm_hdarts.data.readers.image_folder import list_all_images, list_directory
from timm_hdarts.data.readers.image_index import ImageIndex, has_image_extension
from timm_hdarts.data.readers.table import LabelTable
from timm_hdarts.data.readers.table_labels import read_labels
from timm_hdarts.data.readers.table_rows import SAMPLED_ROWS, list_tables, read_rows
from timm_hdarts.data.readers.table_splits import join_tables, load_table_split
from timm_hdarts.data.split_names import UNSPLIT_NAME, is_split_name, parse_split_role
from timm_hdarts.data.subset import Subset
from timm_hdarts.errors import InputError
from timm_hdarts.utils.logging import logger

SplitLoaders = dict[str, Callable[[], Subset]]  # by lowercase split name

_TABLE_DIRECTORY_NAME = re.compile(r"annotations?|labels?|meta(data)?|splits?|csvs?", re.IGNORECASE)


def list_table_splits(path: Path, columns: ColumnNames) -> SplitLoaders:
    """Returns the splits of the one table at `path`."""
    root = path.parent.absolute()
    root = root.parent if _TABLE_DIRECTORY_NAME.fullmatch(root.name) else root
    tables = read_tables(root, columns, [path.absolute()])
    splits = join_tables(read_labels(tables, columns.label, set()), {})
    if not splits:
        raise InputError(f"{path} is not a label table: no row holds a label and the name of an image below {root}")
    if len(splits) == 1 and ("train" in splits or not tables[0].split_columns):  # test.csv may be trained on too
        splits = {UNSPLIT_NAME: splits.popitem()[1]}
    return _create_loaders(root, splits)


def list_labeled_splits(root: Path, tables: list[LabelTable], columns: ColumnNames) -> SplitLoaders:
    """Returns the splits whose labels are in `tables`."""
    return _create_loaders(root, join_tables(read_labels(tables, columns.label, set()), {}))


def find_split_table(root: Path, directory: Path, word: str, classes: set[str]) -> Callable[[], Subset] | None:
    """Finds the labels of one split beside class directories, such as Tiny-ImageNet's val/val_annotations.txt."""
    role = parse_split_role(word)
    paths = list_tables(directory) + [path for path in list_tables(root) if parse_split_role(path.stem) == role]
    tables = read_tables(root, ColumnNames(split="none"), paths, directory=str(directory.relative_to(root)))
    split = join_tables(read_labels(tables, None, classes), {}).get(role or word)
    return partial(load_table_split, word, root, split) if split else None


def divide_training_split(root: Path, load: Callable[[], Subset], tables: list[LabelTable]) -> SplitLoaders:
    """Returns the splits into which `tables` divide the class directories that `load` reads, or nothing."""
    if not any({*table.splits} - {"train", UNSPLIT_NAME} for table in tables):
        return {}
    subset = load()
    paths = (str(Path(subset.reader.get_image_name(index)).relative_to(root)) for index in subset.indices)
    known = {path: subset.classes[label] for path, label in zip(paths, subset.labels, strict=True)}
    splits = join_tables([(table, [""] * len(table.splits)) for table in tables], known)
    if "train" not in splits:
        raise InputError(f"the tables in {root} leave no image for training; check their splits, or see --split-column")
    return {} if splits["train"] == known else _create_loaders(root, splits)


def find_tables(root: Path) -> list[Path]:
    """Lists the tables at the top level, in split directories, and in a directory such as annotations."""
    names = [x for x in sorted(list_directory(root)[0]) if parse_split_role(x) or _TABLE_DIRECTORY_NAME.fullmatch(x)]
    return [path for name in ("", *names) for path in list_tables(root / name)]


def read_tables(
    root: Path, columns: ColumnNames, paths: Sequence[Path], has_labels: bool = False, directory: str | None = None
) -> list[LabelTable]:
    """Returns the tables that name images.

    Args:
        root: The dataset's directory.
        columns: The columns that the user has named.
        paths: The table files.
        has_labels: Whether class directories give the labels.
        directory: The subdirectory of `root` that holds the images, if they are not anywhere below it.
    """
    index = ImageIndex(root, exclude_masks(list(list_all_images(root, directory))) if paths else [])
    tables = []
    for table in (LabelTable(path, index, columns, has_labels) for path in paths):
        if table.columns:
            tables.append(table)
        elif has_labels and columns.split != "none" and _lists_images_with_splits(table.path):
            raise InputError(
                f"{table.path} seems to assign images to splits, but names no file below {root}. Correct its paths and "
                "extensions, or pass --split-column none"
            )
        elif table.role and (count := sum(1 for _ in read_rows(table.path, bool))):
            logger.warning(f"{table.path} names no image below {root}, so its {count:,} line(s) are not used")
    if tables and columns.split not in (None, "none"):
        find_named_column(str(columns.split), [name for table in tables for name in table.columns], tables[0].path)
    return tables


def _lists_images_with_splits(path: Path) -> bool:
    cells = {cell for row in islice(read_rows(path, has_image_extension), SAMPLED_ROWS) for cell in row.cells}
    return any(map(has_image_extension, cells)) and any(is_split_name(cell.removeprefix("is")) for cell in cells)


def _create_loaders(root: Path, splits: dict[str, dict[str, str]]) -> SplitLoaders:
    for name in sorted(splits.keys() - {"train", "val", "test", UNSPLIT_NAME}):
        logger.warning(f"{len(splits[name]):,} image(s) are in the split {name!r}, which only `eval --split` uses")
    return {name: partial(load_table_split, name, root, split) for name, split in splits.items()}
