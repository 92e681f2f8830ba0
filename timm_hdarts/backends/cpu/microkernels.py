"""The unrolled innermost steps of the convolutions, ordered so that every live value fits in a register."""

from typing import Any

from llvmlite import ir
from numba import types

from timm_hdarts.backends.cpu.simd import (
    FLOAT_BYTES,
    INT32_TYPE,
    VECTOR_TYPE,
    Tile,
    cgutils,
    emit_multiply_add,
    emit_pointer,
    emit_splat,
    intrinsic,
)


def _extract_vectors(builder: Any, tile: Any, vector_count: int) -> list[Any]:
    return [builder.extract_value(tile, index) for index in range(vector_count)]


def _emit_vector_load(builder: Any, address: Any, *indices: Any) -> Any:
    return builder.load(emit_pointer(builder, VECTOR_TYPE, address, *indices), align=FLOAT_BYTES)


def create_row_convs(tap_count: int, tap_spacing: int, tile_pixels: int) -> tuple[Any, Any]:
    """Returns two intrinsics for a run of taps in one row, which load each input pixel only once.

    Both take `(x_ptr, weight_ptr, taps_ptr, tile)` and return the tile. The first adds the convolution to the tile. For
    the second the tile is the output gradient, and it adds the weight gradient to `weight_ptr`.

    Args:
        tap_count: The number of taps in the run.
        tap_spacing: The distance between the taps, in pixels.
        tile_pixels: The number of output pixels in the tile.
    """

    def create_intrinsic(is_weight_grad: bool) -> Any:
        def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            x_ptr, weight_ptr, taps_ptr, tile = arguments

            def load_tap_entry(index: int) -> Any:
                return builder.load(emit_pointer(builder, INT32_TYPE, taps_ptr, INT32_TYPE(index)))

            weight_ptrs = [
                emit_pointer(builder, VECTOR_TYPE, weight_ptr, load_tap_entry(2 * tap + 1)) for tap in range(tap_count)
            ]
            weights = [builder.load(pointer, align=FLOAT_BYTES) for pointer in weight_ptrs]
            start, pixels = load_tap_entry(0), _extract_vectors(builder, tile, tile_pixels)
            for offset in range(tile_pixels + (tap_count - 1) * tap_spacing):
                value = _emit_vector_load(builder, x_ptr, start, INT32_TYPE(offset))
                for tap in range(tap_count):
                    if not 0 <= (pixel := offset - tap * tap_spacing) < tile_pixels:
                        continue
                    if is_weight_grad:
                        weights[tap] = emit_multiply_add(builder, value, pixels[pixel], weights[tap])
                    else:
                        pixels[pixel] = emit_multiply_add(builder, value, weights[tap], pixels[pixel])
            if is_weight_grad:
                for pointer, weight in zip(weight_ptrs, weights, strict=True):
                    builder.store(weight, pointer, align=FLOAT_BYTES)
            return cgutils.pack_array(builder, pixels)

        @intrinsic
        def convolve_row(_: Any, x_ptr: Any, weight_ptr: Any, taps_ptr: Any, tile: Any) -> Any:
            return tile(types.int64, types.int64, types.int64, tile), codegen

        return convolve_row

    return create_intrinsic(False), create_intrinsic(True)


def create_matmul_tile_ops(tile_rows: int, tile_blocks: int, a_row_stride: int) -> tuple[Any, Any, Any, Any]:
    """Returns the intrinsics that zero, load, update and store the accumulator tile of a matrix product `a @ b`.

    Args:
        tile_rows: The number of rows in the tile.
        tile_blocks: The number of channel blocks in the tile.
        a_row_stride: The distance between the rows of `a`, in floats.
    """
    tile_type, int64 = Tile(tile_rows * tile_blocks), types.int64

    def emit_tile_pointers(builder: Any, address: Any, block_stride: Any) -> list[Any]:
        block_offsets = [builder.mul(block_stride, block_stride.type(block)) for block in range(tile_blocks)]
        return [
            emit_pointer(builder, VECTOR_TYPE, address, block_offset, INT32_TYPE(row))
            for block_offset in block_offsets
            for row in range(tile_rows)
        ]

    @intrinsic
    def zero_tile(_: Any) -> Any:
        return tile_type(), lambda context, builder, signature, arguments: context.get_constant_null(tile_type)

    @intrinsic
    def load_tile(_: Any, address: Any, block_stride: Any) -> Any:
        def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            pointers = emit_tile_pointers(builder, *arguments)
            return cgutils.pack_array(builder, [builder.load(pointer, align=FLOAT_BYTES) for pointer in pointers])

        return tile_type(int64, int64), codegen

    @intrinsic
    def add_outer_product(_: Any, a_ptr: Any, a_index: Any, b_ptr: Any, b_index: Any, b_stride: Any, tile: Any) -> Any:
        """Adds the float `a[a_index + i * a_row_stride]` times `b[b_index + j * b_stride]` to row i of block j."""

        def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            a_ptr, a_index, b_ptr, b_index, b_stride, tile = arguments
            sums = _extract_vectors(builder, tile, tile_type.vector_count)
            b_vectors = [
                _emit_vector_load(builder, b_ptr, builder.mul(b_stride, b_stride.type(block)), b_index)
                for block in range(tile_blocks)
            ]
            for row in range(tile_rows):
                a_pointer = emit_pointer(builder, ir.FloatType(), a_ptr, a_index, INT32_TYPE(row * a_row_stride))
                a_vector = emit_splat(builder, builder.load(a_pointer))
                for block, b_vector in enumerate(b_vectors):
                    index = block * tile_rows + row
                    sums[index] = emit_multiply_add(builder, a_vector, b_vector, sums[index])
            return cgutils.pack_array(builder, sums)

        return tile_type(*[int64] * 5, tile_type), codegen

    @intrinsic
    def store_tile(_: Any, address: Any, block_stride: Any, tile: Any) -> Any:
        def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            vectors = _extract_vectors(builder, arguments[2], tile_type.vector_count)
            for pointer, vector in zip(emit_tile_pointers(builder, *arguments[:2]), vectors, strict=True):
                builder.store(vector, pointer, align=FLOAT_BYTES)

        return types.void(int64, int64, tile_type), codegen

    return zero_tile, load_tile, add_outer_product, store_tile
