"""Describes a user's function by its code and the values that it reads, so that runs can tell two functions apart."""

import dis
import functools
import hashlib
import inspect
import math
import pickle
import re
import site
import sys
import sysconfig
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from timm_hdarts.errors import InputError

_LIBRARY_DIRECTORIES = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
_VARIABLE_OPCODES = ("LOAD_GLOBAL", "LOAD_DEREF")
_ATTRIBUTE_OPCODES = ("LOAD_ATTR", "LOAD_METHOD")
_MAX_DEPTH = 100  # of nested values


class DescribedFunction:
    """Keeps the description that `function` has now, for several runs, although a call may change what it reads."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.description = describe_function(function)

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)


def describe_function(function: Any) -> dict[str, Any]:
    """Returns the stored form of a callable, which is the same in every process that defines it alike.

    Args:
        function: A function, a lambda, a partial, a bound method or a callable object.

    Returns:
        Its `name`, the `digest` of its source if it has any, and its `values`: the code, the defaults and the variables
        of a function, or the parts of another callable. A number is stored as such, and any other value as a digest.
    """
    if isinstance(function, DescribedFunction):
        return function.description
    description: dict[str, Any] = {
        "name": getattr(function, "__qualname__", None) or re.sub(r" at 0x\w+", "", repr(function))
    }
    with suppress(OSError, TypeError):  # a function that was typed at a prompt has no source
        description["digest"] = _compute_digest(inspect.getsource(function))
    visited: dict[int, tuple[Any, str]] = {}
    values = {
        name: value if type(value) in (bool, int, float) and math.isfinite(value) else _digest_value(value, visited)
        for name, value in _list_parts(function).items()
    }
    return description | {"values": values}


def _compute_digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]


def _digest_value(value: Any, visited: dict[int, tuple[Any, str]], depth: int = 0) -> str:
    """`visited` maps the ID of each value that was reached to the value, which keeps the ID unique, and its digest."""
    if value is None or type(value) in (bool, int, float, complex, str, bytes):
        return _compute_digest(repr(value))
    if id(value) in visited:
        return visited[id(value)][1]
    if depth > _MAX_DEPTH:
        raise InputError(f"architecture_loss reads values that are nested more than {_MAX_DEPTH} levels deep")
    visited[id(value)] = (value, "cycle")
    if isinstance(value, set | frozenset):  # their order differs between processes
        digests = sorted(_digest_value(item, visited, depth + 1) for item in value)
    elif type(value) in (list, tuple):
        digests = [_digest_value(item, visited, depth + 1) for item in value]
    else:
        digests = [f"{name}={_digest_value(part, visited, depth + 1)}" for name, part in _list_parts(value).items()]
    digest = _compute_digest(f"{type(value).__name__} {digests}")
    visited[id(value)] = (value, digest)
    return digest


def _list_parts(value: Any) -> dict[str, Any]:
    """Returns, by name, the values that determine how `value` behaves."""
    match value:
        case FunctionType():
            return _list_function_parts(value)
        case MethodType():
            return {"function": value.__func__, "self": value.__self__}
        case functools.partial():
            return {"function": value.func, "arguments": value.args, **value.keywords}
        case staticmethod() | classmethod():
            return {"function": value.__func__}
        case property():
            return {"function": value.fget}
        case torch.jit.ScriptFunction():
            return {"code": value.code}
        case CodeType():
            return {"bytecode": value.co_code, "constants": value.co_consts, "names": value.co_names}
        case ModuleType():
            return {"name": value.__name__}
        case type():
            return _list_class_parts(value)
        case torch.device():  # it may change when a run resumes
            return {}
        case torch.Tensor():
            content = value.detach().cpu().to_dense().reshape(-1).contiguous().view(torch.uint8).numpy().tobytes()
            return {"dtype": str(value.dtype), "shape": tuple(value.shape), "content": content}
        case np.ndarray() if not value.dtype.hasobject:
            return {"dtype": str(value.dtype), "shape": value.shape, "content": value.tobytes()}
        case Mapping() if _is_library_module(type(value).__module__):
            return {"items": list(value.items())}
    return {"class": type(value), "state": _read_object_state(value)}


def _list_function_parts(function: FunctionType) -> dict[str, Any]:
    code = function.__code__
    is_library_code = code.co_filename.startswith(_LIBRARY_DIRECTORIES)
    if is_library_code and hasattr(function, "__wrapped__"):
        return {"function": function.__wrapped__}  # the decorator's own state may be a compiler's
    variables = {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the variable is not yet assigned
            variables[name] = cell.cell_contents
    if is_library_code:  # its globals hold caches, and its code follows the version
        parts: dict[str, Any] = {"code": code.co_qualname}
    else:
        parts = {"code": _read_code(function)}
        variables = function.__globals__ | variables
    if function.__defaults__ or function.__kwdefaults__:
        parts["defaults"] = (function.__defaults__, function.__kwdefaults__)
    for name, *attributes in sorted(_iterate_references(code)):
        if name in variables:
            path, value = _resolve_attributes(name, variables[name], attributes)
            parts[f"{path} (variable)" if path in ("code", "defaults") else path] = value
    return parts


def _read_code(function: FunctionType) -> str | CodeType:
    """Prefers the source, because bytecode differs between Python versions. A lambda's source is its whole line."""
    if function.__code__.co_name != "<lambda>":
        with suppress(OSError):
            return inspect.getsource(function.__code__)
    return function.__code__


