"""Decodes each image before a run: to report unreadable ones, identify them, take statistics and cache small ones."""

import hashlib
import os
import time
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock

from timm_hdarts.data.config import DataConfig
from timm_hdarts.data.decoding import map_images, probe_image_sizes
from timm_hdarts.data.identity import FINGERPRINT_COLUMN, HASH_COUNT, compute_image_hashes
from timm_hdarts.data.readers.base import Reader
from timm_hdarts.data.subset import Subset
from timm_hdarts.errors import InputError
from timm_hdarts.utils.files import create_atomic_path

CACHE_FORMAT = 3
MAX_UNUSED_DAYS = 30
_SUMMARY_NAMES = ("digest", "mean", "std", "bit_depth", "crc")


@dataclass(frozen=True)
class PreprocessedDataset:
    subset: Subset
    config: DataConfig
    digest: str  # of the images and labels, whatever their paths
    mean: tuple[float, ...]
    std: tuple[float, ...]
    hashes: np.ndarray  # one row for each image; see identity.py
    pixels: np.ndarray | None  # memory-mapped (image, row, column, channel)

    @property
    def fingerprints(self) -> np.ndarray:
        return self.hashes[:, FINGERPRINT_COLUMN]

    def get_identity(self) -> dict[str, Any]:
        return {"images": len(self.subset), "digest": self.digest}


class _DecodedSample(NamedTuple):
    pixels: np.ndarray  # (row, column, channel)
    content_hash: bytes
    bit_depth: int | None


def get_cache_directory() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "timm_hdarts"
    return Path(os.environ.get("HDARTS_CACHE") or default)


def estimate_median_size(subset: Subset) -> int:
    """Returns the median shorter side of evenly spaced images."""
    return int(np.median([min(size) for size in probe_image_sizes(subset)]))


def compute_hashes(subset: Subset, workers: int | None = None) -> np.ndarray:
    """Returns the row of hashes of each image. It decodes only the images that no earlier pass has hashed.

    Args:
        subset: The images.
        workers: See `map_images`.
    """
    with _open_hash_table(subset.reader) as table:
        missing = subset.select(~table[subset.indices].any(axis=1))
        if len(missing):
            rows = map_images(partial(compute_image_hashes, subset.reader), missing, workers)
            table[missing.indices] = np.fromiter(rows, np.dtype((np.uint64, HASH_COUNT)))
        return table[subset.indices]


def compute_fingerprints(subset: Subset, workers: int | None = None) -> np.ndarray:
    """Returns the hash of each image's pixels. The arguments are those of `compute_hashes`."""
    return compute_hashes(subset, workers)[:, FINGERPRINT_COLUMN]


def compute_digest(subset: Subset, workers: int | None = None) -> str:
    """Returns `PreprocessedDataset.digest` without decoding any file. The arguments are those of `compute_hashes`."""
    content_hashes = map_images(lambda index: _hash_content(subset.reader.open_sample(index).content), subset, workers)
    return _combine_content_hashes(subset, b"".join(content_hashes))


def preprocess_dataset(
    subset: Subset, config: DataConfig, keep_pixels: bool, workers: int | None = None, *, shares_bit_depth: bool = True
) -> PreprocessedDataset:
    """Returns the cache entry of these images, which is built if it is missing or fails its checksums.

    Args:
        subset: The images.
        config: The transform.
        keep_pixels: Whether to cache the transformed pixels, besides their statistics.
        workers: See `map_images`.
        shares_bit_depth: Whether to raise `config.bit_depth` until it holds all 16-bit images, as training does.
            Otherwise it is raised for each image alone, as in `load_image`.
    """
    summary, pixels = _load_or_build_entry(subset, config, keep_pixels, workers)
    bit_depth = int(summary["bit_depth"]) or config.bit_depth
    if shares_bit_depth and bit_depth != config.bit_depth:
        config = replace(config, bit_depth=bit_depth)
        summary, pixels = _load_or_build_entry(subset, config, keep_pixels, workers)
    mean = tuple(summary["mean"].tolist())
    std = tuple(summary["std"].tolist())
    hashes = compute_hashes(subset, workers)
    return PreprocessedDataset(subset, config, str(summary["digest"]), mean, std, hashes, pixels)


def _load_or_build_entry(
    subset: Subset, config: DataConfig, keep_pixels: bool, workers: int | None
) -> tuple[dict[str, Any], np.ndarray | None]:
    """Returns the summary and the memory-mapped pixels."""
    key = (
        f"{config} {keep_pixels}".encode() + subset.reader.version + subset.indices.tobytes() + subset.labels.tobytes()
    )
    with _lock_entry(key) as summary_path:
        pixel_path = summary_path.with_suffix(".uint8") if keep_pixels else None
        summary = load_arrays(summary_path, _SUMMARY_NAMES)
        if summary is None or (pixel_path and _compute_file_crc(pixel_path) != int(summary["crc"])):
            with _open_hash_table(subset.reader) as table:
                summary = _build_entry(subset, config, pixel_path, table, workers)
            _save_arrays(summary_path, summary)
    channels, height, width = config.input_size
    shape = (len(subset), height, width, channels)
    return summary, np.memmap(pixel_path, np.uint8, "r", shape=shape) if pixel_path else None


