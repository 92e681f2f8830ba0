"""Guards: the conditions under which a traced graph still describes its model.

They are checked before each call, when the previous call has evicted the modules from the cache. Each check is
therefore one `map` over a flat list, and most are skipped while no dictionary has changed.
"""

import copy
from collections import deque
from collections.abc import Callable, Sequence
from operator import is_
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from timm_hdarts._compat import HOOK_ATTRIBUTES, SUBMODULES_ATTRIBUTE, create_tensor_check, get_dict_version
from timm_hdarts.errors import UnsupportedError

_MAX_TENSOR_CHECKS = 4  # one for each recent combination of `requires_grad` flags and inference mode


class _DictEntries:
    """Dictionary entries with their expected values. Parallel lists let `map` read them without a Python loop."""

    def __init__(self) -> None:
        self.expected: list[Any] = []
        self.dictionaries: list[dict[str, Any]] = []
        self._keys: list[str] = []
        self._indices: dict[tuple[int, str], int] = {}

    def add_entry(self, dictionary: dict[str, Any], key: str, expected: Any) -> int:
        index = self._indices.setdefault((id(dictionary), key), len(self._keys))
        if index == len(self._keys):
            self.dictionaries.append(dictionary)
            self._keys.append(key)
            self.expected.append(expected)
        return index

    def read_values(self) -> list[Any]:
        return list(map(dict.get, self.dictionaries, self._keys))


class Guards:
    """Everything that lowering has read from the modules. The graph is valid while `is_satisfied` returns True.

    Args:
        roots: The modules that contain every module that is lowered.

    Raises:
        UnsupportedError: If a hook or a patched `forward` must be called, which the fused kernels would skip.
    """

    def __init__(self, roots: Sequence[nn.Module]) -> None:
        self._constants, self._mutable_values = _DictEntries(), _DictEntries()
        self._identities, self._tensors = _DictEntries(), _DictEntries()
        self._predicates: dict[tuple[Callable[[Any], bool], nn.Module], bool] = {}
        self._tensor_checks: deque[Callable[..., bool]] = deque(maxlen=_MAX_TENSOR_CHECKS)
        self._modules = [module for root in roots for module in root.modules()]
        self._module_types = list(map(type, self._modules))
        self._empty_dicts: list[dict[Any, Any]] = []
        self._submodule_dicts: list[dict[str, Any]] = []
        for module in self._modules:
            if "forward" in vars(module) or any(map(vars(module).get, HOOK_ATTRIBUTES)):
                raise UnsupportedError(f"a {type(module).__name__} module has a hook or a patched forward")
        for attributes in map(vars, self._modules):
            for name in ("forward", *HOOK_ATTRIBUTES, SUBMODULES_ATTRIBUTE):
                self._identities.add_entry(attributes, name, attributes.get(name))
            self._empty_dicts += [attributes[name] for name in HOOK_ATTRIBUTES]
            submodules = attributes[SUBMODULES_ATTRIBUTE]
            (self._submodule_dicts if submodules else self._empty_dicts).append(submodules)
        self._submodules = self._list_submodules()
        self._versioned_dicts: list[dict[str, Any]] = []
        self._versions: list[object] | None = None

    def record_attribute(self, module: nn.Module, name: str) -> None:
        """Guards the current value of the attribute `name` of `module`."""
        attributes = vars(module)  # a reference to the module itself would keep its plan cache entry alive
        value = attributes.get(name)
        if isinstance(value, dict):  # `_parameters` or `_buffers`, whose entries are read again at each call
            self._identities.add_entry(attributes, name, value)
        else:
            expected = copy.deepcopy(value)
            (self._constants if expected is value else self._mutable_values).add_entry(attributes, name, expected)

    def record_tensor(self, tensors: dict[str, Any], name: str) -> int | None:
        """Guards the metadata of `tensors[name]`, and returns its index in `list_tensors`, or None if there is none."""
        if tensors.get(name) is None:
            self._identities.add_entry(tensors, name, None)
            return None
        return self._tensors.add_entry(tensors, name, _get_metadata(tensors[name]))

    def evaluate_predicate(self, predicate: Callable[[Any], bool], module: nn.Module) -> bool:
        """Returns and guards `predicate(module)`. The attributes that it reads may change without a new trace."""
        self._predicates[predicate, module] = result = predicate(module)
        return result

    def list_tensors(self) -> list[Tensor]:
        """Returns the graph's tensors: the parameters and buffers that the modules hold now."""
        return self._tensors.read_values()

    def is_satisfied(self) -> bool:
        return (
            self._check_dictionaries()
            and not any(self._empty_dicts)
            and list(map(type, self._modules)) == self._module_types
            and self._mutable_values.read_values() == self._mutable_values.expected
            and all(predicate(module) == result for (predicate, module), result in self._predicates.items())
            and self._check_tensors()
        )

    def _list_submodules(self) -> list[list[Any]]:
        return [list(submodules.items()) for submodules in self._submodule_dicts]

    def _check_dictionaries(self) -> bool:
        if not self._versioned_dicts:
            dictionaries = self._constants.dictionaries + self._identities.dictionaries + self._submodule_dicts
            self._versioned_dicts = list({id(dictionary): dictionary for dictionary in dictionaries}.values())
        versions = list(map(get_dict_version, self._versioned_dicts))
        if versions == self._versions:
            return True
        is_unchanged = (
            self._constants.read_values() == self._constants.expected
            and all(map(is_, self._identities.read_values(), self._identities.expected))
            and self._list_submodules() == self._submodules
        )
        if is_unchanged:
            self._versions = versions
        return is_unchanged

    def _check_tensors(self) -> bool:
        tensors = self.list_tensors()
        if any(check(*tensors) for check in tuple(self._tensor_checks)):
            return True
        if list(map(_get_metadata, tensors)) != self._tensors.expected:
            return False
        if all(map(_is_plain_tensor, tensors)):
            self._tensor_checks.appendleft(create_tensor_check(tensors))
        return True


class TrackedModule:
    """A proxy that adds a guard for each attribute that is read from `untracked`, by its own methods too."""

    def __init__(self, module: nn.Module, guards: Guards) -> None:
        self.untracked, self._guards = module, guards

    def __getattr__(self, name: str) -> Any:
        value = getattr(self.untracked, name)
        if isinstance(value, MethodType):
            return MethodType(value.__func__, self)
        if not isinstance(value, nn.Module):  # the guards cover all submodules of their roots
            self._guards.record_attribute(self.untracked, name)
        return value


def _is_plain_tensor(tensor: Tensor) -> bool:
    """Returns whether `tensor` is dense and of no subclass, so that the kernels can read its memory."""
    return type(tensor) in (nn.Parameter, Tensor) and tensor.layout == torch.strided


def is_kernel_input(tensor: Tensor, device: torch.device) -> bool:
    """Returns whether `tensor` is a plain float32 tensor on `device`."""
    return _is_plain_tensor(tensor) and tensor.dtype == torch.float32 and tensor.device == device


def _get_metadata(tensor: Tensor | None) -> object:
    if tensor is None or not _is_plain_tensor(tensor):
        return type(tensor)
    return tensor.shape, tensor.dtype, tensor.device, tensor.is_contiguous()
