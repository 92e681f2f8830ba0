"""Lists and reads image files."""

import hashlib
import io
import os
import unicodedata
from array import array
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image
from timm.utils.misc import natural_key

from timm_hdarts.data.readers.base import Reader, disambiguate_class_names
from timm_hdarts.errors import InputError

# HEIC needs a Pillow plugin. It is listed so that such photos are reported rather than skipped.
EXTENSIONS = tuple(f".{name}" for name in "jpg jpeg jfif png bmp gif webp tif tiff ppm pgm avif heic".split())  # noqa: SIM905
IGNORED_NAMES = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "__pycache__", "lost+found")

ClassDirectories = list[tuple[str, Path]]  # the class name of each directory, which `decode_name` has yet to decode


class ImageFileReader(Reader):
    """Image files, without `labels` and `classes` yet. All paths share one byte string, so millions stay small."""

    def __init__(self, root: Path, relative_paths: Iterable[str]) -> None:
        self.root = root
        self._paths, self._path_ends = bytearray(), array("q", [0])
        version = hashlib.sha256(os.fsencode(root.resolve()))
        for relative_path in relative_paths:
            path = os.path.join(root, relative_path)  # noqa: PTH118 - pathlib is slow at this scale
            try:
                status = os.stat(path)  # noqa: PTH116
            except OSError as error:
                raise InputError(f"cannot read the image {path}: {error.strerror}") from None
            self._paths += os.fsencode(relative_path)
            self._path_ends.append(len(self._paths))
            version.update(f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} ".encode())
        version.update(self._paths)
        self.version = version.digest()

    def open_image(self, index: int) -> tuple[Image.Image, bytes]:
        with open(self.get_image_name(index), "rb") as file:  # noqa: PTH123
            content = file.read()
        return Image.open(io.BytesIO(content)), content

    def get_image_name(self, index: int) -> str:
        relative_path = os.fsdecode(bytes(self._paths[self._path_ends[index] : self._path_ends[index + 1]]))
        return os.path.join(self.root, relative_path)  # noqa: PTH118


class ImageFolderReader(ImageFileReader):
    """Images at any depth below their class directory."""

    def __init__(self, root: Path, class_directories: ClassDirectories, data_version: int) -> None:
        errors = "replace" if data_version == 1 else "backslashreplace"
        decoded = [(decode_name(name, errors), directory) for name, directory in class_directories]
        decoded.sort(key=lambda item: (natural_key(item[0]), item[1]))
        counts: list[int] = []

        def iterate_paths() -> Iterator[str]:
            for _, directory in decoded:
                paths = list(list_images(root, str(directory.relative_to(root))))
                counts.append(len(paths))
                yield from paths

        super().__init__(root, iterate_paths())
        # Two Unicode spellings of one name are one class.
        names = [name for name, _ in decoded]
        names = disambiguate_class_names(names) if data_version == 1 else names
        label_by_name = {name: label for label, name in enumerate(dict.fromkeys(names))}
        self.classes = list(label_by_name)
        self.labels = np.repeat(np.array([label_by_name[name] for name in names], np.int32), counts)


def decode_name(name: str, errors: str = "backslashreplace") -> str:
    """Returns a file name as valid Unicode in form NFC, because macOS stores accents decomposed."""
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors=errors))


def list_directory(directory: Path) -> tuple[list[str], list[str]]:
    """Returns the names of the subdirectories and of the files, without hidden and system entries."""
    subdirectories: list[str] = []
    files: list[str] = []
    with os.scandir(directory) as entries:
        for entry in entries:
            if not _is_ignored(entry.name):
                (subdirectories if entry.is_dir() else files).append(entry.name)
    return subdirectories, files


def _is_ignored(name: str) -> bool:
    return name.startswith(".") or name in IGNORED_NAMES


def contains_images(root: Path, name: str) -> bool:
    """Returns whether `list_images` would yield a path. It usually reads only the first entries of the directory."""
    with os.scandir(root / name) as entries:
        if any(filter_images([entry.name]) and not _is_ignored(entry.name) and entry.is_file() for entry in entries):
            return (root / name).resolve() != root.resolve()
    return any(list_images(root, name))


def filter_images(file_names: Sequence[str]) -> list[str]:
    return [name for name in file_names if name.lower().endswith(EXTENSIONS)]


def list_all_images(root: Path, relative_directory: str | None = None) -> Iterator[str]:
    """Like `list_images`, but by default for `root` itself."""
    subdirectories, files = list_directory(root) if relative_directory is None else ([relative_directory], [])
    yield from sorted(filter_images(files))
    visited = {root.resolve()}
    for name in sorted(subdirectories):
        yield from list_images(root, name, visited)


def list_images(root: Path, relative_directory: str, visited: set[Path] | None = None) -> Iterator[str]:
    """Yields the sorted paths of the images below `relative_directory`, relative to `root`. It skips link cycles."""
    visited = visited or {root.resolve()}
    if (resolved := (root / relative_directory).resolve()) in visited:
        return
    visited.add(resolved)
    subdirectories, files = list_directory(resolved)
    names = [name + os.sep for name in subdirectories] + filter_images(files)
    for name in sorted(names, key=lambda name: name if name.isascii() else decode_name(name, "replace")):
        if name.endswith(os.sep):
            yield from list_images(root, relative_directory + os.sep + name[:-1], visited)
        else:
            yield relative_directory + os.sep + name
