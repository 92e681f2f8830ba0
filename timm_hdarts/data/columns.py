"""Chooses the label column of a table or a Hugging Face dataset, and numbers its classes."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from timm.utils.misc import natural_key

from timm_hdarts.data.subset import format_names
from timm_hdarts.errors import InputError

MAX_CLASSES = 1_000_000
LABEL_COLUMN_NAME = re.compile(
    r"(labels?|class|category|target|diagnosis|dx|breed|species)([ _]?(name|id))?", re.IGNORECASE
)
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?")


class ColumnNames(NamedTuple):
    """The columns that the user has named. None is found by content."""

    image: str | None = None
    label: str | None = None
    split: str | None = None  # or "none"


def find_named_column(name: str, names: Sequence[str], owner: object) -> str:
    """Returns the entry of `names` that equals `name`, or else the one that differs in case only."""
    matches = [other for other in names if other == name] or [x for x in names if x.casefold() == name.casefold()]
    if not matches:
        raise InputError(f"{owner} has no column {name!r}; its columns are {format_names(names, 30)}")
    return matches[0]


def choose_label_column(columns: Mapping[str, Sequence[Any]], owner: object) -> str | None:
    """Returns the column with a conventional name, or else the only one with two or more values that repeat.

    Of columns that group the images alike, such as a class index and a class name, it prefers the one with text.
    """
    names = [name for name in columns if LABEL_COLUMN_NAME.fullmatch(name)]
    names = [name for name in names if any(value not in ("", None) for value in columns[name])] or names
    names = names or [name for name, values in columns.items() if _is_categorical(values)]
    if len(names) > 1:
        combination_count = len(set(zip(*(columns[name] for name in names), strict=True)))
        if any(len(set(columns[name])) != combination_count for name in names):
            raise InputError(
                f"the columns {format_names(names)} of {owner} could each hold the labels; name one with --label-column"
            )
    return min(names, key=lambda name: is_numeric(columns[name]), default=None)


def _is_categorical(values: Sequence[Any]) -> bool:
    distinct = set(values)
    is_measurement = is_numeric(values) and any(re.search(r"[.,]0*[1-9]", str(value)) for value in distinct)
    return 1 < len(distinct) < len(values) and not is_measurement


def is_numeric(values: Sequence[Any]) -> bool:
    return all(_NUMBER.fullmatch(str(value)) for value in set(values) if value not in ("", None))


def encode_labels(values: Any, class_names: Sequence[object] | None, owner: str) -> tuple[np.ndarray, list[str]]:
    """Returns the class index of each value, and the class names. The index is -1 where the value is missing.

    Args:
        values: Class names, or class indices. None, NaN, "" and a negative index are missing values.
        class_names: The names of the class indices, if they have any.
        owner: The origin of `values`, for error messages.
    """
    if all(value is None or isinstance(value, str) for value in values):
        classes = sorted({str(value) for value in set(values) if value}, key=lambda name: (natural_key(name), name))
        label_by_name = {name: label for label, name in enumerate(classes)}
        return np.array([label_by_name.get(value, -1) for value in values], np.int32), classes
    limit = len(class_names) if class_names else MAX_CLASSES
    message = f"{owner} must hold one class index below {limit:,}, or one class name, per image"
    try:
        indices = np.nan_to_num(np.asarray(values, float), nan=-1)
    except (TypeError, ValueError):
        raise InputError(message) from None
    if indices.shape[1:] not in ((), (1,)) or (indices != indices.round()).any() or indices.max() >= limit:
        raise InputError(message)
    labels = indices.ravel().clip(min=-1).astype(np.int32)
    if labels.min() < 0 and set(labels.tolist()) == {-1, 1} and not class_names:  # the convention of binary SVMs
        return labels.clip(min=0), ["-1", "1"]
    return labels, [str(name) for name in class_names or range(labels.max() + 1)]
