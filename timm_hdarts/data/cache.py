"""Decodes each image once before a run: to report unreadable ones, take statistics, and cache small ones."""

import hashlib
import os
import time
import zipfile
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock
from PIL import Image

from timm_hdarts.data.config import MAX_CACHED_SIZE, DataConfig
from timm_hdarts.data.subset import Subset
from timm_hdarts.errors import InputError
from timm_hdarts.utils.files import create_atomic_path
from timm_hdarts.utils.logging import track_progress
from timm_hdarts.utils.memory import get_available_memory

CACHE_FORMAT = 2
MAX_UNUSED_DAYS = 30
MAX_REPORTED_ERRORS = 10
_MAX_DEFAULT_THREADS = 32
_DECODING_BYTES_PER_PIXEL = 32  # several intermediate copies at 4 bytes a pixel, with a margin
_SIZE_PROBE_COUNT = 32
_CHUNK_SIZE = 256


@dataclass(frozen=True)
class PreprocessedDataset:
    subset: Subset
    config: DataConfig  # its bit depth holds all samples of the subset
    digest: str  # of the images and labels, whatever their paths
    mean: tuple[float, ...]
    std: tuple[float, ...]
    fingerprints: np.ndarray  # see `Sample.compute_fingerprint`
    pixels: np.ndarray | None  # memory-mapped (image, row, column, channel)

    def get_identity(self) -> dict[str, Any]:
        return {"images": len(self.subset), "digest": self.digest}


class _DecodedSample(NamedTuple):
    pixels: np.ndarray  # (row, column, channel)
    content_hash: bytes
    fingerprint: int
    bit_depth: int | None


class _FingerprintConfig(DataConfig):
    """A fingerprint needs no resized pixels, which would take a third of a small image's time."""

    def create_transform(self) -> Callable[[Image.Image], np.ndarray]:
        return lambda _: np.zeros((1, 1, 1), np.uint8)


def get_cache_directory() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "timm_hdarts"
    return Path(os.environ.get("HDARTS_CACHE") or default)


def estimate_median_size(subset: Subset) -> int:
    """Returns the median shorter side of evenly spaced images."""
    return int(np.median([min(size) for size in _probe_image_sizes(subset)]))


def compute_fingerprints(subset: Subset, workers: int | None = None) -> np.ndarray:
    return _load_or_build_entry(subset, _FingerprintConfig((1, 4, 4)), False, workers).fingerprints


def preprocess_dataset(
    subset: Subset, config: DataConfig, keep_pixels: bool, workers: int | None = None
) -> PreprocessedDataset:
    """Returns the cache entry of these images, which is built if it is missing or fails its checksums.

    Args:
        subset: The images.
        config: The transform. Its bit depth is raised if a 16-bit image needs more bits.
        keep_pixels: Whether to cache the transformed pixels, besides their statistics.
        workers: The number of decoding threads. By default it follows the cores and the available memory.
    """
    dataset = _load_or_build_entry(subset, config, keep_pixels, workers)
    if dataset.config != config:  # images were scaled by their own depths, and must share one
        return _load_or_build_entry(subset, dataset.config, keep_pixels, workers)
    return dataset


def _load_or_build_entry(
    subset: Subset, config: DataConfig, keep_pixels: bool, workers: int | None
) -> PreprocessedDataset:
    key = hashlib.sha256(f"{CACHE_FORMAT} {config} {keep_pixels}".encode() + subset.reader.version)
    key.update(subset.indices.tobytes() + subset.labels.tobytes())
    base = get_cache_directory() / "images" / key.hexdigest()[:32]
    summary_path, pixel_path = base.with_suffix(".npz"), base.with_suffix(".uint8") if keep_pixels else None
    try:
        base.parent.mkdir(parents=True, exist_ok=True, mode=0o700)  # it holds copies of the user's images
        with FileLock(base.with_suffix(".lock")):
            if (summary := _load_verified_summary(summary_path, pixel_path)) is None:
                _remove_unused_entries(base.parent)
                summary = _build_entry(subset, config, pixel_path, workers)
                with create_atomic_path(summary_path) as temp_path, temp_path.open("wb") as file:
                    np.savez(file, **summary)
            for path in filter(None, (summary_path, pixel_path)):
                path.touch()
    except OSError as error:
        raise InputError(f"cannot cache images in {base.parent}: {error.strerror}; set HDARTS_CACHE") from None
    shape = (len(subset), *config.input_size[1:], config.input_size[0])
    return PreprocessedDataset(
        subset,
        replace(config, bit_depth=int(summary["bit_depth"]) or config.bit_depth),
        str(summary["digest"]),
        tuple(summary["mean"].tolist()),
        tuple(summary["std"].tolist()),
        summary["fingerprints"],
        np.memmap(pixel_path, np.uint8, "r", shape=shape) if pixel_path else None,
    )


