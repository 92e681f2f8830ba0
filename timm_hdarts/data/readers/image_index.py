"""Finds the image file that a cell of a label table refers to."""

import os
import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from timm_hdarts.data.readers.image_folder import EXTENSIONS


class ImageIndex:
    """Looks images up by the trailing components of their paths, which are relative to `root`."""

    def __init__(self, root: Path, relative_paths: Iterable[str]) -> None:
        self.root = root
        self._paths_by_suffix: defaultdict[str, list[str]] = defaultdict(list)
        self._paths_by_key: defaultdict[str, list[str]] = defaultdict(list)
        for path in relative_paths:
            key, *shorter_keys = _list_suffixes(_normalize_path(path))
            self._paths_by_key[key].append(path)
            for suffix in shorter_keys:
                self._paths_by_suffix[suffix].append(path)

    def find_images(self, value: str) -> list[str]:
        """Returns the paths that match `value` best.

        `value` is a path, its trailing components, or a longer path from another machine. The extension, the case and
        the leading zeros of a number count only where several files match without them.
        """
        value = posixpath.normpath(value.replace("\\", "/"))
        key, *shorter_keys = _list_suffixes(_normalize_path(value))
        paths = self._paths_by_key.get(key, []) + self._paths_by_suffix.get(key, [])
        if not paths and has_image_extension(value) and os.path.isfile(self.root / value):  # noqa: PTH113 - never raises
            return [value]
        for suffix in shorter_keys:
            paths = paths or self._paths_by_key.get(suffix, [])
        if len(paths) > 1:
            name = posixpath.basename(value)
            names = {path: os.path.basename(path) for path in paths}  # noqa: PTH119
            paths = [path for path in paths if name in (names[path], _remove_extension(names[path]))] or paths
            paths = [path for path in paths if path in self._paths_by_key.get(key, ())] or paths
        return paths


def has_image_extension(value: str) -> bool:
    return value.lower().endswith(EXTENSIONS)


def _remove_extension(value: str) -> str:
    return value.rpartition(".")[0] if has_image_extension(value) else value


def _normalize_path(path: str) -> str:
    path = unicodedata.normalize("NFC", _remove_extension(path).replace(os.sep, "/").casefold())
    directory, separator, stem = path.rpartition("/")
    return directory + separator + (stem.lstrip("0") or "0") if stem.isdigit() else path  # spreadsheets drop zeros


def _list_suffixes(path: str) -> list[str]:
    components = path.split("/")
    return ["/".join(components[start:]) for start in range(len(components))]
