"""Reuses a model's working memory between calls."""

import weakref
from collections import deque
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from timm_hdarts.utils.memory import get_available_memory

ALIGNMENT = 64  # bytes


class MemoryPool:
    """Keeps the largest released block, because writing to newly mapped pages is several times slower."""

    def __init__(self) -> None:
        # `pop` and `append` are atomic, so each block has one owner. A lock could deadlock, because the garbage
        # collector can run a finalizer in a thread that holds it.
        self._free_blocks: deque[np.ndarray] = deque(maxlen=1)

    def allocate(self, num_bytes: int) -> Tensor:
        """Returns a tensor of `num_bytes` bytes, which returns to the pool once nothing, autograd included, uses it."""
        try:
            block: np.ndarray | None = self._free_blocks.pop()
        except IndexError:
            block = None
        if block is None or len(block) < num_bytes + ALIGNMENT:
            block = None  # free the old block before allocating
            _require_memory(num_bytes)
            block = np.empty(num_bytes + ALIGNMENT, np.uint8)  # NumPy requests huge pages
        start = -block.ctypes.data % ALIGNMENT
        view = block[start : start + num_bytes]
        weakref.finalize(view, self._release, block).atexit = False
        return torch.from_numpy(view)

    def _release(self, block: np.ndarray) -> None:
        with suppress(IndexError):
            block = max(self._free_blocks.pop(), block, key=len)
        self._free_blocks.append(block)


def _require_memory(num_bytes: int) -> None:
    """Raises MemoryError if `num_bytes` exceeds the available memory.

    With overcommit the allocation would succeed, and the OOM killer would end the process when the pages are written.
    """
    if num_bytes > (available_bytes := get_available_memory()):
        raise MemoryError(f"this batch needs {num_bytes / 1e9:.1f} GB and {available_bytes / 1e9:.1f} GB is available")
