"""The private APIs of the libraries that this package uses, so that an upstream change affects one module.

Each is probed at import, by its behavior. One that is missing or misbehaves is replaced by a slower substitute on
public APIs. If there can be no substitute, `UNUSABLE_APIS` lists it, and the fused backend falls back. Numba is
imported only on demand, and its APIs are probed by compiling the kernels.
"""

import atexit
import os
import pkgutil
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
from timm.models import FeatureInfo
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as torch_module
from torch.utils.flop_counter import FlopCounterMode

# The dictionaries of a module.
HOOK_ATTRIBUTES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
SUBMODULES_ATTRIBUTE = "_modules"

# The option of `numba.njit` that compiles a function without Numba's allocator and reference counting.
NUMBA_NO_RUNTIME_OPTIONS = {"_nrt": False}

_MUTATION_REPETITIONS = 20  # CPython specializes an instruction after a few executions

_create_tensor = partial(torch.tensor, dtype=torch.float32, device="cpu")


def _run_probe(probe: Callable[[], object]) -> bool:
    try:
        return bool(probe())
    except Exception:  # a changed API can raise anything
        return False


def _select_api(path: str, probe: Callable[[Any], object], substitute: Any) -> Any:
    """Returns the object at `path`, which is "module:attribute", if `probe` accepts it, and otherwise `substitute`."""
    return pkgutil.resolve_name(path) if _run_probe(lambda: probe(pkgutil.resolve_name(path))) else substitute


# Operations on lists of tensors.


def _apply_to_each(method_name: str, tensors: Sequence[Tensor], *operands: Any, **options: Any) -> list[Tensor]:
    """Calls a method of each tensor. Each of `operands` is a sequence with one value for each tensor, or one value."""
    columns = [operand if isinstance(operand, Sequence) else [operand] * len(tensors) for operand in operands]
    return [getattr(tensor, method_name)(*row, **options) for tensor, *row in zip(tensors, *columns, strict=True)]


def _select_foreach(method_name: str, operand_count: int = 1, **options: Any) -> Callable[..., Any]:
    substitute = partial(_apply_to_each, method_name)

    def compute_results(function: Callable[..., Any]) -> list[float]:
        tensors = [_create_tensor(6), _create_tensor(12)]
        outputs = function(tensors, *[[_create_tensor(2), _create_tensor(3)]] * operand_count, **options)
        return [tensor.item() for tensor in (tensors if method_name.endswith("_") else [*tensors, *outputs])]

    def probe(function: Callable[..., Any]) -> bool:
        return compute_results(function) == compute_results(substitute)

    return _select_api(f"torch:_foreach_{method_name}", probe, substitute)


