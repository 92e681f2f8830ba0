"""One pass over the images of a subset, in as many threads as help."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

import numpy as np

from timm_hdarts.data.config import MAX_CACHED_SIZE
from timm_hdarts.data.subset import Subset
from timm_hdarts.errors import InputError
from timm_hdarts.utils.logging import track_progress
from timm_hdarts.utils.memory import get_available_memory

Result = TypeVar("Result")

MAX_REPORTED_ERRORS = 10
_MAX_DEFAULT_THREADS = 32
_DECODING_BYTES_PER_PIXEL = 32  # several intermediate copies at 4 bytes a pixel, with a margin
_SIZE_PROBE_COUNT = 32
_CHUNK_SIZE = 256


def map_images(decode: Callable[[int], Result], subset: Subset, workers: int | None) -> Iterator[Result]:
    """Yields the result of `decode` for each image, in order.

    Args:
        decode: Takes an index of `subset.reader`, and raises `InputError` if that image is unreadable.
        subset: The images.
        workers: The number of threads. By default it follows the cores and the available memory.

    Raises:
        InputError: After the last image, or after `MAX_REPORTED_ERRORS` unreadable ones. It names them.
    """

    def try_decode(index: int) -> Result | InputError:
        try:
            return decode(index)
        except InputError as error:
            return error

    errors: list[str] = []
    thread_count = _choose_thread_count(subset, workers)
    with (
        ThreadPoolExecutor(thread_count) as pool,
        track_progress(f"Reading the {subset.name} images", len(subset)) as advance,
    ):
        for start in range(0, len(subset), _CHUNK_SIZE):
            indices = subset.indices[start : start + _CHUNK_SIZE].tolist()
            for result in pool.map(try_decode, indices) if thread_count > 1 else map(try_decode, indices):
                advance()
                if not isinstance(result, InputError):
                    yield result
                    continue
                errors.append(str(result))
                if len(errors) == MAX_REPORTED_ERRORS:
                    raise _create_decoding_error(subset, errors)
    if errors:
        raise _create_decoding_error(subset, errors)


def probe_image_sizes(subset: Subset) -> list[tuple[int, int]]:
    """Returns the sizes of a few evenly spaced images of `subset`."""
    sizes = []
    for index in subset.indices[:: len(subset) // _SIZE_PROBE_COUNT + 1].tolist():
        with suppress(Exception):  # `map_images` reports each unreadable image
            sizes.append(subset.reader.open_image(index)[0].size)
    return sizes or [(MAX_CACHED_SIZE, MAX_CACHED_SIZE)]


def _create_decoding_error(subset: Subset, errors: list[str]) -> InputError:
    count = f"at least {len(errors)}" if len(errors) == MAX_REPORTED_ERRORS else len(errors)
    header = f"failed to decode {count} image(s) in split {subset.name!r}. Repair or remove these files:"
    return InputError("\n  ".join([header, *errors]))


def _choose_thread_count(subset: Subset, workers: int | None) -> int:
    sizes = probe_image_sizes(subset)
    if np.median([min(size) for size in sizes]) <= MAX_CACHED_SIZE:  # Pillow releases the GIL too briefly to gain
        return 1
    if workers is None:
        bytes_per_thread = _DECODING_BYTES_PER_PIXEL * max(width * height for width, height in sizes)
        workers = min(_MAX_DEFAULT_THREADS, os.cpu_count() or 1, get_available_memory() // bytes_per_thread)
    return max(1, workers)
