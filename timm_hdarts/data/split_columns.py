"""Finds the columns that assign rows to splits."""

import re
from collections.abc import Callable, Mapping, Sequence

from timm_hdarts.data.columns import BOOLEANS, FOLD_NAME, LABEL_COLUMN_NAME, ColumnNames
from timm_hdarts.data.split_names import UNSPLIT_NAME, is_split_name, parse_split_role
from timm_hdarts.data.subset import format_names
from timm_hdarts.errors import InputError

MAX_SPLITS = 10
_CODES = {"0": "train", "1": "val", "2": "test", "false": "train", "true": "val"}
_SPLIT_COLUMN_NAME = re.compile(r"(?i).*(split|partition|h[eo]ld.?out).*|(sub)?set")
_FLAG_NAME = re.compile(r"(?i)(?!valid$)(?:is.?)?(train(?:ing)?|val|valid(?:ation)?|test(?:ing)?)(?:.?(?:set|image))?")


def read_split_columns(
    columns: Mapping[str, Sequence[str]],
    names: ColumnNames,
    has_labels: bool,
    owner: object,
    find_directory_roles: Callable[[], Sequence[str | None]] = tuple,
) -> tuple[list[str], list[str]]:
    """Returns the split columns and each row's split, or two empty lists. `has_labels`: no column has to hold them."""
    others = [x for x in columns if not LABEL_COLUMN_NAME.fullmatch(x) and x.lower() != str(names.label).lower()]
    named = [name for name in columns if name.lower() == str(names.split).lower() != "none"]
    has_labels = has_labels or len(others) < len(columns)
    distinct = {name: set(cells) - {""} for name, cells in columns.items()}
    selected = named or [x for x in others if names.split != "none" and _may_hold_splits(x, distinct[x], has_labels)]
    cells = {}
    for name in selected:
        if not (splits := _parse_values(name, distinct[name], is_named=bool(named))):
            pairs = set(zip(columns[name], find_directory_roles(), strict=False))
            splits = {value: role for value, role in pairs if role}  # the directories may divide the rows alike
            splits = splits if len(pairs) == len(splits) == len({*splits.values(), "train"}) > 1 else {}
        if not splits:
            raise InputError(
                f"the column {name!r} of {owner} could hold the splits, but {format_names(sorted(distinct[name]))} do "
                f"not say which rows to train on. Write train, val and test; or pass --split-column {name!r} if 0 is "
                "train, 1 val and 2 test; or --split-column none if it holds no splits"
            )
        cells[name] = tuple(splits.get(value, "") for value in columns[name])
    if len({cells[name] for name in selected if not _FLAG_NAME.fullmatch(name)}) > 1:
        raise InputError(
            f"the columns {format_names(selected)} of {owner} differ; name one with --split-column, or none"
        )
    priority = {UNSPLIT_NAME: 0, "train": 1, "val": 3, "test": 4}  # a row is trained on only if all columns agree
    return selected, [max(row, key=lambda split: priority.get(split, 2)) for row in zip(*cells.values(), strict=True)]


def _may_hold_splits(name: str, values: set[str], has_labels: bool) -> bool:
    is_named = _SPLIT_COLUMN_NAME.fullmatch(name) or (FOLD_NAME.fullmatch(name) and "-1" in values)
    if not 0 < len(values) <= MAX_SPLITS:
        return bool(values and is_named)
    roles = {parse_split_role(value) for value in values if is_split_name(value)}
    is_flag = _FLAG_NAME.fullmatch(name) and (has_labels or name.lower().startswith("is"))
    is_suspect = len(values) > 1 and (is_named or (has_labels and (roles or parse_split_role(name))))
    return bool(is_flag or is_suspect or roles - {"train"} or all(map(parse_split_role, values)))


def _parse_values(name: str, values: set[str], is_named: bool) -> dict[str, str]:
    """Returns the split of each value, or nothing if they do not identify the training rows."""
    if (flag := _FLAG_NAME.fullmatch(name)) and all(value.lower() in BOOLEANS for value in values):
        role = str(parse_split_role(flag[1]))
        return {x: role if BOOLEANS[x.lower()] else "val" if role == "train" else UNSPLIT_NAME for x in values}
    if is_named and all(value.lower() in _CODES for value in values):
        return {value: _CODES[value.lower()] for value in values}
    roles = {x: "train" if re.fullmatch(r"(?i)train.?val(id)?", x) else parse_split_role(x) for x in values}
    if len(training := [value for value in values if roles[value] == "train"]) > 1:  # such as train and not_train
        roles |= {value: None for value in training if not is_split_name(value)}
    is_named = is_named or bool(_SPLIT_COLUMN_NAME.fullmatch(name) or name.lower() in ("dataset", "usage", "phase"))
    is_settled = None not in roles.values() or (is_named and "train" in roles.values() and len(values) <= MAX_SPLITS)
    return {value: role or value.lower() for value, role in roles.items()} if is_settled else {}
