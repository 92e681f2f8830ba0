"""Divides a Hugging Face dataset by its split columns, with the rule of a label table."""

import sys
from collections.abc import Mapping
from typing import Any

from timm_hdarts.data.columns import ColumnNames, find_named_column
from timm_hdarts.data.split_columns import read_split_columns
from timm_hdarts.data.split_names import UNSPLIT_NAME, parse_split_role
from timm_hdarts.errors import InputError
from timm_hdarts.utils.logging import logger


def is_hugging_face_dataset(dataset: object) -> bool:
    return isinstance(dataset, getattr(sys.modules.get("datasets"), "Dataset", ()))


def apply_split_columns(name: str, datasets: Mapping[str, Any], columns: ColumnNames) -> Mapping[str, Any]:
    """Returns `datasets` with the training rows that a column assigns to another split moved there.

    Args:
        name: The origin of `datasets`, for messages.
        datasets: PyTorch or Hugging Face datasets by split name.
        columns: The columns that the user has named.
    """
    roles = {key: parse_split_role(str(key)) for key in datasets}
    key = next((key for key, role in roles.items() if role == "train" or (role is None and len(roles) == 1)), None)
    if key is None or columns.split == "none":
        return datasets
    if not is_hugging_face_dataset(dataset := datasets[key]):
        if columns.split is not None:
            raise InputError(f"{name} has no columns for --split-column to select; give a mapping of its splits")
        return datasets
    splits = ["train" if split == UNSPLIT_NAME else split for split in _read_splits(name, dataset, columns)]
    if set(splits) <= {"train"}:
        return datasets
    result = {other: datasets[other] for other in datasets if other != key}
    for split in sorted(set(splits)):
        rows = [row for row, value in enumerate(splits) if value == split]
        if split in ("train", "val", "test") and split not in map(roles.get, result):
            result[split] = dataset.select(rows)
        else:
            logger.warning(f"{len(rows):,} training row(s) of {name} have the split {split!r}, and are not used")
    return result


def _read_splits(name: str, dataset: Any, columns: ColumnNames) -> list[str]:
    import datasets

    named = columns.split and find_named_column(columns.split, list(dataset.features), name)
    cells = {}
    for column, feature in dataset.features.items():
        has_names = isinstance(feature, datasets.ClassLabel) and column in (named, "split")
        if has_names or (isinstance(feature, datasets.Value) and "binary" not in feature.dtype):
            values = dataset.select_columns([column]).with_format("arrow")[:].column(0).to_pylist()
            names = dict(enumerate(feature.names)) if has_names else {}
            cells[column] = ["" if value is None else str(names.get(value, value)) for value in values]
    has_labels = any(isinstance(feature, datasets.ClassLabel) for feature in dataset.features.values())
    return read_split_columns(cells, columns, has_labels, name)[1]
