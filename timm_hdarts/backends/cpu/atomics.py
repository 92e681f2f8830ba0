"""Atomic operations on int64 values for Numba, with which the workers share a queue of tasks."""

from typing import Any

from llvmlite import ir
from numba import types

from timm_hdarts.backends.cpu.simd import IS_X86, emit_pointer, emit_void_call, intrinsic

_INT64_TYPE, _INT64_BYTES = ir.IntType(64), 8


@intrinsic
def load_acquire(_: Any, address: Any, index: Any) -> Any:
    """Returns `address[index]`. Later loads see what the thread that stored the value had written before."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load_atomic(emit_pointer(builder, _INT64_TYPE, *arguments), "acquire", _INT64_BYTES)

    return types.int64(types.int64, types.int64), codegen


@intrinsic
def store_release(_: Any, address: Any, index: Any, value: Any) -> Any:
    """Sets `address[index]`, after all earlier stores of this thread."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store_atomic(arguments[2], emit_pointer(builder, _INT64_TYPE, *arguments[:2]), "release", _INT64_BYTES)

    return types.void(types.int64, types.int64, types.int64), codegen


@intrinsic
def compare_and_swap(_: Any, address: Any, index: Any, expected: Any, value: Any) -> Any:
    """Sets `address[index]` to `value` if it equals `expected`, and returns whether it did."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = emit_pointer(builder, _INT64_TYPE, *arguments[:2])
        return builder.extract_value(builder.cmpxchg(pointer, *arguments[2:], "acq_rel", "acquire"), 1)

    return types.boolean(*[types.int64] * 4), codegen


@intrinsic
def pause(_: Any) -> Any:
    """Hints that this thread spins, which frees the core's resources for its other hardware thread."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        if IS_X86:
            emit_void_call(builder, "llvm.x86.sse2.pause")

    return types.void(), codegen
