"""Finds the label columns of a dataset's tables, and checks that each row holds one class."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Set

from timm_hdarts.data import columns
from timm_hdarts.data.readers.table import MULTI_LABEL, LabelTable
from timm_hdarts.data.split_names import UNSPLIT_NAME
from timm_hdarts.data.subset import format_names
from timm_hdarts.errors import InputError
from timm_hdarts.utils.logging import logger

_MISSING_VALUE = re.compile(r"(?i)|\?|#?n/?a|<na>|nan|null|-?inf|#[a-z/0]+[!?]")  # the last is Excel's #REF!


def read_labels(tables: list[LabelTable], name: str | None, classes: Set[str]) -> list[tuple[LabelTable, list[str]]]:
    """Returns each table with its rows' labels. `name` or the `classes` of directories identify the label column."""
    result = []
    first: list[str] = []  # later tables share these columns, so that the metadata of unlabeled images is no label
    sources: dict[str, LabelTable] = {}
    for table in sorted(tables, key=lambda table: (table.role != "train", table.role is not None)):
        is_metadata = table.role is None and "train" in sources and sources["train"].role
        names = [] if is_metadata else _find_columns(table, name, first, classes)
        if not names and len(tables) == 1 and not classes:
            listing = format_names(list(table.columns))
            raise InputError(f"{table.path} has no label column among {listing}; name it with --label-column")
        logger.info(f"{table.path}: using {format_names([table.image_column, *names, *table.split_columns])}")
        first = first or (names if table.header else [])
        labels = _read_classes(table, names[0], bool(name)) if len(names) == 1 else _decode_one_hot(table, names)
        labeled = {split for split, label in zip(table.splits, labels, strict=True) if label not in ("", "-1")} - {""}
        labels = [label if split in labeled else "" for split, label in zip(table.splits, labels, strict=True)]
        for split in labeled:
            if (other := sources.setdefault(split.replace(UNSPLIT_NAME, "train"), table)) is not table:
                raise InputError(f"{other.path} and {table.path} could both hold the {split} labels; give one as data")
        if count := labels.count(""):
            logger.warning(table.create_error(labels.index(""), f"{count:,} row(s) give no label or no split to use"))
        result.append((table, labels))
    return result


def _find_columns(table: LabelTable, name: str | None, first: list[str], classes: Set[str]) -> list[str]:
    """Returns the label column, the one-hot columns, or nothing. `first` are those of an earlier table."""
    named = list(filter(columns.LABEL_COLUMN_NAME.fullmatch, table.other_columns))
    if first and (table.columns.keys() >= set(first) or name or (table.header and not named)):
        return first if table.columns.keys() >= set(first) else []
    if name:
        return [columns.find_named_column(name, list(table.columns), table.path)]
    options = {x: cells for x, cells in table.other_columns.items() if any(cells) or x in named}
    flags = [x for x, cells in options.items() if set(map(str.lower, cells)) <= {"", *columns.BOOLEANS}]
    flags = [x for x in flags if x in classes or not classes]
    if len(flags) > 1 and table.header and (classes or not named):
        labels = _decode_one_hot(table, flags)
        if classes or all(label or not cell for label, cell in zip(labels, options[flags[0]], strict=True)):
            return flags
    if classes:  # numbers may equal class names by accident, so they count only in a column named for labels
        options = {
            x: options[x] for x in options if x in named or not (table.header and columns.is_numeric(options[x]))
        }
        options = {x: cells for x, cells in options.items() if 2 * sum(cell in classes for cell in cells) > len(cells)}
    has_box = not table.header and list(map(columns.is_numeric, options.values())) == [False, True, True, True, True]
    is_pair = len(table.columns) == 2 and all(map(columns.is_numeric, options.values()))
    if has_box or (
        len(options) == 1 and (classes or is_pair or not table.header)
    ):  # in Tiny-ImageNet, a box follows the class
        return list(options)[:1]
    return [name] if (name := columns.choose_label_column(options, table.path)) else []


def _read_classes(table: LabelTable, name: str, is_named: bool) -> list[str]:
    cells = table.columns[name]
    labels = dict.fromkeys(cell for cell in dict.fromkeys(cells) if not _MISSING_VALUE.fullmatch(cell))
    if labels and all(len(label) <= 2 and label.isalpha() for label in labels):
        labels |= dict.fromkeys({"NA", "Na"}.intersection(cells))  # a code among codes, such as that of a country
    if columns.is_measurement(labels):
        raise InputError(f"the column {name!r} of {table.path} holds measurements, not classes; see --label-column")
    combinations = _find_combinations(labels, r"\s*[,;|]\s*") | _find_combinations(labels, r"\s+")
    spellings: dict[str, str] = {}
    for label in labels:
        key = re.sub(r"^0+(?=\d+$)", "", unicodedata.normalize("NFKC", label).rstrip("."))
        if re.search("[\0-\x1f\ud800-\udfff]", label):
            problem = "is not UTF-8 or has a control character; save the table as CSV in UTF-8"
        elif (other := spellings.setdefault(key.casefold() if len(key) > 1 else key, label)) != label:
            problem = f"is another spelling of {other!r}; use one spelling for each class"  # but a and A may differ
        elif label in combinations and not (is_named and 10 * len(combinations) < len(labels)):
            problem = f"combines other labels, and {MULTI_LABEL}. If it is one class, join its words with _"
        else:
            continue
        raise table.create_error(cells.index(label), f"the label {label[:100]!r} {problem}")
    return [cell if cell in labels else "" for cell in cells]


def _decode_one_hot(table: LabelTable, names: list[str]) -> list[str]:
    labels = []
    for row in range(len(table.splits)):
        if len(set_names := [name for name in names if columns.BOOLEANS.get(table.columns[name][row].lower())]) > 1:
            raise table.create_error(row, f"{format_names(set_names)} are all set; {MULTI_LABEL}. See --label-column")
        labels.append("".join(set_names))
    return labels


def _find_combinations(labels: Collection[str], separator: str) -> set[str]:
    """Returns the labels that list tags: other labels, a permutation of one, or few tags in many combinations."""
    tags = {label: frozenset(re.split(separator, re.sub(r"""[][{}'"]""", "", label))) for label in labels}
    counts = Counter(tags.values())
    are_many = len(labels) > 2 * len(set().union(*counts))
    lists = {x for x in counts if counts[x] > 1 or all(frozenset([tag]) in counts for tag in x)}
    lists |= {x for x in counts if are_many and any(x - {tag} in counts for tag in x)}
    return {label for label in labels if len(tags[label]) > 1 and tags[label] in lists}
