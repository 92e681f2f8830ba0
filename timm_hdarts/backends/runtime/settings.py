"""The backend setting, which both dispatch and CUDA graph capture read."""

import os
from contextvars import ContextVar
from typing import Literal

from timm_hdarts.errors import InputError

Backend = Literal["fused", "portable"]

backend_override: ContextVar[str | None] = ContextVar("backend_override", default=None)  # set by `use_backend`


def get_backend() -> str:
    """Returns the backend that `use_backend` or else HDARTS_BACKEND selects. The default is "fused"."""
    backend = backend_override.get() or os.environ.get("HDARTS_BACKEND") or "fused"
    if backend not in ("fused", "portable"):
        raise InputError(f"backend must be 'fused' or 'portable', not {backend!r}")
    return backend
