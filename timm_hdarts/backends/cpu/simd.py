"""Vector registers for Numba.

A vector holds `LANES` channels of one pixel, and a tile is several vectors in registers. Arithmetic broadcasts a
scalar or a single vector over a tile. LLVM lowers the generic vectors to the instruction set of the CPU. Addresses are
int64 values, and loads and stores index them in vectors.
"""

import operator
import os
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.extending import models, overload, register_model

from timm_hdarts._compat import get_numba_target, import_numba_cgutils
from timm_hdarts.errors import InputError

cgutils = import_numba_cgutils()
intrinsic: Any = extending.intrinsic  # Numba's annotation ignores that callers omit the typing context

_TARGET_TRIPLE, _CPU_FEATURES = get_numba_target()
IS_X86 = _TARGET_TRIPLE.startswith("x86")
_FLUSH_DENORMALS = 0x8040  # the FTZ and DAZ bits of x86's MXCSR register


def _get_lane_count() -> int:
    lanes = os.environ.get("HDARTS_LANES") or ("16" if "+avx512f" in _CPU_FEATURES else "8")
    if lanes not in ("8", "16"):
        raise InputError(f"HDARTS_LANES must be 8 or 16, not {lanes!r}")
    return int(lanes)


LANES = _get_lane_count()
FLOAT_BYTES = 4
VECTOR_BYTES = LANES * FLOAT_BYTES

VECTOR_TYPE = ir.VectorType(ir.FloatType(), LANES)
INT32_TYPE = ir.IntType(32)


class Tile(types.Type):
    """The Numba type of `vector_count` vectors."""

    def __init__(self, vector_count: int) -> None:
        self.vector_count = vector_count
        super().__init__(f"Tile{vector_count}x{LANES}")


@register_model(Tile)
class _TileModel(models.PrimitiveModel):
    def __init__(self, manager: Any, tile: Tile) -> None:
        super().__init__(manager, tile, ir.ArrayType(VECTOR_TYPE, tile.vector_count))


def emit_pointer(builder: Any, element: Any, address: Any, *indices: Any) -> Any:
    """Emits a pointer to the `element` at `address`, advanced by the sum of `indices`."""
    result = builder.inttoptr(address, element.as_pointer())
    for index in indices:
        result = builder.gep(result, [index])
    return result


def emit_splat(builder: Any, scalar: Any) -> Any:
    """Emits a vector with `scalar` in every lane."""
    first_lane = builder.insert_element(VECTOR_TYPE(ir.Undefined), scalar, INT32_TYPE(0))
    return builder.shuffle_vector(first_lane, first_lane, ir.VectorType(INT32_TYPE, LANES)([0] * LANES))


def _unpack_vectors(context: Any, builder: Any, value: Any, numba_type: Any, vector_count: int) -> list[Any]:
    if not isinstance(numba_type, Tile):
        return [emit_splat(builder, context.cast(builder, value, numba_type, types.float32))] * vector_count
    return [builder.extract_value(value, index % numba_type.vector_count) for index in range(vector_count)]


def emit_multiply_add(builder: Any, left: Any, right: Any, addend: Any) -> Any:
    """Emits the vector `left * right + addend`."""
    signature = ir.FunctionType(VECTOR_TYPE, [VECTOR_TYPE] * 3)
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.fmuladd.v{LANES}f32")
    return builder.call(function, [left, right, addend])


def _create_load(vector_count: int) -> Any:
    @intrinsic
    def load(_: Any, address: Any, index: Any) -> Any:
        def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            pointers = [
                emit_pointer(builder, VECTOR_TYPE, *arguments, INT32_TYPE(step)) for step in range(vector_count)
            ]
            return cgutils.pack_array(builder, [builder.load(pointer, align=FLOAT_BYTES) for pointer in pointers])

        return Tile(vector_count)(types.int64, types.int64), codegen

    return load


def _create_fill(vector_count: int) -> Any:
    @intrinsic
    def fill(_: Any, scalar: Any) -> Any:
        def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return cgutils.pack_array(builder, _unpack_vectors(context, builder, arguments[0], scalar, vector_count))

        return Tile(vector_count)(scalar), codegen

    return fill


load, load4, load8 = _create_load(1), _create_load(4), _create_load(8)
fill, fill4, fill8 = _create_fill(1), _create_fill(4), _create_fill(8)


