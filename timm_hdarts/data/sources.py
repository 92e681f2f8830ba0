"""Lists the labeled splits of each kind of dataset."""

import re
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from timm_hdarts.data import layout
from timm_hdarts.data.columns import ColumnNames
from timm_hdarts.data.layout_checks import TABLE_SUFFIXES, find_label_files
from timm_hdarts.data.readers import named
from timm_hdarts.data.readers.arrays import list_array_splits, read_array_split
from timm_hdarts.data.readers.base import Reader
from timm_hdarts.data.readers.cifar import find_cifar_directories
from timm_hdarts.data.readers.image_folder import decode_name, list_all_images, list_directory
from timm_hdarts.data.readers.image_index import ImageIndex
from timm_hdarts.data.readers.table_rows import list_tables
from timm_hdarts.data.readers.table_splits import read_table_splits
from timm_hdarts.data.readers.torch_dataset import TorchDatasetReader
from timm_hdarts.data.split_names import TRAIN_NAMES, UNSPLIT_NAME, parse_split_role
from timm_hdarts.data.subset import Subset, format_names
from timm_hdarts.errors import InputError
from timm_hdarts.utils.logging import logger

SplitLoaders = dict[str, Callable[[], Subset]]  # by lowercase split name

TIMM_SPLITS = ("train", "validation", "test")
_TABLE_DIRECTORY_NAME = re.compile(r"annotations?|labels?|meta(data)?|splits?|csvs?", re.IGNORECASE)


def list_timm_splits(name: str, data_dir: Path) -> SplitLoaders:
    """The dataset may lack some of the splits, which only loading them reveals."""
    return {split: partial(load_timm_split, name, data_dir, split) for split in TIMM_SPLITS}


def load_timm_split(name: str, data_dir: Path, split: str) -> Subset:
    return Subset.from_reader(named.TimmDatasetReader(name, data_dir, split), split)


def list_npz_splits(path: Path) -> SplitLoaders:
    loaders: SplitLoaders = {}
    for split, (image_name, label_name) in list_array_splits(path).items():
        if label_name is None:
            logger.warning(f"{image_name} in {path} has no label array, so its images are not used")
        else:
            loaders[split] = partial(_load_subset, split, read_array_split, path, image_name, label_name)
    return loaders


def list_object_splits(name: str, datasets: Mapping[str, Any], columns: ColumnNames) -> SplitLoaders:
    """`datasets` holds PyTorch or Hugging Face datasets by split name."""
    loaders: SplitLoaders = {}
    for key, dataset in sorted(datasets.items(), key=lambda item: parse_split_role(str(item[0])) != "train"):
        split = str(key).lower()
        split_name = name if split == UNSPLIT_NAME else f"the {split} split of {name}"
        if isinstance(dataset, getattr(sys.modules.get("datasets"), "Dataset", ())):
            if not loaders:  # the other splits have the columns of the first
                columns = named.find_hugging_face_columns(name, dataset, columns)
            labels = named.read_labels(split_name, dataset, columns.label)[0]
            load = partial(_load_subset, split, named.HuggingFaceReader, split_name, dataset, columns)
        else:
            reader = TorchDatasetReader(split_name, dataset, columns)
            labels, load = reader.labels, partial(Subset.from_reader, reader, split)
        if (labels >= 0).any():
            loaders[split] = load
        else:
            logger.warning(f"{split_name} has no labels, so its images are not used")
    return loaders


def list_table_splits(path: Path, columns: ColumnNames) -> SplitLoaders:
    root = path.parent.absolute()
    root = root.parent if _TABLE_DIRECTORY_NAME.fullmatch(root.name) else root
    splits = read_table_splits([path.absolute()], ImageIndex(root, list_all_images(root)), columns)
    if not splits:
        raise InputError(f"{path} is not a label table: no row holds a label and the name of an image below {root}")
    if len(splits) == 1:  # test.csv may be trained on too
        return {UNSPLIT_NAME: next(iter(splits.values()))._replace(name=UNSPLIT_NAME).load}
    return {name: split.load for name, split in splits.items()}


def list_directory_splits(root: Path, columns: ColumnNames, data_version: int) -> SplitLoaders:
    """Class directories take precedence over label tables, unless `columns` names a column."""
    if data_version == 1:
        directories = layout.find_version_1_splits(root) or layout.create_single_split(root)
        return {word: partial(split.load, data_version) for word, split in directories.items()}
    loaders: SplitLoaders = {}
    if data_version > 2 and (any(columns) or not layout.has_training_classes(root)):
        if loaders := _list_cifar_splits(root, columns):
            return loaders
        loaders = _list_splits_of_tables(root, columns)
    classes: set[str] = set()
    if loaders:
        roles = {parse_split_role(name) or "train" for name in loaders}
        split_directories = layout.find_split_directories(root)
        directories = {word: split for word, split in split_directories.items() if parse_split_role(word) not in roles}
    elif any(columns) and data_version > 2:
        raise InputError(f"{root} has no label table that names its images, so no column can be selected")
    else:
        directories = layout.find_splits(root) or layout.create_single_split(root)
        if data_version > 2 and (training := next((directories[x] for x in TRAIN_NAMES if x in directories), None)):
            classes = set(map(decode_name, list_directory(training.directory)[0]))
    for word, split in directories.items():
        if word in (*TRAIN_NAMES, UNSPLIT_NAME) or split.has_classes():
            loaders[word] = partial(split.load, data_version)
        elif classes and (load := _find_split_table(root, split.directory, word, classes)):
            loaders[word] = load
        elif any(path.suffix.lower() not in TABLE_SUFFIXES for path in find_label_files(split.directory)):
            loaders[word] = partial(split.load, data_version)  # it reports the label file that cannot be read
        else:
            logger.warning(f"{split.directory} has no class directories, so its images have no labels and are not used")
    if UNSPLIT_NAME in loaders and len(loaders) > 1:
        loaders["train"] = loaders.pop(UNSPLIT_NAME)
    return loaders


def _load_subset(split: str, create_reader: Callable[..., Reader], *arguments: Any) -> Subset:
    return Subset.from_reader(create_reader(*arguments), split)


def _list_cifar_splits(root: Path, columns: ColumnNames) -> SplitLoaders:
    directories = find_cifar_directories(root)
    if len(directories) > 1:
        names = format_names([directory.path.name for directory in directories])
        raise InputError(f"{root} holds the CIFAR datasets {names}; give one of them as the data")
    return {
        split: partial(_load_subset, split, directory.read_split, split, columns.label)
        for directory in directories
        for split in directory.list_splits()
    }


def _list_splits_of_tables(root: Path, columns: ColumnNames) -> SplitLoaders:
    names = [x for x in sorted(list_directory(root)[0]) if parse_split_role(x) or _TABLE_DIRECTORY_NAME.fullmatch(x)]
    if not (tables := [table for name in ("", *names) for table in list_tables(root / name)]):
        return {}
    splits = read_table_splits(tables, ImageIndex(root, list_all_images(root)), columns)
    return {name: split.load for name, split in splits.items()}


def _find_split_table(root: Path, directory: Path, word: str, classes: set[str]) -> Callable[[], Subset] | None:
    """Finds the labels of one split beside class directories, such as Tiny-ImageNet's val/val_annotations.txt."""
    role = parse_split_role(word)
    tables = list_tables(directory) + [table for table in list_tables(root) if parse_split_role(table.stem) == role]
    if not tables:
        return None
    index = ImageIndex(root, list_all_images(root, str(directory.relative_to(root))))
    split = read_table_splits(tables, index, ColumnNames(), classes).get(role or word)
    return split and split._replace(name=word).load
