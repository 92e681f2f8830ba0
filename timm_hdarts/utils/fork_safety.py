"""Keeps the Numba kernels usable in a forked process, which inherits locks and thread pools but no other thread."""

import os
import sys
import threading

import torch

# Held while a thread imports, compiles, plans or runs Numba kernels. `os.fork` waits for it, so that a child inherits
# no lock of Numba, LLVM or the import system from a thread that it lacks.
fork_lock = threading.RLock()

_has_used_thread_pool = False
_is_thread_pool_inherited = False


def request_thread_pool() -> bool:
    """Returns whether the caller may enter a parallel region of Numba, and records that it does.

    If a parent process started the pool, Numba's OpenMP layer terminates the process that enters one.
    """
    global _has_used_thread_pool
    _has_used_thread_pool = True
    return not _is_thread_pool_inherited


def _is_thread_pool_started() -> bool:
    """Any library in this process may have started Numba's pool."""
    try:
        sys.modules["numba"].threading_layer()
    except (KeyError, AttributeError, ValueError):  # Numba is not imported, or has no pool yet
        return False
    return True


def _initialize_child() -> None:
    global _is_thread_pool_inherited
    fork_lock.release()
    _is_thread_pool_inherited = _is_thread_pool_started()
    if _has_used_thread_pool:
        # The kernels share PyTorch's OpenMP threads, for which its next parallel operator would wait indefinitely.
        torch.set_num_threads(1)


if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(before=fork_lock.acquire, after_in_parent=fork_lock.release, after_in_child=_initialize_child)
