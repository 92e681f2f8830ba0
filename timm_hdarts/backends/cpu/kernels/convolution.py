"""The compute-bound kernels: depthwise convolutions and matrix products.

They leave memory bandwidth unused, so each takes `(prefetch_a, prefetch_b, prefetch_bytes)`: two ranges that later
calls read. It prefetches an equal part of both after each tile.
"""

from typing import Any

from timm_hdarts.backends.cpu.kernels.registry import TILE_PIXELS, jit_inline, register_kernel
from timm_hdarts.backends.cpu.microkernels import create_matmul_tile_ops, create_row_convs
from timm_hdarts.backends.cpu.simd import (
    FLOAT_BYTES,
    LANES,
    VECTOR_BYTES,
    as_int32_ptr,
    fill8,
    load8,
    prefetch,
    store,
)

_CACHE_LINE_BYTES = 64
_TAP_ENTRY_BYTES = 8


@jit_inline
def get_prefetch_step(prefetch_bytes: int, tile_count: int) -> int:
    return -(-prefetch_bytes // (tile_count * _CACHE_LINE_BYTES)) * _CACHE_LINE_BYTES


@jit_inline
def prefetch_next(prefetch_a: int, prefetch_b: int, prefetch_bytes: int, prefetched: int, prefetch_step: int) -> int:
    end = min(prefetched + prefetch_step, prefetch_bytes)
    while prefetched < end:
        prefetch(prefetch_a + prefetched)
        prefetch(prefetch_b + prefetched)
        prefetched += _CACHE_LINE_BYTES
    return prefetched


def _create_depthwise_conv(run_length: int, tap_spacing: int, is_weight_grad: bool) -> Any:
    convolve_row = create_row_convs(run_length, tap_spacing, TILE_PIXELS)[is_weight_grad]

    def depthwise_conv(
        x_ptr: int,
        block_stride: int,
        row_stride: int,
        block_count: int,
        height: int,
        width: int,
        taps_ptr: int,
        tap_ranges_ptr: int,
        weight_ptr: int,
        weight_block_stride: int,
        output_ptr: int,
        output_block_stride: int,
        output_row_stride: int,
        accumulate: int,
        prefetch_a: int,
        prefetch_b: int,
        prefetch_bytes: int,
    ) -> None:
        """Convolves a padded input, or adds the weight gradient to `weight_ptr`.

        `taps_ptr` lists int32 (input offset, weight index) pairs, for any filter shape. `tap_ranges_ptr` has a (start,
        stop) pair for each row, outside which the taps read only padding. For the weight gradient, `accumulate` is set
        and `output_ptr` is the output gradient, which must be zero past the end of each row.
        """
        tap_ranges, tile_count = as_int32_ptr(tap_ranges_ptr), block_count * height * -(-width // TILE_PIXELS)
        prefetched, prefetch_step = 0, get_prefetch_step(prefetch_bytes, tile_count)
        for block in range(block_count):
            filter_ptr = weight_ptr + block * weight_block_stride * VECTOR_BYTES
            for row in range(height):
                start_ptr = taps_ptr + _TAP_ENTRY_BYTES * tap_ranges[2 * row]
                stop_ptr = taps_ptr + _TAP_ENTRY_BYTES * tap_ranges[2 * row + 1]
                for column in range(0, width, TILE_PIXELS):
                    tile_ptr = x_ptr + (block * block_stride + row * row_stride + column) * VECTOR_BYTES
                    output_index = block * output_block_stride + row * output_row_stride + column
                    tile, run_ptr = load8(output_ptr, output_index) if accumulate else fill8(0), start_ptr
                    while run_ptr < stop_ptr:
                        tile = convolve_row(tile_ptr, filter_ptr, run_ptr, tile)
                        run_ptr += run_length * _TAP_ENTRY_BYTES
                    if not is_weight_grad:
                        store(output_ptr, output_index, tile)
                    prefetched = prefetch_next(prefetch_a, prefetch_b, prefetch_bytes, prefetched, prefetch_step)

    return register_kernel(depthwise_conv)


# By the length and spacing of the runs of taps along a row. The last kernel accepts any taps.
DEPTHWISE_CONV_KERNELS, DEPTHWISE_GRAD_WEIGHT_KERNELS = (
    {run: _create_depthwise_conv(*run, is_weight_grad) for run in ((5, 1), (5, 2), (3, 1), (3, 2), (1, 1))}
    for is_weight_grad in (False, True)
)


def _create_matmul(reduce_pixels: bool, tile_blocks: int) -> Any:
    """Returns a kernel for `output[block][i] (+)= sum_k a(i, k) * b[block][k]`, where `a` holds activations.

    k covers `segment_count` ranges of `segment_length`. Ranges of channels are padded to whole blocks. The output
    skips `output_gap` vectors after each `output_width` values of i, which must be a whole number of tiles.

    Args:
        reduce_pixels: If False, i is a pixel and k a channel, which is a 1x1 convolution. If True, i is a channel and
            k a pixel, which is its weight gradient.
        tile_blocks: The number of output blocks in a tile.
    """
    tile_rows = TILE_PIXELS if tile_blocks == 1 or LANES == 16 else 4  # a CPU with 16 lanes has 32 registers
    a_row_stride, a_k_stride = (1, LANES) if reduce_pixels else (LANES, 1)
    zero_tile, load_tile, add_outer_product, store_tile = create_matmul_tile_ops(tile_rows, tile_blocks, a_row_stride)

    def matmul(
        a_ptr: int,
        a_block_stride: int,
        row_count: int,
        segment_count: int,
        segment_length: int,
        b_ptr: int,
        b_block_stride: int,
        block_count: int,
        output_ptr: int,
        output_block_stride: int,
        accumulate: int,
        output_width: int,
        output_gap: int,
        prefetch_a: int,
        prefetch_b: int,
        prefetch_bytes: int,
    ) -> None:
        full_blocks, remainder = (0, segment_length) if reduce_pixels else divmod(segment_length, LANES)
        tile_count = block_count // tile_blocks * -(-row_count // tile_rows)
        prefetched, prefetch_step = 0, get_prefetch_step(prefetch_bytes, tile_count)
        for block in range(0, block_count, tile_blocks):
            output_tile_ptr, gap_row = output_ptr + block * output_block_stride * VECTOR_BYTES, output_width
            for row in range(0, row_count, tile_rows):
                if row == gap_row:
                    output_tile_ptr, gap_row = output_tile_ptr + output_gap * VECTOR_BYTES, gap_row + output_width
                if reduce_pixels:
                    a_tile_ptr = a_ptr + (row // LANES * a_block_stride * VECTOR_BYTES + row % LANES * FLOAT_BYTES)
                else:
                    a_tile_ptr = a_ptr + row * VECTOR_BYTES
                b_tile_ptr = b_ptr + block * b_block_stride * VECTOR_BYTES
                tile = load_tile(output_tile_ptr, output_block_stride) if accumulate else zero_tile()
                for _ in range(segment_count):
                    for _ in range(full_blocks):
                        for k in range(LANES):
                            tile = add_outer_product(a_tile_ptr, k * a_k_stride, b_tile_ptr, k, b_block_stride, tile)
                        a_tile_ptr += a_block_stride * VECTOR_BYTES
                        b_tile_ptr += LANES * VECTOR_BYTES
                    if remainder:
                        for k in range(remainder):
                            tile = add_outer_product(a_tile_ptr, k * a_k_stride, b_tile_ptr, k, b_block_stride, tile)
                        a_tile_ptr += a_block_stride * VECTOR_BYTES
                        b_tile_ptr += LANES * VECTOR_BYTES
                store_tile(output_tile_ptr, output_block_stride, tile)
                output_tile_ptr += tile_rows * VECTOR_BYTES
                prefetched = prefetch_next(prefetch_a, prefetch_b, prefetch_bytes, prefetched, prefetch_step)

    return register_kernel(matmul)


# By the number of blocks in a tile. Three blocks fill the 16 registers of AVX2.
POINTWISE_CONV_KERNELS, POINTWISE_GRAD_WEIGHT_KERNELS = (
    {tile_blocks: _create_matmul(reduce_pixels, tile_blocks) for tile_blocks in (1, 2, 3)}
    for reduce_pixels in (False, True)
)
PREFETCHING_KERNELS = {
    *DEPTHWISE_CONV_KERNELS.values(),
    *DEPTHWISE_GRAD_WEIGHT_KERNELS.values(),
    *POINTWISE_CONV_KERNELS.values(),
    *POINTWISE_GRAD_WEIGHT_KERNELS.values(),
}
