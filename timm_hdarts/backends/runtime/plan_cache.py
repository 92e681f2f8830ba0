"""Traces and compiles a model on demand, and caches the result until one of its guards fails."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from timm_hdarts._compat import has_global_module_hooks
from timm_hdarts.backends.compiler.grad_analysis import RequiresGrad
from timm_hdarts.backends.compiler.guards import Guards, is_kernel_input
from timm_hdarts.backends.compiler.ir import Graph
from timm_hdarts.backends.compiler.tracer import LazyTensor, LowerFunction, Tracer
from timm_hdarts.backends.runtime.autograd_function import CompiledCall, run_call
from timm_hdarts.backends.runtime.targets import Executable, Target
from timm_hdarts.errors import UnsupportedError
from timm_hdarts.utils.fork_safety import fork_lock
from timm_hdarts.utils.garbage_collection import pause_garbage_collection

MAX_CACHED_GRAPHS = 8
MAX_COMPILED_SHAPES = 4


@dataclass
class _CacheEntry:
    key: list[Any]
    graph: Graph
    guards: Guards
    fallback_reason: str | None = None
    executables: dict[Hashable, Executable | str] = field(default_factory=dict)  # a string is a fallback reason
    min_batch_size: int = 1


@dataclass
class _PlanCache:
    target_state: dict[Any, Any] = field(default_factory=dict)  # shared by all plans of a model
    entries: list[_CacheEntry] = field(default_factory=list)
    shapes: set[torch.Size] = field(default_factory=set)
    last_shape: torch.Size | None = None

    def should_compile(self, input_shape: torch.Size) -> bool:
        """Returns whether to compile for `input_shape`.

        After `MAX_COMPILED_SHAPES` distinct shapes, a new shape is compiled only if two consecutive calls use it,
        because compilation costs more than one eager call.
        """
        if len(self.shapes) < MAX_COMPILED_SHAPES:
            self.shapes.add(input_shape)
        is_repeated, self.last_shape = input_shape == self.last_shape, input_shape
        return is_repeated or input_shape in self.shapes


_caches: WeakKeyDictionary[nn.Module, _PlanCache] = WeakKeyDictionary()


def compile_and_run(
    model: nn.Module,
    roots: Sequence[nn.Module],
    lower: LowerFunction,
    images: Tensor,
    variant: Hashable,
    mixing: Tensor | None,
    target: Target,
    report_fallback: Callable[[str], None],
) -> list[Tensor]:
    """Runs the fused kernels, after tracing and compiling the model if no cached plan applies.

    Args:
        model: The model. Its compiled plans are cached until it is deleted.
        roots: The modules that contain every module that `lower` reads.
        lower: Traces the model's operations.
        images: The input batch.
        variant: The last argument of `lower`, which is part of the cache key.
        mixing: The mixing weights that the terms of the graph's sums index.
        target: The target to compile for.
        report_fallback: Called with the reason if the backward pass falls back to PyTorch operators.

    Raises:
        UnsupportedError: If the kernels do not apply. It is raised before any side effect on the model.
    """
    mixing = images.new_empty(0) if mixing is None else mixing
    cache, shape = _caches.setdefault(model, _PlanCache()), target.get_static_shape(images)
    if has_global_module_hooks():
        raise UnsupportedError("a global module hook is registered")
    if not is_kernel_input(mixing, images.device):
        raise UnsupportedError("the mixing weights are not a plain float32 tensor on the input's device")
    key = [shape, images.device, variant, mixing.shape, *roots]
    entry = next((entry for entry in cache.entries if entry.key == key and entry.guards.is_satisfied()), None)
    if not cache.should_compile(shape) and entry is None:
        raise UnsupportedError("the input shape changes from call to call")
    if entry is None:
        with fork_lock, pause_garbage_collection():
            entry = _trace_model(model, roots, lower, images, variant, mixing, key)
    cache.entries = [entry, *(other for other in cache.entries if other is not entry)][:MAX_CACHED_GRAPHS]
    if entry.fallback_reason:
        raise UnsupportedError(entry.fallback_reason)
    if len(images) < entry.min_batch_size:  # the BatchNorm layer then raises PyTorch's own error
        raise UnsupportedError("a BatchNorm layer in training mode has one value per channel")

    tensors = entry.guards.list_tensors()
    needs_input_grad = _get_requires_grad(images, mixing, tensors)
    executable_key = (target.get_cache_key(images), needs_input_grad)
    if executable_key not in entry.executables:
        try:
            tensor_sizes = [tensor.numel() for tensor in tensors]
            with fork_lock:
                entry.executables[executable_key] = target.compile(
                    entry.graph, images, needs_input_grad, tensor_sizes, cache.target_state
                )
        except UnsupportedError as error:
            entry.executables[executable_key] = str(error)
    if isinstance(executable := entry.executables[executable_key], str):
        raise UnsupportedError(executable)
    if images.is_cuda and torch.cuda.is_current_stream_capturing():
        cache.target_state[executable] = None  # the CUDA graph reads its descriptors, even after a cache eviction
    call = CompiledCall(executable, entry.graph, report_fallback)
    return run_call(call, images, mixing, tensors, needs_grad=needs_input_grad is not None)


def clear_plans(model: nn.Module) -> None:
    """Frees the plans of `model` and their working memory. No CUDA graph that has captured one may replay again."""
    _caches.pop(model, None)


def _get_requires_grad(images: Tensor, mixing: Tensor, tensors: list[Tensor]) -> RequiresGrad | None:
    """Returns None if the call needs no backward pass."""
    if not torch.is_grad_enabled():
        return None
    flags = RequiresGrad(images.requires_grad, mixing.requires_grad, tuple(tensor.requires_grad for tensor in tensors))
    return flags if flags.images or flags.mixing or any(flags.tensors) else None


def _trace_model(
    model: nn.Module,
    roots: Sequence[nn.Module],
    lower: LowerFunction,
    images: Tensor,
    variant: Hashable,
    mixing: Tensor,
    key: list[Any],
) -> _CacheEntry:
    tracer = Tracer(roots, images, mixing.numel())
    graph = tracer.graph
    try:
        outputs = lower(tracer.track_module(model), tracer, LazyTensor(graph.input), variant)
        graph.outputs = [output.require_materialized() for output in outputs]
    except UnsupportedError as error:
        return _CacheEntry(key, graph, tracer.guards, fallback_reason=str(error))
    has_single_pixel_norm = any(node.uses_batch_stats and node.pixel_count == 1 for node in graph.list_produced_nodes())
    return _CacheEntry(key, graph, tracer.guards, min_batch_size=2 if has_single_pixel_norm else 1)
