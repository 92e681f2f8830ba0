"""The private APIs of the libraries that this package uses, so that an upstream change affects one module.

Functions are bound directly where possible, which adds no call overhead. Numba is imported only on demand.
"""

import multiprocessing.util
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from timm.models import _features
from torch import _utils, nn
from torch._C._dynamo import guards as dynamo_guards
from torch.autograd import forward_ad
from torch.nn.modules import module as torch_module

foreach_add = torch._foreach_add
foreach_add_ = torch._foreach_add_
foreach_mul = torch._foreach_mul
foreach_mul_ = torch._foreach_mul_
foreach_div_ = torch._foreach_div_
foreach_copy_ = torch._foreach_copy_
foreach_zero_ = torch._foreach_zero_

flatten_dense_tensors = _utils._flatten_dense_tensors
unflatten_dense_tensors = _utils._unflatten_dense_tensors

count_dispatch_modes = torch._C._len_torch_dispatch_stack
is_functorch_transform_active = torch._C._are_functorch_transforms_active
has_storage = torch._C._has_storage
get_dict_version = dynamo_guards.dict_version  # changes when an entry of a non-empty dictionary does

# The dictionaries of a module.
HOOK_ATTRIBUTES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
SUBMODULES_ATTRIBUTE = "_modules"

feature_take_indices = _features.feature_take_indices
FeatureGetterNet = _features.FeatureGetterNet

# The option of `numba.njit` that compiles a function without Numba's allocator and reference counting.
NUMBA_NO_RUNTIME_OPTIONS = {"_nrt": False}


def is_forward_ad_active() -> bool:
    """Returns whether a `torch.autograd.forward_ad.dual_level` context is open."""
    return forward_ad._current_level >= 0


def has_global_module_hooks() -> bool:
    """Returns whether a forward or backward hook is registered for all modules."""
    return bool(
        torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


def create_tensor_check(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Returns a fast test of whether its arguments have the type, dtype, device, shape and strides of `tensors`.

    It also fails if a `requires_grad` flag or the inference mode differs, or if one tensor occurs twice.
    """
    return dynamo_guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def get_tensor_dict(module: nn.Module, name: str) -> dict[str, Any]:
    """Returns the module's own dictionary of buffers if it contains `name`, and otherwise that of its parameters.

    Args:
        module: The module that owns the tensor.
        name: The attribute name of the tensor.
    """
    return module._buffers if name in module._buffers else module._parameters


def get_dataset_fingerprint(dataset: Any) -> str:
    """Returns the hash by which a `datasets.Dataset` identifies its source files and its transformations."""
    return dataset._fingerprint


def register_process_finalizer(owner: object, callback: Callable[[], None]) -> None:
    """Calls `callback` when `owner` is collected, or at exit before multiprocessing terminates the daemon processes."""
    multiprocessing.util.Finalize(owner, callback, exitpriority=0)


def import_numba_cgutils() -> ModuleType:
    """Returns Numba's helpers for generating LLVM IR."""
    from numba.core import cgutils

    return cgutils


def get_numba_target() -> tuple[str, str]:
    """Returns the LLVM target triple and the comma-separated CPU features that Numba compiles for."""
    from numba.core.registry import cpu_target

    triple, _, features = cpu_target.target_context.codegen().magic_tuple()
    return triple, features
