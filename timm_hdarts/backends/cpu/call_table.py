"""Compiles all kernels into one C function, which runs a range of rows of a table of calls."""

import functools
import hashlib
import inspect
import sys
from typing import Any

import numba
from llvmlite import ir
from numba import types

from timm_hdarts.backends.compiler import layout
from timm_hdarts.backends.cpu import atomics, microkernels, simd
from timm_hdarts.backends.cpu.kernels import (
    batch_norm,
    convolution,
    data_movement,
    pooling,
    registry,
    sparse_matmul,
    squeeze_excite,
)
from timm_hdarts.backends.cpu.simd import cgutils, intrinsic, prefetch, swap_float_mode

ARITIES = [len(inspect.signature(kernel.py_func).parameters) for kernel in registry.KERNELS]
MAX_ARGUMENTS = max(ARITIES)
_CALL_BYTES = (1 + 2 * MAX_ARGUMENTS) * 8
_PREFETCHED_CALL_BYTES = 320  # the row of most kernels
_KERNEL_MODULES = (batch_norm, convolution, data_movement, pooling, sparse_matmul, squeeze_excite)
_SIGNATURE = types.int64(*[types.int64] * 7)


@intrinsic
def _dispatch_call(typing_context: Any, call_ptr: Any, spaces_ptr: Any, image: Any, worker: Any) -> Any:
    """Resolves the arguments of one row of the call table, and calls the kernel that its opcode selects."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        call_ptr, spaces_ptr, image, worker = arguments
        int64 = image.type

        def load_entry(address: Any, index: Any) -> Any:
            return builder.load(builder.gep(builder.inttoptr(address, int64.as_pointer()), [index]))

        def resolve_argument(index: int) -> Any:
            row = builder.mul(load_entry(call_ptr, int64(1 + 2 * index)), int64(3))
            base, image_stride, worker_stride = (
                load_entry(spaces_ptr, builder.add(row, int64(column))) for column in range(3)
            )
            instance_offset = builder.add(builder.mul(image_stride, image), builder.mul(worker_stride, worker))
            return builder.add(builder.add(base, instance_offset), load_entry(call_ptr, int64(2 + 2 * index)))

        exit_block = builder.append_basic_block()
        switch = builder.switch(load_entry(call_ptr, int64(0)), exit_block)
        for opcode, (kernel, arity) in enumerate(zip(registry.KERNELS, ARITIES, strict=True)):
            case_block = builder.append_basic_block()
            switch.add_case(int64(opcode), case_block)
            builder.position_at_end(case_block)
            kernel_type = types.Dispatcher(kernel)
            kernel_signature = kernel_type.get_call_type(typing_context, (types.int64,) * arity, {})
            emit_call = context.get_function(kernel_type, kernel_signature)
            emit_call(builder, [resolve_argument(index) for index in range(arity)])
            cgutils.terminate(builder, exit_block)
        builder.position_at_end(exit_block)

    return types.void(*[types.int64] * 4), codegen


@intrinsic
def run_calls(_: Any, function_ptr: Any, arguments: Any) -> Any:
    """Calls the function from `compile_kernels` by its address, with a tuple of its arguments.

    A direct call would link the kernels into each caller, and LLVM would optimize them again for each.
    """

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        function_type = ir.FunctionType(values[0].type, [values[0].type] * len(_SIGNATURE.args))
        function = builder.inttoptr(values[0], function_type.as_pointer())
        return builder.call(function, cgutils.unpack_tuple(builder, values[1]))

    return types.int64(types.int64, types.UniTuple(types.int64, len(_SIGNATURE.args))), codegen


@functools.cache
def compute_source_hash() -> int:
    """Returns a hash of the imported code. Numba's disk cache checks one file, and the variables of a closure."""
    modules = (layout, simd, atomics, microkernels, registry, *_KERNEL_MODULES, sys.modules[__name__])
    kernel_names = [kernel.__name__ for kernel in registry.KERNELS]  # the opcodes depend on the import order
    sources = "".join([*map(inspect.getsource, modules), *kernel_names, str(simd.LANES)])
    return int(hashlib.sha256(sources.encode()).hexdigest()[:15], 16)


def compile_with_cache(decorator: Any, signature: Any, function: Any, **options: Any) -> Any:
    """Returns `function` compiled by Numba's `decorator` with `options`, from the disk cache if possible."""
    try:
        return decorator(signature, cache=True, **options)(function)
    except RuntimeError:  # no cache directory is writable, so each process compiles
        return decorator(signature, **options)(function)


@functools.cache
def compile_kernels() -> Any:
    """Returns the `numba.cfunc` for `run_calls`."""
    source_hash = compute_source_hash()

    def run_rows(calls_ptr: int, start: int, stop: int, step: int, spaces_ptr: int, image: int, worker: int) -> int:
        previous_mode = swap_float_mode(-1)
        for index in range(start, stop, step):
            for offset in range(0, _PREFETCHED_CALL_BYTES, 64):
                prefetch(calls_ptr + (index + step) * _CALL_BYTES + offset)
            _dispatch_call(calls_ptr + index * _CALL_BYTES, spaces_ptr, image, worker)
        swap_float_mode(previous_mode)
        return source_hash

    return compile_with_cache(numba.cfunc, _SIGNATURE, run_rows, error_model="numpy")
