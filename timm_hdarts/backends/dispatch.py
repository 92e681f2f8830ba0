"""Selects the fused or the portable backend for each call, and reports the reason for each fallback."""

import functools
import logging
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor, nn

from timm_hdarts._compat import UNUSABLE_APIS, count_dispatch_modes, is_forward_ad_active, is_functorch_transform_active
from timm_hdarts.backends.compiler.tracer import LowerFunction
from timm_hdarts.backends.runtime import plan_cache, targets
from timm_hdarts.backends.runtime.settings import Backend, backend_override, get_backend
from timm_hdarts.errors import FallbackError, UnsupportedError

_logger = logging.getLogger(__name__)
_strict: ContextVar[bool] = ContextVar("strict", default=False)


@contextmanager
def use_backend(backend: Backend, strict: bool = False) -> Iterator[None]:
    """Selects the backend for a block of code, overriding the HDARTS_BACKEND environment variable.

    Args:
        backend: "fused" or "portable".
        strict: Raise FallbackError wherever the fused backend would fall back to PyTorch operators.
    """
    backend_token, strict_token = backend_override.set(backend), _strict.set(strict)
    try:
        yield
    finally:
        backend_override.reset(backend_token)
        _strict.reset(strict_token)


def try_fused(
    model: nn.Module,
    roots: Sequence[nn.Module],
    lower: LowerFunction,
    images: Tensor,
    variant: Hashable,
    mixing: Tensor | None = None,
    fallback_reason: str | None = None,
) -> list[Tensor] | None:
    """Returns the outputs of the fused kernels, or None if the caller must run the portable backend.

    Args:
        model: The model. Its compiled plans are cached until it is deleted.
        roots: The modules that contain every module that `lower` reads.
        lower: Called as `lower(model, tracer, input, variant)` to trace the model's operations.
        images: The input batch.
        variant: Any further argument that the graph depends on.
        mixing: The mixing weights that the terms of the graph's sums index.
        fallback_reason: A reason, known to the caller, why the fused kernels do not apply.
    """
    if torch.compiler.is_compiling() or get_backend() == "portable":  # Dynamo cannot trace a ContextVar
        return None
    report_fallback = functools.partial(_report_fallback, strict=_strict.get())
    try:
        if UNUSABLE_APIS:
            raise UnsupportedError(f"PyTorch has changed its private API for {' and for '.join(UNUSABLE_APIS)}")
        if reason := fallback_reason or _find_input_fallback_reason(images):
            raise UnsupportedError(reason)
        target = targets.select_target(images)
        return plan_cache.compile_and_run(model, roots, lower, images, variant, mixing, target, report_fallback)
    except UnsupportedError as error:
        reason = str(error)
    report_fallback(reason)
    return None


def _find_input_fallback_reason(images: Tensor) -> str | None:
    if type(images) is not Tensor:
        return f"the input is a {type(images).__name__}, not a plain tensor"
    if torch.jit.is_tracing() or count_dispatch_modes():
        return "a tracer or a dispatch mode is active"
    if is_functorch_transform_active() or is_forward_ad_active():
        return "a torch.func transform or forward-mode differentiation is active"
    if images.dtype != torch.float32:
        return f"the input has dtype {images.dtype}, not torch.float32"
    if images.layout != torch.strided or images.ndim != 4 or images.numel() == 0:
        return "the input is not a dense, non-empty NCHW batch"
    return None


def _report_fallback(reason: str, strict: bool) -> None:
    if strict:
        raise FallbackError(f"the fused backend does not apply, and strict=True forbids a fallback: {reason}")
    _log_fallback_once(reason)


@functools.cache
def _log_fallback_once(reason: str) -> None:
    _logger.info("Falling back to PyTorch operators: %s.", reason)
