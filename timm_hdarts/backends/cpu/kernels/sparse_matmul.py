"""The matrix product of a ReLU's output, which skips its zeros: about half of the multiplications.

A tile is one pixel and up to 12 output blocks. It visits the set bits of a mask, so it adds the same terms in the same
order as the dense product. Each multiplication loads its own weight vector, so the weights of a tile and a chunk of 64
inputs must fit in the L1 cache. With 16 lanes they do not, and a CPU that is not x86 has too few load ports.
"""

from typing import Any

from timm_hdarts.backends.cpu.kernels.convolution import get_prefetch_step, prefetch_next
from timm_hdarts.backends.cpu.kernels.registry import register_kernel
from timm_hdarts.backends.cpu.microkernels import create_matmul_tile_ops
from timm_hdarts.backends.cpu.simd import (
    IS_X86,
    LANES,
    VECTOR_BYTES,
    as_int64_ptr,
    count_trailing_zeros,
    get_positive_mask,
    load,
)

MIN_TILE_BLOCKS, MAX_TILE_BLOCKS = 5, 12  # fewer accumulators do not hide the latency of a multiply-add
CHUNK_INPUTS, MASK_BYTES = 64, 8
_CHUNK_BLOCKS = CHUNK_INPUTS // LANES


def compute_masks(
    a_ptr: int, a_block_stride: int, row_count: int, block_count: int, valid_masks_ptr: int, masks_ptr: int
) -> None:
    """Writes a [chunk][row] array of bit masks: the inputs that are set in `valid_masks_ptr`, and positive or NaN."""
    masks = as_int64_ptr(masks_ptr)
    for chunk in range(-(-block_count // _CHUNK_BLOCKS)):
        valid_mask = as_int64_ptr(valid_masks_ptr)[chunk]
        for row in range(row_count):
            mask = 0
            for index in range(_CHUNK_BLOCKS):
                block = min(chunk * _CHUNK_BLOCKS + index, block_count - 1)
                mask |= get_positive_mask(load(a_ptr, block * a_block_stride + row)) << index * LANES
            masks[chunk * row_count + row] = mask & valid_mask


def _create_sparse_matmul(tile_blocks: int) -> Any:
    zero_tile, load_tile, add_outer_product, store_tile = create_matmul_tile_ops(1, tile_blocks, 0)

    def sparse_matmul(
        a_ptr: int,
        a_block_stride: int,
        row_count: int,
        chunk_count: int,
        masks_ptr: int,
        b_ptr: int,
        output_ptr: int,
        output_block_stride: int,
        prefetch_a: int,
        prefetch_b: int,
        prefetch_bytes: int,
    ) -> None:
        """Computes `relu(a) @ b` for one tile of output blocks. `b_ptr` is an [input][block][lane] array."""
        prefetched, prefetch_step = 0, get_prefetch_step(prefetch_bytes, chunk_count * row_count)
        block_gap = (a_block_stride - 1) * LANES  # in floats
        for chunk in range(chunk_count):
            b_chunk_ptr = b_ptr + chunk * CHUNK_INPUTS * tile_blocks * VECTOR_BYTES
            for row in range(row_count):
                a_row_ptr = a_ptr + (chunk * _CHUNK_BLOCKS * a_block_stride + row) * VECTOR_BYTES
                output_tile_ptr = output_ptr + row * VECTOR_BYTES
                tile = load_tile(output_tile_ptr, output_block_stride) if chunk else zero_tile()
                mask = as_int64_ptr(masks_ptr)[chunk * row_count + row]
                while mask:
                    k = count_trailing_zeros(mask)
                    tile = add_outer_product(
                        a_row_ptr, k + k // LANES * block_gap, b_chunk_ptr, k * tile_blocks, 1, tile
                    )
                    mask &= mask - 1
                store_tile(output_tile_ptr, output_block_stride, tile)
                prefetched = prefetch_next(prefetch_a, prefetch_b, prefetch_bytes, prefetched, prefetch_step)

    return register_kernel(sparse_matmul)


SPARSE_MATMUL_KERNELS: dict[int, Any] = {}  # by the number of blocks in a tile
if IS_X86 and LANES == 8:
    compute_masks = register_kernel(compute_masks)
    SPARSE_MATMUL_KERNELS = {
        width: _create_sparse_matmul(width) for width in range(MIN_TILE_BLOCKS, MAX_TILE_BLOCKS + 1)
    }
