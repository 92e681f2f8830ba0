"""Refuses directories that would be misread as one directory per class."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path, PurePath, PureWindowsPath

from timm_hdarts.data.columns import LABEL_COLUMN_NAME
from timm_hdarts.data.readers.image_folder import contains_images, filter_images, list_directory, list_images
from timm_hdarts.data.readers.image_index import has_image_extension
from timm_hdarts.data.readers.table_rows import read_rows
from timm_hdarts.data.subset import format_names
from timm_hdarts.errors import InputError

MAX_TABLE_ROWS = 10_000
_MAX_HEADER_ROWS = 10
TABLE_SUFFIXES = (".csv", ".tsv")
_LABEL_FILE_NAME = re.compile(r".*\.[ct]sv|.*(annot|label|ground_?truth).*\.(txt|json|xml|mat)", re.IGNORECASE)
_SHARD_NAME = re.compile(r".*(?<![a-z])(part|shard|batch|chunk|fold|split|subset|images)[ _-]?\d+", re.IGNORECASE)
_IMAGE_DIRECTORY_NAME = re.compile(r"images?|imgs?|jpegimages", re.IGNORECASE)
_MASK_DIRECTORY_NAME = re.compile(
    r"(.*[ _-])?(mask|label|annotation|segmentation\w*|seg|gt|ground.?truth)s?", re.IGNORECASE
)
_MASK_FILE_STEM = re.compile(r"(.+)[_-](?:mask|seg|segmentation)", re.IGNORECASE)
_REMEDY = "Move each image into a directory named after its class"
_FORMAT_REMEDIES = {
    ".parquet": (
        "If Parquet files hold the images, give hfds/{directory} as the data, with the `datasets` extra installed; if "
        "they label image files, save them as CSV"
    ),
    ".zip": "Give {path} as the data, or extract it",
    **dict.fromkeys((".tar", ".gz", ".tgz", ".7z", ".rar"), "Extract {path}, and give the result as the data"),
    **dict.fromkeys((".xlsx", ".xls", ".ods"), "If {path} holds the labels, save it as CSV in UTF-8"),
}


def get_format_remedy(path: Path, directory: Path) -> str:
    """Returns how to use a file in `directory` that is neither an image nor a table, or "" for an unknown suffix."""
    return _FORMAT_REMEDIES.get(path.suffix.lower(), "").format(path=path, directory=directory.absolute())


def exclude_masks(paths: list[str]) -> list[str]:
    """Returns the relative `paths` that are not below a directory such as masks, beside images or their directory."""
    directories = {PurePath(name) for name in set(map(os.path.dirname, paths))}
    ancestors = {ancestor for directory in directories for ancestor in (directory, *directory.parents)}
    image_parents = directories | {x.parent for x in ancestors if _IMAGE_DIRECTORY_NAME.search(x.name)}
    masks = {x for x in ancestors if x.parent in image_parents and _MASK_DIRECTORY_NAME.fullmatch(x.name)}
    excluded = {str(x) for x in directories if not masks.isdisjoint((x, *x.parents))}
    return [path for path in paths if os.path.dirname(path) not in excluded]  # noqa: PTH120 - pathlib is slow


def list_image_subdirectories(directory: Path) -> list[Path]:
    return [directory / name for name in sorted(list_directory(directory)[0]) if contains_images(directory, name)]


def is_shard_name(name: str) -> bool:
    return bool(_SHARD_NAME.fullmatch(name))


def list_loose_images(directory: Path) -> list[str]:
    return sorted(filter_images(list_directory(directory)[1]))


def find_label_files(directory: Path) -> list[Path]:
    return [directory / name for name in sorted(list_directory(directory)[1]) if _LABEL_FILE_NAME.fullmatch(name)]


def check_class_directories(
    parent: Path, directories: list[Path], unlabeled_names: Collection[str], label_files: Sequence[Path] = ()
) -> dict[Path, list[str]]:
    """Raises InputError unless `directories`, the subdirectories of `parent`, are classes that hold all its images.

    Returns:
        The names of the image subdirectories of each class, which spare the caller another listing.
    """
    names, label_files = [directory.name for directory in directories], [*label_files, *find_label_files(parent)]
    hint = f", and {label_files[0]} is not a CSV or TSV table that names and labels its images" if label_files else ""
    if not names or (len(names) == 1 and names[0].lower() in unlabeled_names and label_files):
        remedy = _find_format_remedy(parent) or f"{_REMEDY}, as in {parent / 'cat/1.jpg'}"
        raise InputError(f"{parent} has no class directories with images{hint}. {remedy}")
    if loose_images := list_loose_images(parent):
        raise InputError(
            f"{parent} has {len(loose_images):,} image(s) outside any class directory: {format_names(loose_images)}. "
            f"{_REMEDY}, or out of the dataset"
        )
    if len(names) > 1 and all(map(is_shard_name, names)):
        raise InputError(f"{format_names(names)} in {parent} are parts of a dataset, not classes{hint}. {_REMEDY}")
    for table in label_files:
        if table.suffix.lower() in TABLE_SUFFIXES and _contradicts_directories(table, parent, names):
            raise InputError(
                f"the labels in {table} differ from the directories {format_names(names)}. To use the table, give it "
                f"as the data; if the directories are the classes, move the table out of {parent}"
            )
    _check_no_mask_directory(parent, names, has_loose_images=False)
    inner_names_by_class, class_names = {}, set(names)
    for directory in directories:
        subdirectories, files = list_directory(directory)
        inner_names = [name for name in sorted(subdirectories) if contains_images(directory, name)]
        if len(class_names.intersection(inner_names) - {directory.name}) > 1:
            raise InputError(
                f"{directory} would be one class, but it holds the classes {format_names(inner_names)}. Move it out "
                "of the dataset, or give it as the data"
            )
        images = sorted(filter_images(files))
        _check_no_mask_directory(directory, inner_names, bool(images))
        _check_no_mask_files(directory, images)
        inner_names_by_class[directory] = inner_names
    return inner_names_by_class


def _find_format_remedy(parent: Path) -> str:
    """The Hub keeps Parquet files up to two levels down, as in default/train/0000.parquet."""
    paths = sorted(
        chain(*map(parent.glob, ("*", "*/*.parquet", "*/*/*.parquet"))), key=lambda x: x.suffix != ".parquet"
    )
    return next(filter(None, (get_format_remedy(path, parent) for path in paths)), "")


def _check_no_mask_directory(parent: Path, names: list[str], has_loose_images: bool) -> None:
    masks, images = (
        list(filter(pattern.fullmatch, names)) for pattern in (_MASK_DIRECTORY_NAME, _IMAGE_DIRECTORY_NAME)
    )
    if masks and (images or has_loose_images):
        raise InputError(
            f"{parent} holds {format_names(masks)} beside {format_names(images) or 'its images'}, and the masks would "
            "be read as images. Move them out of the dataset, or rename their directory if it holds ordinary images"
        )


def _check_no_mask_files(directory: Path, images: list[str]) -> None:
    stems = {name.rpartition(".")[0]: name for name in images}
    for stem, name in stems.items():
        if (match := _MASK_FILE_STEM.fullmatch(stem)) and match[1] in stems:
            raise InputError(
                f"{directory / name} looks like the mask of {stems[match[1]]}, and would be read as an image. Move the "
                "masks out of the dataset"
            )


def _contradicts_directories(table: Path, parent: Path, names: list[str]) -> bool:
    """Returns whether `table` labels these images, and each of its label columns varies within a directory."""
    rows: list[list[str]] = []
    with suppress(InputError):
        rows.extend(row.cells for row in islice(read_rows(table, has_image_extension), MAX_TABLE_ROWS))
    for header in rows[:_MAX_HEADER_ROWS]:  # a title may precede the header
        if columns := [index for index, name in enumerate(header) if LABEL_COLUMN_NAME.fullmatch(name)]:
            break
    else:
        return False
    rows = [row for row in rows if len(row) == len(header)]
    rows_by_stem = defaultdict(list)
    for row in rows:
        for index, value in enumerate(row):
            if index not in columns:
                rows_by_stem[PureWindowsPath(value).stem].append(row)  # it accepts both separators
    directories_by_stem = defaultdict(list)
    for name in names:
        for relative_path in list_images(parent, name):
            if (stem := PureWindowsPath(relative_path).stem) in rows_by_stem:
                directories_by_stem[stem].append(name)
    matches = [
        (directories[0], rows_by_stem[stem][0])
        for stem, directories in directories_by_stem.items()
        if len(directories) == len(rows_by_stem[stem]) == 1
    ]
    directory_count = len({directory for directory, _ in matches})
    pairs = [{(directory, unicodedata.normalize("NFC", row[x])) for directory, row in matches} for x in columns]
    return all(len(column_pairs) > directory_count for column_pairs in pairs)
