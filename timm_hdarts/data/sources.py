"""Lists the labeled splits of each kind of dataset."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from timm_hdarts.data import layout, table_sources
from timm_hdarts.data.archive import extract_archive
from timm_hdarts.data.columns import ColumnNames
from timm_hdarts.data.config import DATA_VERSION
from timm_hdarts.data.hugging_face_splits import apply_split_columns, is_hugging_face_dataset
from timm_hdarts.data.layout_checks import TABLE_SUFFIXES, find_label_files, get_format_remedy
from timm_hdarts.data.readers import named
from timm_hdarts.data.readers.arrays import list_array_splits, read_array_split
from timm_hdarts.data.readers.base import Reader
from timm_hdarts.data.readers.cifar import find_cifar_directories
from timm_hdarts.data.readers.image_folder import decode_name, list_directory
from timm_hdarts.data.readers.torch_dataset import TorchDatasetReader
from timm_hdarts.data.split_names import TRAIN_NAMES, UNSPLIT_NAME, parse_split_role
from timm_hdarts.data.subset import Subset, format_names
from timm_hdarts.data.table_sources import SplitLoaders
from timm_hdarts.errors import InputError
from timm_hdarts.utils.logging import logger

TIMM_SPLITS = ("train", "validation", "test")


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
    datasets = apply_split_columns(name, datasets, columns)
    for key, dataset in sorted(datasets.items(), key=lambda item: parse_split_role(str(item[0])) != "train"):
        split = str(key).lower()
        split_name = name if split == UNSPLIT_NAME else f"the {split} split of {name}"
        if is_hugging_face_dataset(dataset):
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


def list_file_splits(path: Path, columns: ColumnNames) -> SplitLoaders:
    """`path` is a ZIP archive of a directory, or a label table."""
    if path.suffix.lower() == ".zip":
        return list_directory_splits(extract_archive(path), columns, DATA_VERSION)
    if remedy := get_format_remedy(path, path.parent):
        raise InputError(f"{path} cannot be read directly. {remedy}")
    return table_sources.list_table_splits(path, columns)


def list_directory_splits(root: Path, columns: ColumnNames, data_version: int) -> SplitLoaders:
    """Class directories take precedence over label tables, unless `columns` names the image or label column."""
    if data_version == 1:
        directories = layout.find_version_1_splits(root) or layout.create_single_split(root)
        return {word: partial(split.load, data_version) for word, split in directories.items()}
    loaders: SplitLoaders = {}
    table_paths = table_sources.find_tables(root) if data_version > 2 else []
    is_table_required = bool(columns.image or columns.label)
    if data_version > 2 and (is_table_required or not layout.has_training_classes(root)):
        if loaders := _list_cifar_splits(root, columns):
            return loaders
        tables = table_sources.read_tables(root, columns, table_paths)
        loaders = table_sources.list_labeled_splits(root, tables, columns)
    classes: set[str] = set()
    if loaders:
        roles = {parse_split_role(name) or "train" for name in loaders}
        split_directories = layout.find_split_directories(root)
        directories = {word: split for word, split in split_directories.items() if parse_split_role(word) not in roles}
    elif is_table_required and data_version > 2:
        raise InputError(f"{root} has no label table that names its images, so no column can be selected")
    else:
        directories = layout.find_splits(root) or layout.create_single_split(root, columns.split is None)
        if data_version > 2 and (training := next((directories[x] for x in TRAIN_NAMES if x in directories), None)):
            classes = set(map(decode_name, list_directory(training.directory)[0]))
    for word, split in directories.items():
        if word in (*TRAIN_NAMES, UNSPLIT_NAME) or split.has_classes():
            loaders[word] = partial(split.load, data_version)
        elif classes and (load := table_sources.find_split_table(root, split.directory, word, classes)):
            loaders[word] = load
        elif any(path.suffix.lower() not in TABLE_SUFFIXES for path in find_label_files(split.directory)):
            loaders[word] = partial(split.load, data_version)  # it reports the label file that cannot be read
        else:
            logger.warning(f"{split.directory} has no class directories, so its images have no labels and are not used")
    if training_word := next((word for word in (*TRAIN_NAMES, UNSPLIT_NAME) if word in directories), None):
        loaders = _apply_table_splits(root, loaders, training_word, columns, table_paths)
    if UNSPLIT_NAME in loaders and "train" not in loaders and len(loaders) > 1:
        loaders["train"] = loaders.pop(UNSPLIT_NAME)
    return loaders


def _apply_table_splits(
    root: Path, loaders: SplitLoaders, training_word: str, columns: ColumnNames, table_paths: list[Path]
) -> SplitLoaders:
    """Takes the images that a table assigns to another split out of the class directories of `training_word`."""
    others = {name: load for name, load in loaders.items() if name != training_word}
    try:
        tables = table_sources.read_tables(root, columns, table_paths, has_labels=True)
        if not tables and columns.split not in (None, "none"):
            raise InputError(f"{root} has no table that names its images, so --split-column selects nothing")
        divided = table_sources.divide_training_split(root, loaders[training_word], tables)
    except InputError as error:
        if not others or columns.split not in (None, "none"):
            raise
        logger.warning(f"the directories of {root} give the splits, and its tables are ignored: {error}")
        return loaders
    roles = set(map(parse_split_role, others))
    return {name: load for name, load in divided.items() if name not in roles} | others if divided else loaders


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