@intrinsic
def load_transposed(_: Any, address: Any, row_bytes: Any, last_row: Any) -> Any:
    """Returns the columns of a square matrix of `LANES` floats a side. Rows after `last_row` repeat that row."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address, row_bytes, last_row = arguments
        vectors = []
        for row in map(last_row.type, range(LANES)):
            offset = builder.mul(builder.select(builder.icmp_signed("<", row, last_row), row, last_row), row_bytes)
            vectors.append(
                builder.load(emit_pointer(builder, VECTOR_TYPE, builder.add(address, offset)), align=FLOAT_BYTES)
            )
        for bit in (1 << shift for shift in range(LANES.bit_length() - 1)):  # swaps this bit of the row and the column
            masks = [
                ir.VectorType(INT32_TYPE, LANES)(
                    [bool(lane & bit) * LANES + (lane & ~bit | half) for lane in range(LANES)]
                )
                for half in (0, bit)
            ]
            vectors = [
                builder.shuffle_vector(vectors[row & ~bit], vectors[row | bit], masks[bool(row & bit)])
                for row in range(LANES)
            ]
        return cgutils.pack_array(builder, vectors)

    return Tile(LANES)(types.int64, types.int64, types.int64), codegen


@intrinsic
def store_strided(_: Any, address: Any, stride: Any, tile: Any) -> Any:
    """Stores the vectors of `tile` from `address` on, `stride` vectors apart."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address, stride, vectors = arguments
        for step in range(tile.vector_count):
            pointer = emit_pointer(builder, VECTOR_TYPE, address, builder.mul(stride, stride.type(step)))
            builder.store(builder.extract_value(vectors, step), pointer, align=FLOAT_BYTES)

    return types.void(types.int64, types.int64, tile), codegen


@intrinsic
def store(_: Any, address: Any, index: Any, tile: Any) -> Any:
    """Stores `tile` at `address`, starting `index` vectors after it."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        for step, vector in enumerate(_unpack_vectors(context, builder, arguments[2], tile, tile.vector_count)):
            builder.store(
                vector, emit_pointer(builder, VECTOR_TYPE, *arguments[:2], INT32_TYPE(step)), align=FLOAT_BYTES
            )

    return types.void(types.int64, types.int64, tile), codegen


def _create_lanewise_op(numba_types: tuple[Any, ...], operation: Callable[..., Any]) -> Any:
    vector_count = max(numba_type.vector_count for numba_type in numba_types if isinstance(numba_type, Tile))

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        operands = [
            _unpack_vectors(context, builder, *pair, vector_count) for pair in zip(arguments, numba_types, strict=True)
        ]
        return cgutils.pack_array(builder, [operation(builder, *vectors) for vectors in zip(*operands, strict=True)])

    return Tile(vector_count)(*numba_types), codegen


@intrinsic
def fma(_: Any, left: Any, right: Any, addend: Any) -> Any:
    """Returns `left * right + addend`."""
    return _create_lanewise_op((left, right, addend), emit_multiply_add)


@intrinsic
def where_greater(_: Any, left: Any, right: Any, if_true: Any, if_false: Any) -> Any:
    """Returns `if_true` in the lanes where `left > right`, and `if_false` in the others."""

    def emit_select(builder: Any, left: Any, right: Any, if_true: Any, if_false: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", left, right), if_true, if_false)

    return _create_lanewise_op((left, right, if_true, if_false), emit_select)


@intrinsic
def maximum(_: Any, left: Any, right: Any) -> Any:
    """Returns the lane-wise maximum, which is NaN if `right` is NaN."""
    return _create_lanewise_op(
        (left, right), lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b)
    )


@intrinsic
def dot(_: Any, left: Any, right: Any, addend: Any) -> Any:
    """Returns the vector `addend` plus the sum of the vectors of the tile `left * right`."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        left_vectors, right_vectors = (
            _unpack_vectors(context, builder, arguments[side], (left, right)[side], left.vector_count)
            for side in (0, 1)
        )
        # Two dependency chains hide the latency of each multiply-add.
        chains = [builder.fmul(left_vectors[0], right_vectors[0]), builder.extract_value(arguments[2], 0)]
        for index in range(1, left.vector_count):
            chains[index % 2] = emit_multiply_add(builder, left_vectors[index], right_vectors[index], chains[index % 2])
        return cgutils.pack_array(builder, [builder.fadd(*chains)])

    return Tile(1)(left, right, addend), codegen