def _iterate_references(code: CodeType) -> Iterator[list[str]]:
    """Yields each variable that `code` loads, with the attributes that it then reads: `args.weight`, not all `args`."""
    reference: list[str] = []
    for instruction in dis.get_instructions(code):
        if reference and instruction.opname in _ATTRIBUTE_OPCODES:
            reference.append(instruction.argval)
            continue
        if reference:
            yield reference
        reference = [instruction.argval] if instruction.opname in _VARIABLE_OPCODES else []
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_references(constant)


def _resolve_attributes(path: str, value: Any, attributes: list[str]) -> tuple[str, Any]:
    """Follows `attributes` as far as they exist. A builtin method, such as a dict's `get`, stands for its object."""
    if isinstance(value, ModuleType) and _is_library_module(value.__name__):
        return path, value  # its state, such as that of `random`, differs between processes
    for attribute in attributes:
        if not hasattr(value, attribute) or inspect.isbuiltin(getattr(value, attribute)):
            break
        path += f".{attribute}"
        value = getattr(value, attribute)
    return path, value


def _list_class_parts(kind: type) -> dict[str, Any]:
    if _is_library_module(kind.__module__):
        return {"name": kind.__qualname__}
    members = {
        name: member
        for name, member in vars(kind).items()
        if name == "__call__" or not (name.startswith("__") or name == "_abc_impl")
    }
    return {"bases": kind.__bases__, **members}


def _is_library_module(name: str) -> bool:
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    return name in sys.builtin_module_names or file.startswith(_LIBRARY_DIRECTORIES)


def _read_object_state(value: Any) -> Any:
    """Returns what pickle would store, or None for a resource such as a file, a lock or a TensorBoard writer."""
    if _is_library_module(type(value).__module__) and not isinstance(value, torch.nn.Module):
        try:
            pickle.dumps(value)
        except TypeError:
            return None
        except Exception:  # such as for a local function, which `_digest_value` can describe
            pass
    try:
        reduced = value.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
    except Exception:  # a class may forbid pickling with any error
        return getattr(value, "__dict__", None)
    if isinstance(reduced, str):
        return reduced, getattr(value, "__wrapped__", None)  # such as for functools.cache
    return [list(part) if isinstance(part, Iterator) else part for part in reduced[1:]]
