"""The rules of data versions before 4, under which a stored run finds the same images, labels and holdout again."""

import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from timm_hdarts.data.identity import VERSION_3_COLUMN
from timm_hdarts.data.readers.base import PixelReader, disambiguate_class_names
from timm_hdarts.data.readers.torch_dataset import find_class_names
from timm_hdarts.data.subset import Subset

LAST_LEGACY_VERSION = 3


def select_hash_columns(hashes: np.ndarray, data_version: int) -> np.ndarray:
    """Returns the columns that `data_version` identifies images by. The first determines its holdouts.

    Args:
        hashes: The result of `compute_hashes`.
        data_version: See `DATA_VERSION`.
    """
    return hashes if data_version > LAST_LEGACY_VERSION else hashes[:, [VERSION_3_COLUMN]]


def restore_labels(subset: Subset, data_version: int) -> Subset:
    """Uses each integer label as its class index, and names the classes by `classes` alone.

    Args:
        subset: The images, labeled by the current rules.
        data_version: See `DATA_VERSION`.
    """
    reader = subset.reader
    if data_version > LAST_LEGACY_VERSION or not isinstance(reader, PixelReader) or reader.integer_labels is None:
        return subset
    if subset.classes == ["-1", "1"]:
        return subset
    labels = reader.integer_labels[subset.indices].astype(np.int32)
    names = find_class_names(getattr(reader, "dataset", None), uses_class_to_idx=False) or range(labels.max() + 1)
    classes = disambiguate_class_names(list(map(str, names)))
    return replace(subset, labels=labels, classes=classes).select(labels >= 0)


def restore_dataset_objects(splits: Mapping[str, Any], data_version: int) -> Mapping[str, Any]:
    """Removes the transform and the image modes of each Hugging Face dataset.

    Args:
        splits: Dataset objects by split name.
        data_version: See `DATA_VERSION`.
    """
    datasets = sys.modules.get("datasets")
    if data_version > LAST_LEGACY_VERSION or datasets is None:
        return splits
    restored = dict(splits)
    for name, split in splits.items():
        if isinstance(split, datasets.Dataset):
            restored[name] = split.with_format(None)
            for column, feature in split.features.items():
                if isinstance(feature, datasets.Image) and feature.mode:
                    restored[name] = restored[name].cast_column(column, datasets.Image())
    return restored
