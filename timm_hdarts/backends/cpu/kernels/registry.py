"""The decorators that compile and register the kernels."""

from collections.abc import Callable
from typing import Any

import numba

from timm_hdarts._compat import NUMBA_NO_RUNTIME_OPTIONS

TILE_PIXELS = 8  # the most pixels that a kernel processes in one step

KERNELS: list[Any] = []  # the index of a kernel is its opcode
JIT_OPTIONS: dict[str, Any] = {
    "error_model": "numpy",
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
    **NUMBA_NO_RUNTIME_OPTIONS,
}


def jit_inline(function: Callable[..., Any]) -> Any:
    """Compiles `function` as a helper that is inlined into the kernels."""
    return numba.njit(forceinline=True, **JIT_OPTIONS)(function)


def register_kernel(function: Callable[..., None]) -> Any:
    """Compiles `function` as a kernel that a program can call."""
    KERNELS.append(numba.njit(**JIT_OPTIONS)(function))
    return KERNELS[-1]