def _flatten_tensors(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def _unflatten_tensors(flat: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    sizes = [tensor.numel() for tensor in tensors]
    return [chunk.view(tensor.shape) for chunk, tensor in zip(flat[: sum(sizes)].split(sizes), tensors, strict=True)]


def _probe_flatten(flatten: Callable[..., Tensor]) -> bool:
    return flatten([_create_tensor([[1, 3], [2, 4]]).T, _create_tensor(5)]).tolist() == [1, 2, 3, 4, 5]


def _probe_unflatten(unflatten: Callable[..., Sequence[Tensor]]) -> bool:
    chunks = unflatten(_create_tensor([1, 2, 3, 4]), [_create_tensor([[0], [0]]), _create_tensor(0)])
    return [chunk.tolist() for chunk in chunks] == [[[1], [2]], 3]


foreach_add = _select_foreach("add", alpha=2)
foreach_add_ = _select_foreach("add_", alpha=2)
foreach_mul = _select_foreach("mul")
foreach_mul_ = _select_foreach("mul_")
foreach_div_ = _select_foreach("div_")
foreach_copy_ = _select_foreach("copy_")
foreach_zero_ = _select_foreach("zero_", operand_count=0)
flatten_dense_tensors = _select_api("torch._utils:_flatten_dense_tensors", _probe_flatten, _flatten_tensors)
# It reads only a prefix of the flat tensor if that is longer than the tensors.
unflatten_dense_tensors = _select_api("torch._utils:_unflatten_dense_tensors", _probe_unflatten, _unflatten_tensors)


# Dynamo's fast checks for changes. Each substitute always reports a change, so that the caller compares the values.


def _probe_dict_version(get_version: Callable[[dict[str, Any]], object]) -> bool:
    """On Python 3.13.0 the version of an object's dictionary misses assignments to its attributes."""

    class ProbeModule(nn.Module):  # a new class, because CPython's attribute storage depends on earlier instances
        pass

    module = ProbeModule()
    attributes = vars(module)
    mutations: list[Callable[[], object]] = [
        module.eval,
        module.train,
        partial(setattr, module, "value", 1),
        partial(attributes.update, value=2),
        partial(delattr, module, "value"),
    ]
    versions = [get_version(attributes)]
    for mutate in mutations * _MUTATION_REPETITIONS:
        mutate()
        versions.append(get_version(attributes))
    return len(set(versions)) == len(versions)


def _bind_tensor_guards(guards_class: Any, tensors: Sequence[Tensor]) -> Callable[..., bool]:
    return guards_class(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def _probe_tensor_guards(guards_class: Any) -> bool:
    tensor = _create_tensor([[1, 2], [3, 4]])
    check = _bind_tensor_guards(guards_class, [tensor])
    others = [tensor[:1], tensor.T, tensor.double(), tensor.to("meta"), nn.Parameter(tensor, requires_grad=False), None]
    return check(tensor.clone()) and not any(map(check, others))


# Returns a value that differs from the previous one if an entry of a non-empty dictionary has changed.
get_dict_version = _select_api("torch:_C._dynamo.guards.dict_version", _probe_dict_version, lambda _: object())
_TensorGuards = _select_api("torch:_C._dynamo.guards.TensorGuards", _probe_tensor_guards, None)


def create_tensor_check(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Returns a fast test that its arguments have the type, dtype, device, shape and strides of `tensors`.

    It can also fail for equal metadata: if a `requires_grad` flag or the inference mode differs, or if one tensor
    occurs twice.
    """
    return _bind_tensor_guards(_TensorGuards, tensors) if _TensorGuards else lambda *_: False


# The state that the fused backend must see, for which PyTorch has no public API.


def count_dispatch_modes() -> int:
    """Returns the number of active `TorchDispatchMode` contexts."""
    return torch._C._len_torch_dispatch_stack()


def is_functorch_transform_active() -> bool:
    """Returns whether the caller runs inside a `torch.func` transform."""
    return torch._C._are_functorch_transforms_active()


def is_forward_ad_active() -> bool:
    """Returns whether a `torch.autograd.forward_ad.dual_level` context is open."""
    return forward_ad._current_level >= 0


def has_global_module_hooks() -> bool:
    """Returns whether a forward or backward hook is registered for all modules."""
    return any(
        (
            torch_module._global_forward_hooks,
            torch_module._global_forward_pre_hooks,
            torch_module._global_backward_hooks,
            torch_module._global_backward_pre_hooks,
        )
    )


def get_tensor_dict(module: nn.Module, name: str) -> dict[str, Any]:
    """Returns the module's own dictionary of buffers if it contains `name`, and otherwise that of its parameters.

    Args:
        module: The module that owns the tensor.
        name: The attribute name of the tensor.
    """
    return module._buffers if name in module._buffers else module._parameters


def _evaluate_in_context(context: Any, function: Callable[[], object]) -> object:
    with context:
        return function()


def _probe_functorch_detection() -> bool:
    states = []

    def record_state(x: Tensor) -> Tensor:
        states.append(is_functorch_transform_active())
        return x

    torch.vmap(record_state)(_create_tensor([1]))
    return states[0]


def _probe_global_hook_detection() -> bool:
    """It registers no backward hook, after which PyTorch would permanently refuse one of the two kinds."""
    return all(
        _evaluate_in_context(register_hook(lambda *_: None), has_global_module_hooks)
        for register_hook in (
            torch_module.register_module_forward_hook,
            torch_module.register_module_forward_pre_hook,
            torch_module.register_module_full_backward_pre_hook,
        )
    )


def _probe_module_dictionaries() -> bool:
    module = nn.Module()
    module.register_parameter("weight", None)
    module.register_buffer("mean", None)
    hook_dicts = [vars(module)[name] for name in HOOK_ATTRIBUTES]
    submodules = vars(module)[SUBMODULES_ATTRIBUTE]
    dictionaries = {name: get_tensor_dict(module, name) for name in ("weight", "mean")} | {"child": submodules}
    module.weight = nn.Parameter(_create_tensor(1))
    module.mean = _create_tensor(1)
    module.child = nn.Module()
    for hook_type in ("forward", "forward_pre", "full_backward", "full_backward_pre"):
        getattr(module, f"register_{hook_type}_hook")(lambda *_: None)
    return all(hook_dicts) and all(entries[name] is getattr(module, name) for name, entries in dictionaries.items())


_REQUIRED_API_PROBES: dict[str, Callable[[], object]] = {
    "dispatch modes": lambda: _evaluate_in_context(FlopCounterMode(display=False), count_dispatch_modes),
    "torch.func transforms": _probe_functorch_detection,
    "forward-mode differentiation": lambda: _evaluate_in_context(forward_ad.dual_level(), is_forward_ad_active),
    "global module hooks": _probe_global_hook_detection,
    "the hooks, tensors and children of a module": _probe_module_dictionaries,
}
UNUSABLE_APIS = [name for name, probe in _REQUIRED_API_PROBES.items() if not _run_probe(probe)]


# timm's helpers for feature extraction.


def _resolve_feature_indices(feature_count: int, indices: int | list[int] | None = None) -> tuple[list[int], int]:
    """Returns the non-negative `indices`, the last `indices` indices, or all for None; and their maximum."""
    if indices is None:
        selected = list(range(feature_count))
    elif isinstance(indices, int):
        selected = list(range(-indices, 0))
    else:
        selected = list(indices)
    is_valid = len(selected) > 0 and -feature_count <= min(selected) and max(selected) < feature_count
    assert is_valid, f"the feature indices are out of range for {feature_count} feature maps"  # timm's exception type
    selected = [index % feature_count for index in selected]
    return selected, max(selected)


class _FeatureGetter(nn.ModuleDict):
    """The constructor of timm's `FeatureGetterNet`. A subclass defines `forward`."""

    def __init__(
        self, model: Any, out_indices: Any = 4, output_fmt: str = "NCHW", prune: bool = True, **_: Any
    ) -> None:
        super().__init__()
        self.out_indices = model.prune_intermediate_layers(out_indices) if prune else out_indices
        self.feature_info = FeatureInfo(model.feature_info, self.out_indices)
        self.output_fmt = output_fmt
        self.model: nn.Module = model

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        self.model.set_grad_checkpointing(enable)  # type: ignore[operator]


def _probe_feature_indices(function: Callable[..., Any]) -> bool:
    return all(function(4, indices) == _resolve_feature_indices(4, indices) for indices in (None, 2, [-2, 0]))


def _probe_feature_getter(getter_class: Any) -> bool:
    model: Any = nn.Module()
    model.feature_info = [{"num_chs": channels, "reduction": 1, "module": "stage"} for channels in (2, 3)]
    model.prune_intermediate_layers = lambda *_, **__: [1]
    getter = getter_class(model, out_indices=(-1,))
    return getter.model is model and getter.feature_info.channels() == [3] and getter.output_fmt == "NCHW"


feature_take_indices = _select_api(
    "timm.models._features:feature_take_indices", _probe_feature_indices, _resolve_feature_indices
)
if TYPE_CHECKING:
    FeatureGetterNet = _FeatureGetter
else:
    FeatureGetterNet = _select_api("timm.models._features:FeatureGetterNet", _probe_feature_getter, _FeatureGetter)


# Other libraries.


def get_dataset_fingerprint(dataset: Any) -> str:
    """Returns a hash that identifies the source files and the transformations of a `datasets.Dataset`."""
    from datasets.fingerprint import Hasher

    fingerprint = getattr(dataset, "_fingerprint", None)
    return fingerprint if isinstance(fingerprint, str) else Hasher.hash(dataset)


def _register_exit_finalizer(owner: object, callback: Callable[[], None], exitpriority: int) -> None:
    """Exit handlers run in reverse order, so this one precedes multiprocessing's, whatever `exitpriority` is."""
    process_id = os.getpid()
    atexit.register(weakref.finalize(owner, lambda: callback() if os.getpid() == process_id else None))


def _probe_finalizer(register_finalizer: Callable[..., Any]) -> bool:
    calls: list[None] = []
    owner: set[None] = set()  # any object that supports weak references
    register_finalizer(owner, partial(calls.append, None), exitpriority=0)
    was_called_early = bool(calls)
    del owner
    return not was_called_early and len(calls) == 1


_register_finalizer = _select_api("multiprocessing.util:Finalize", _probe_finalizer, _register_exit_finalizer)


def register_process_finalizer(owner: object, callback: Callable[[], None]) -> None:
    """Calls `callback` when `owner` is collected, or at exit before multiprocessing terminates the daemon processes."""
    _register_finalizer(owner, callback, exitpriority=0)


def import_numba_cgutils() -> ModuleType:
    """Returns Numba's helpers for generating LLVM IR."""
    from numba.core import cgutils

    return cgutils


def get_numba_target() -> tuple[str, str]:
    """Returns the LLVM target triple and the comma-separated CPU features that Numba compiles for."""
    from numba.core.registry import cpu_target

    triple, _, features = cpu_target.target_context.codegen().magic_tuple()
    return triple, features
