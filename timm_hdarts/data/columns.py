"""Chooses the label column of a table or a Hugging Face dataset."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from timm_hdarts.data.subset import format_names
from timm_hdarts.errors import InputError

MAX_GRADES = 20  # a column with more distinct numbers, some of them fractional, holds measurements
LABEL_COLUMN_NAME = re.compile(r"(labels?|class|category|target|diagnosis|dx|breed|species)([ _]?(name|id))?", re.I)
FOLD_NAME = re.compile(r"(?i)(.*[ _-])?(k|cv)?folds?([ _-].*|id|\d*)|cv")
BOOLEANS = {"0": False, "false": False, "no": False, "1": True, "true": True, "yes": True}
_SIZE_COLUMN_NAME = re.compile(r"(?i)(.*[ _-])?(width|height)")
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?")


class ColumnNames(NamedTuple):
    """The columns that the user has named. None is found by rule."""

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
    names = names or [name for name, values in columns.items() if _may_hold_labels(name, values)]
    if len(names) > 1:
        combination_count = len(set(zip(*(columns[name] for name in names), strict=True)))
        if any(len(set(columns[name])) != combination_count for name in names):
            raise InputError(
                f"the columns {format_names(names)} of {owner} could each hold the labels; name one with --label-column"
            )
    return min(names, key=lambda name: is_numeric(columns[name]), default=None)


def _may_hold_labels(name: str, values: Sequence[Any]) -> bool:
    distinct = set(values) - {"", None}
    is_excluded = FOLD_NAME.fullmatch(name) or _SIZE_COLUMN_NAME.fullmatch(name) or is_measurement(distinct)
    return 1 < len(distinct) < len(values) and not is_excluded


def is_measurement(distinct: Collection[Any]) -> bool:
    has_fractions = any(re.search("[.,]0*[1-9]", str(value)) for value in distinct)
    return len(distinct) > MAX_GRADES and has_fractions and is_numeric(distinct)


def is_numeric(values: Collection[Any]) -> bool:
    return all(_NUMBER.fullmatch(str(value)) for value in set(values) if value not in ("", None))
