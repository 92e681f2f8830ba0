"""Reads the extracted archives of CIFAR-10 and CIFAR-100, in their Python and binary versions."""

import pickletools
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from timm_hdarts.data.columns import find_named_column
from timm_hdarts.data.readers.arrays import ArrayReader
from timm_hdarts.data.readers.image_folder import list_directory
from timm_hdarts.errors import InputError

MAX_BATCH_BYTES = 2**30
_IMAGE_SHAPE, _IMAGE_BYTES = (3, 32, 32), 3072
_PICKLE_KEYS = {
    *("data", "filenames", "batch_label", "labels", "fine_labels", "coarse_labels"),
    *("label_names", "fine_label_names", "coarse_label_names", "num_cases_per_batch", "num_vis"),
}
_LITERAL_OPCODE_SUFFIXES = ("INT", "INT1", "INT2", "STRING", "UNICODE", "BYTES", "BYTEARRAY8")


class _Version(NamedTuple):
    files: dict[str, tuple[str, ...]]  # by split
    name_files: dict[str, str]  # by label column, in the order of a binary record; the last is the default

    def list_files(self) -> set[str]:
        return {*self.files["train"][:1], *self.name_files.values()}


def _list_batches(suffix: str) -> dict[str, tuple[str, ...]]:
    return {"train": tuple(f"data_batch_{x}{suffix}" for x in range(1, 6)), "test": (f"test_batch{suffix}",)}


_VERSIONS = (
    _Version(_list_batches(""), {"labels": "batches.meta"}),
    _Version(_list_batches(".bin"), {"labels": "batches.meta.txt"}),
    _Version({"train": ("train",), "test": ("test",)}, {"coarse_labels": "meta", "fine_labels": "meta"}),
    _Version(
        {"train": ("train.bin",), "test": ("test.bin",)},
        {"coarse_labels": "coarse_label_names.txt", "fine_labels": "fine_label_names.txt"},
    ),
)


class CifarDirectory(NamedTuple):
    path: Path
    version: _Version

    def list_splits(self) -> list[str]:
        return [split for split, names in self.version.files.items() if (self.path / names[0]).is_file()]

    def read_split(self, split: str, label_column: str | None) -> ArrayReader:
        columns = list(self.version.name_files)
        column = columns[-1] if label_column is None else find_named_column(label_column, columns, self.path)
        path = self.path / self.version.name_files[column]
        try:
            if path.suffix == ".txt":
                classes = _read_file(path).decode().split()
            else:
                names = _read_pickle_literals(path)[column.removesuffix("s") + "_names"]
                classes = [name for name in names if isinstance(name, str) and name != "latin1"]
            batches = []
            for path in [self.path / name for name in self.version.files[split]]:
                is_binary = path.suffix == ".bin"
                batches.append(_read_binary_batch(path, columns, column) if is_binary else _read_batch(path, column))
        except ValueError as error:
            raise InputError(f"{path} is not a valid CIFAR file ({str(error)[:200]}); download it again") from None
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from None
        pixels, values = map(np.concatenate, zip(*batches, strict=True))
        name = f"the {split} split of {self.path}"
        return ArrayReader(name, pixels.reshape(-1, *_IMAGE_SHAPE), values, classes)


def find_cifar_directories(root: Path) -> list[CifarDirectory]:
    """Looks in `root`, and in its subdirectories that are named as the archives name them."""
    for paths in ([root], [root / name for name in sorted(list_directory(root)[0]) if name.startswith("cifar-10")]):
        matches = [
            CifarDirectory(path, version)
            for path in paths
            for version in _VERSIONS
            if all((path / name).is_file() for name in version.list_files())
        ]
        if matches:
            return matches
    return []


def _read_file(path: Path) -> bytes:
    if path.stat().st_size > MAX_BATCH_BYTES:
        raise ValueError(f"it exceeds {MAX_BATCH_BYTES >> 20} MiB")
    return path.read_bytes()


def _read_binary_batch(path: Path, columns: list[str], column: str) -> tuple[np.ndarray, np.ndarray]:
    records = np.frombuffer(_read_file(path), np.uint8).reshape(-1, len(columns) + _IMAGE_BYTES)
    return records[:, len(columns) :], records[:, columns.index(column)]


def _read_batch(path: Path, column: str) -> tuple[np.ndarray, np.ndarray]:
    literals = _read_pickle_literals(path)
    labels, array_state = [value for value in literals[column] if isinstance(value, int)], literals["data"]
    buffers = [x for x in array_state if isinstance(x, str) and len(x) == len(labels) * _IMAGE_BYTES]
    if not buffers or not labels:
        raise ValueError(f"it lacks a list {column!r} with one label for each row of a uint8 array 'data'")
    # NumPy pickles a flag for column-major order just before the buffer, or from protocol 5 the letter F after it.
    is_column_major = array_state[array_state.index(buffers[0]) - 1] is True or "F" in array_state
    pixels = np.frombuffer(buffers[0].encode("latin-1"), np.uint8)
    return pixels.reshape(len(labels), -1, order="F" if is_column_major else "C"), np.array(labels)


def _read_pickle_literals(path: Path) -> defaultdict[str, list[Any]]:
    """Returns the literals that follow each key of a pickled dict, with bytes as Latin-1. No opcode is executed."""
    literals: defaultdict[str, list[Any]] = defaultdict(list)
    key = ""
    for opcode, argument, _ in pickletools.genops(_read_file(path)):
        value = argument.decode("latin-1") if isinstance(argument, bytes | bytearray) else argument
        if opcode.name in ("NEWTRUE", "NEWFALSE"):
            literals[key].append(opcode.name == "NEWTRUE")
        elif opcode.name.endswith(_LITERAL_OPCODE_SUFFIXES):
            if value in _PICKLE_KEYS:
                key = str(value)
            else:
                literals[key].append(value)
    return literals
