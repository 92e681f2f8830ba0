"""Finds the image file that a cell of a label table names."""

import os
import posixpath
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from timm_hdarts.data.readers.image_folder import EXTENSIONS


class ImageIndex:
    """Looks images up by the trailing components of their paths, which are relative to `root`."""

    def __init__(self, root: Path, relative_paths: Iterable[str]) -> None:
        self.root = root
        self._paths_by_suffix: defaultdict[str, list[str]] = defaultdict(list)
        for path in relative_paths:
            for suffix in _list_suffixes(path.replace(os.sep, "/")):
                self._paths_by_suffix[suffix].append(path)

    def match_column(self, cells: Sequence[str]) -> list[list[str]]:
        """Returns the files that each cell may name, so that no other file substitutes for a missing one."""
        cells = [posixpath.normpath(cell.replace("\\", "/")) for cell in cells]
        matches = {cell: self._match_cell(cell) for cell in cells}
        prefixes = Counter(prefix for prefix, paths in matches.values() if paths)
        common_prefix = max(prefixes, key=prefixes.__getitem__, default="")
        files = {cell: paths if prefix == common_prefix else [] for cell, (prefix, paths) in matches.items()}
        whole = {cell: [x for x in paths if x.count(os.sep) <= cell.count("/")] for cell, paths in files.items()}
        copy_count = sum(0 < len(whole[cell]) < len(paths) for cell, paths in files.items())  # such as thumbs/1.jpg
        return [whole[cell] if 2 * copy_count >= len(files) else whole[cell] or files[cell] for cell in cells]

    def _match_cell(self, cell: str) -> tuple[str, list[str]]:
        """Returns the leading directories of `cell` that are not below the root, and the files that the rest names."""
        name = posixpath.basename(cell)
        for depth, suffix in enumerate(_list_suffixes(cell[:4096])):  # PATH_MAX, which bounds the time on long text
            paths = self._paths_by_suffix.get(suffix, [])
            paths = [x for x in paths if not has_image_extension(name) or _fold_case(Path(x).name) == _fold_case(name)]
            if paths := [path for path in paths if not depth or path.count(os.sep) == suffix.count("/")]:
                exact = [path for path in paths if len(paths) == 1 or name in (Path(path).name, Path(path).stem)]
                return "/".join(cell.split("/")[:depth]), exact or paths
            if not depth and has_image_extension(cell) and os.path.isfile(self.root / cell):  # noqa: PTH113 - never raises
                return "", [cell.removeprefix(f"{self.root}/")]
        return "", []


def has_image_extension(value: str) -> bool:
    return value.lower().endswith(EXTENSIONS)


def _fold_case(name: str) -> str:
    return unicodedata.normalize("NFC", name.casefold())


def _list_suffixes(path: str) -> list[str]:
    """The suffixes have no extension. Spreadsheets drop the leading zeros of a number, and pandas may append .0."""
    *directories, stem = _fold_case(path.rpartition(".")[0] if has_image_extension(path) else path).split("/")
    components = [*directories, re.sub(r"^0*([1-9]\d*|0)(\.0)?$", r"\1", stem)]
    return ["/".join(components[start:]) for start in range(len(components))]
