"""Suspends Python's cyclic garbage collector."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from timm_hdarts.utils.fork_safety import fork_lock

_pause_count = 0
_was_enabled = False


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Disables automatic collections until the last of the overlapping `with` blocks of all threads ends."""
    global _pause_count, _was_enabled
    with fork_lock:
        if not _pause_count:
            _was_enabled = gc.isenabled()
        _pause_count += 1
        gc.disable()
    try:
        yield
    finally:
        with fork_lock:
            _pause_count -= 1
            if not _pause_count and _was_enabled:
                gc.enable()