@contextmanager
def _open_hash_table(reader: Reader) -> Iterator[np.ndarray]:
    """Yields the hashes of all images of `reader`, with zeros where they are unknown. Added rows are saved."""
    with _lock_entry(b"hashes " + reader.version) as path:
        stored = load_arrays(path, ("hashes",))
        table = stored["hashes"] if stored else np.zeros((len(reader.labels), HASH_COUNT), np.uint64)
        known_count = np.count_nonzero(table)
        yield table
        if np.count_nonzero(table) != known_count:
            _save_arrays(path, {"hashes": table})


@contextmanager
def _lock_entry(key: bytes) -> Iterator[Path]:
    """Yields the path of the entry's .npz file, and marks the entry's files as used."""
    name = hashlib.sha256(f"{CACHE_FORMAT} ".encode() + key).hexdigest()[:32]
    path = get_cache_directory() / "images" / f"{name}.npz"
    try:
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)  # it holds copies of the user's images
        with FileLock(path.with_suffix(".lock")):
            for entry_path in filter(Path.exists, (path, path.with_suffix(".uint8"))):
                entry_path.touch()
            yield path
    except OSError as error:
        raise InputError(f"cannot cache images in {path.parent}: {error.strerror}; set HDARTS_CACHE") from None


def load_arrays(path: Path, names: tuple[str, ...]) -> dict[str, Any] | None:
    """Returns the arrays `names` of the .npz file `path`, or None if it is unreadable or damaged."""
    with (
        suppress(OSError, zipfile.BadZipFile, ValueError, EOFError, KeyError),
        path.open("rb") as file,
        np.load(file, allow_pickle=False) as archive,  # it verifies the CRC-32 of each array
    ):
        return {name: archive[name] for name in names}
    return None


def _save_arrays(path: Path, arrays: dict[str, Any]) -> None:
    with create_atomic_path(path) as temp_path, temp_path.open("wb") as file:
        np.savez(file, **arrays)


def _compute_file_crc(path: Path) -> int | None:
    crc = 0
    with suppress(FileNotFoundError), path.open("rb") as file:
        while block := file.read(1 << 20):
            crc = zlib.crc32(block, crc)
        return crc
    return None


def _remove_unused_entries(directory: Path) -> None:
    """Removes by age, not when the images change: hosts that share a cache may each read a copy of their own."""
    for path in directory.glob("[0-9a-f]" * 32 + ".*"):
        with suppress(OSError):  # another process may remove it first
            if path.suffix != ".lock" and time.time() - path.stat().st_mtime > MAX_UNUSED_DAYS * 24 * 3600:
                path.unlink()


def _build_entry(
    subset: Subset, config: DataConfig, pixel_path: Path | None, hash_table: np.ndarray, workers: int | None
) -> dict[str, Any]:
    """Writes the pixel file, fills the missing rows of `hash_table`, and returns the summary."""
    _remove_unused_entries(get_cache_directory() / "images")
    transform = config.create_transform()
    min_size = None if pixel_path else max(config.input_size[1:])  # a JPEG's reduced decoding suffices for statistics

    def decode_sample(index: int) -> _DecodedSample:
        sample = subset.reader.load_sample(index, config.bit_depth, min_size)
        if not hash_table[index].any():
            hash_table[index] = compute_image_hashes(subset.reader, index, sample)
        return _DecodedSample(transform(sample.decoded.image), _hash_content(sample.content), sample.decoded.bit_depth)

    content_hashes = bytearray()
    crc = 0
    bit_depth = 0
    histograms = np.zeros((config.input_size[0], 256))
    with ExitStack() as stack:
        file = (
            stack.enter_context(stack.enter_context(create_atomic_path(pixel_path)).open("wb")) if pixel_path else None
        )
        for sample in map_images(decode_sample, subset, workers):
            content_hashes += sample.content_hash
            bit_depth = max(bit_depth, sample.bit_depth or 0)
            for histogram, values in zip(histograms, sample.pixels.transpose(2, 0, 1), strict=True):
                histogram += np.bincount(values.ravel(), minlength=256)
            if file:
                file.write(content := sample.pixels.tobytes())
                crc = zlib.crc32(content, crc)
    frequencies = histograms / histograms.sum(1, keepdims=True)
    levels = np.arange(256) / 255
    mean = frequencies @ levels
    std = np.sqrt((frequencies * (levels - mean[:, None]) ** 2).sum(1)).clip(min=1 / 255)  # a channel may be constant
    return {
        "digest": _combine_content_hashes(subset, content_hashes),
        "mean": mean.round(4),
        "std": std.round(4),
        "bit_depth": bit_depth,
        "crc": crc,
    }


def _hash_content(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()


def _combine_content_hashes(subset: Subset, content_hashes: bytes | bytearray) -> str:
    return hashlib.sha256(subset.labels.tobytes() + content_hashes).hexdigest()[:16]