def _load_verified_summary(summary_path: Path, pixel_path: Path | None) -> dict[str, Any] | None:
    with (
        suppress(FileNotFoundError, zipfile.BadZipFile, ValueError, EOFError, KeyError),
        summary_path.open("rb") as file,
    ):
        with np.load(file, allow_pickle=False) as archive:  # it verifies the CRC-32 of each array
            summary = {name: archive[name] for name in ("digest", "mean", "std", "fingerprints", "bit_depth", "crc")}
        if pixel_path is None or _compute_file_crc(pixel_path) == summary["crc"]:
            return summary
    return None


def _compute_file_crc(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            crc = zlib.crc32(block, crc)
    return crc


def _remove_unused_entries(directory: Path) -> None:
    """Removes by age, not when the images change: hosts that share a cache may each read a copy of their own."""
    for path in directory.glob("[0-9a-f]" * 32 + ".*"):
        with suppress(OSError):  # another process may remove it first
            if path.suffix != ".lock" and time.time() - path.stat().st_mtime > MAX_UNUSED_DAYS * 24 * 3600:
                path.unlink()


def _build_entry(subset: Subset, config: DataConfig, pixel_path: Path | None, workers: int | None) -> dict[str, Any]:
    """Writes the pixel file, and returns the summary."""
    digest, crc, bit_depth, errors = hashlib.sha256(subset.labels.tobytes()), 0, 0, []
    histograms, fingerprints = np.zeros((config.input_size[0], 256)), np.zeros(len(subset), np.uint64)
    with ExitStack() as stack:
        file = (
            stack.enter_context(stack.enter_context(create_atomic_path(pixel_path)).open("wb")) if pixel_path else None
        )
        advance = stack.enter_context(track_progress(f"Reading the {subset.name} images", len(subset)))
        for index, sample in enumerate(_decode_samples(subset, config, file is not None, workers)):
            advance()
            if isinstance(sample, str):
                errors.append(sample)
                if len(errors) == MAX_REPORTED_ERRORS:
                    break
                continue
            digest.update(sample.content_hash)
            fingerprints[index], bit_depth = sample.fingerprint, max(bit_depth, sample.bit_depth or 0)
            for histogram, values in zip(histograms, sample.pixels.transpose(2, 0, 1), strict=True):
                histogram += np.bincount(values.ravel(), minlength=256)
            if file:
                file.write(content := sample.pixels.tobytes())
                crc = zlib.crc32(content, crc)
        if errors:
            count = f"at least {len(errors)}" if len(errors) == MAX_REPORTED_ERRORS else len(errors)
            header = f"failed to decode {count} image(s) in split {subset.name!r}. Repair or remove these files:"
            raise InputError("\n  ".join([header, *errors]))
    frequencies, levels = histograms / histograms.sum(1, keepdims=True), np.arange(256) / 255
    mean = frequencies @ levels
    std = np.sqrt((frequencies * (levels - mean[:, None]) ** 2).sum(1)).clip(min=1 / 255)  # a channel may be constant
    return {
        "digest": digest.hexdigest()[:16],
        "mean": mean.round(4),
        "std": std.round(4),
        "fingerprints": fingerprints,
        "bit_depth": bit_depth,
        "crc": crc,
    }


def _decode_samples(
    subset: Subset, config: DataConfig, exact: bool, workers: int | None
) -> Iterator[_DecodedSample | str]:
    """Yields each image, or its error message. Unless `exact`, a JPEG may be decoded at a reduced size."""
    transform, (_, height, width) = config.create_transform(), config.input_size

    def decode_sample(index: int) -> _DecodedSample | str:
        try:
            sample = subset.reader.load_sample(index, config.bit_depth, None if exact else max(height, width))
        except InputError as error:
            return str(error)
        pixels, content_hash = transform(sample.decoded.image), hashlib.sha256(sample.content).digest()
        return _DecodedSample(pixels, content_hash, sample.compute_fingerprint(), sample.decoded.bit_depth)

    thread_count = _choose_thread_count(subset, workers)
    with ThreadPoolExecutor(thread_count) as pool:
        for start in range(0, len(subset), _CHUNK_SIZE):
            indices = subset.indices[start : start + _CHUNK_SIZE].tolist()
            yield from pool.map(decode_sample, indices) if thread_count > 1 else map(decode_sample, indices)


def _choose_thread_count(subset: Subset, workers: int | None) -> int:
    sizes = _probe_image_sizes(subset)
    if np.median([min(size) for size in sizes]) <= MAX_CACHED_SIZE:  # Pillow releases the GIL too briefly to gain
        return 1
    if workers is None:
        bytes_per_thread = _DECODING_BYTES_PER_PIXEL * max(width * height for width, height in sizes)
        workers = min(_MAX_DEFAULT_THREADS, os.cpu_count() or 1, get_available_memory() // bytes_per_thread)
    return max(1, workers)


def _probe_image_sizes(subset: Subset) -> list[tuple[int, int]]:
    sizes = []
    for index in subset.indices[:: len(subset) // _SIZE_PROBE_COUNT + 1].tolist():
        with suppress(Exception):  # decoding reports each unreadable image later
            sizes.append(subset.reader.open_image(index)[0].size)
    return sizes or [(MAX_CACHED_SIZE, MAX_CACHED_SIZE)]