@intrinsic
def extract_lane(_: Any, vector: Any, index: Any) -> Any:
    """Returns the float in lane `index` of `vector`."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.extract_element(builder.extract_value(arguments[0], 0), arguments[1])

    return types.float32(vector, types.int64), codegen


@intrinsic
def insert_lane(_: Any, vector: Any, index: Any, scalar: Any) -> Any:
    """Returns `vector` with `scalar` in lane `index`."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        result = builder.insert_element(builder.extract_value(arguments[0], 0), arguments[2], arguments[1])
        return cgutils.pack_array(builder, [result])

    return vector(vector, types.int64, types.float32), codegen


@intrinsic
def get_positive_mask(_: Any, vector: Any) -> Any:
    """Returns an integer with one bit for each lane of `vector`, which is set if that lane is positive or NaN."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        lanes = builder.fcmp_unordered(">", builder.extract_value(arguments[0], 0), VECTOR_TYPE(None))
        return builder.zext(builder.bitcast(lanes, ir.IntType(LANES)), ir.IntType(64))

    return types.int64(vector), codegen


@intrinsic
def count_trailing_zeros(_: Any, value: Any) -> Any:
    """Returns the index of the lowest set bit of `value`, which must not be 0."""
    return types.int64(types.int64), lambda context, builder, signature, arguments: builder.cttz(
        arguments[0], cgutils.true_bit
    )


def emit_void_call(builder: Any, name: str, *arguments: Any) -> None:
    """Emits a call of the LLVM intrinsic `name`, which returns nothing."""
    signature = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """Prefetches `address` into the L2 cache. It is a hint, so an invalid address is safe."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        read_access, l2_locality, data_cache = INT32_TYPE(0), INT32_TYPE(2), INT32_TYPE(1)
        emit_void_call(
            builder,
            "llvm.prefetch.p0",
            emit_pointer(builder, ir.IntType(8), arguments[0]),
            read_access,
            l2_locality,
            data_cache,
        )

    return types.void(types.int64), codegen


@intrinsic
def swap_float_mode(_: Any, mode: Any) -> Any:
    """Sets this thread's floating-point mode and returns the previous one. `mode=-1` flushes denormals to zero.

    x86 is slow on denormals (below 1e-38), and the unused values past the end of a row tend to become denormal.
    """

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if not IS_X86:
            return arguments[0]
        mxcsr_ptr = cgutils.alloca_once(builder, INT32_TYPE)
        emit_void_call(builder, "llvm.x86.sse.stmxcsr", builder.bitcast(mxcsr_ptr, cgutils.voidptr_t))
        previous_mode, should_flush = builder.load(mxcsr_ptr), builder.icmp_signed("<", arguments[0], INT32_TYPE(0))
        builder.store(
            builder.select(should_flush, builder.or_(previous_mode, INT32_TYPE(_FLUSH_DENORMALS)), arguments[0]),
            mxcsr_ptr,
        )
        emit_void_call(builder, "llvm.x86.sse.ldmxcsr", builder.bitcast(mxcsr_ptr, cgutils.voidptr_t))
        return previous_mode

    return types.int32(types.int32), codegen


def _overload_operator(symbol: Any, instruction: str) -> None:
    @intrinsic
    def apply_operator(_: Any, left: Any, right: Any) -> Any:
        return _create_lanewise_op((left, right), lambda builder, a, b: getattr(builder, instruction)(a, b))

    @overload(symbol)
    def select_implementation(left, right):  # type: ignore[no-untyped-def]  # Numba compares annotations with the lambda's
        if isinstance(left, Tile) or isinstance(right, Tile):
            return lambda left, right: apply_operator(left, right)
        return None


for _symbol, _instruction in ((operator.add, "fadd"), (operator.sub, "fsub"), (operator.mul, "fmul")):
    _overload_operator(_symbol, _instruction)


def _create_pointer_cast(element: Any) -> Any:
    @intrinsic
    def cast_address(_: Any, address: Any) -> Any:
        def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return emit_pointer(builder, context.get_value_type(element), arguments[0])

        return types.CPointer(element)(types.int64), codegen

    return cast_address


as_float32_ptr, as_float64_ptr = map(_create_pointer_cast, (types.float32, types.float64))
as_int32_ptr, as_int64_ptr = map(_create_pointer_cast, (types.int32, types.int64))
