"""The global average pooling and the channel gate of squeeze-and-excitation, forward and backward.

A mean or a logit is a node of one pixel, so its channel blocks are `TILE_PIXELS` vectors apart.
"""

import math
from typing import Any

from timm_hdarts.backends.compiler.layout import BN_FIELD_COUNT, SCALE, SHIFT
from timm_hdarts.backends.cpu.kernels.registry import TILE_PIXELS, jit_inline, register_kernel
from timm_hdarts.backends.cpu.simd import (
    LANES,
    dot,
    extract_lane,
    fill,
    fill4,
    fma,
    insert_lane,
    load,
    load4,
    store,
)


@jit_inline
def _compute_sigmoid(logits: Any) -> Any:
    gate = logits
    for lane in range(LANES):
        gate = insert_lane(gate, lane, 1 / (1 + math.exp(-extract_lane(logits, lane))))
    return gate


@register_kernel
def global_pool_forward(
    x_ptr: int, bn_ptr: int, block_count: int, block_stride: int, pixel_count: int, output_ptr: int
) -> None:
    """Computes the mean of each channel of the normalized input."""
    for block in range(block_count):
        scale = load(bn_ptr, block * BN_FIELD_COUNT + SCALE)
        shift = load(bn_ptr, block * BN_FIELD_COUNT + SHIFT)
        block_start = block * block_stride
        tile_sum = fill4(0)
        for index in range(block_start, block_start + pixel_count - 3, 4):
            tile_sum = tile_sum + fma(load4(x_ptr, index), scale, shift)
        total = dot(tile_sum, 1, fill(0))
        for index in range(block_start + pixel_count // 4 * 4, block_start + pixel_count):
            total = total + fma(load(x_ptr, index), scale, shift)
        store(output_ptr, block * TILE_PIXELS, total * (1 / pixel_count))


@register_kernel
def global_pool_backward(
    block_count: int, block_stride: int, pixel_count: int, grad_output_ptr: int, grad_input_ptr: int
) -> None:
    """Adds the gradient of the normalized input to `grad_input_ptr`."""
    for block in range(block_count):
        grad = load(grad_output_ptr, block * TILE_PIXELS) * (1 / pixel_count)
        for index in range(block * block_stride, block * block_stride + pixel_count, 4):
            store(grad_input_ptr, index, load4(grad_input_ptr, index) + grad)


@register_kernel
def channel_gate_forward(
    x_ptr: int, bn_ptr: int, block_count: int, block_stride: int, pixel_count: int, logits_ptr: int, output_ptr: int
) -> None:
    """Computes `normalized * sigmoid(logits)`."""
    for block in range(block_count):
        gate = _compute_sigmoid(load(logits_ptr, block * TILE_PIXELS))
        scale = load(bn_ptr, block * BN_FIELD_COUNT + SCALE) * gate
        shift = load(bn_ptr, block * BN_FIELD_COUNT + SHIFT) * gate
        for index in range(block * block_stride, block * block_stride + pixel_count, 4):
            store(output_ptr, index, fma(load4(x_ptr, index), scale, shift))


@register_kernel
def channel_gate_backward(
    x_ptr: int,
    bn_ptr: int,
    block_count: int,
    block_stride: int,
    pixel_count: int,
    logits_ptr: int,
    grad_output_ptr: int,
    grad_logits_ptr: int,
    grad_input_ptr: int,
    accumulate: int,
) -> None:
    """Writes the gradient of the logits, and writes or accumulates that of the normalized input."""
    for block in range(block_count):
        gate = _compute_sigmoid(load(logits_ptr, block * TILE_PIXELS))
        scale = load(bn_ptr, block * BN_FIELD_COUNT + SCALE)
        shift = load(bn_ptr, block * BN_FIELD_COUNT + SHIFT)
        grad_gate = fill(0)
        for index in range(block * block_stride, block * block_stride + pixel_count):
            grad = load(grad_output_ptr, index)
            grad_gate = fma(grad, fma(load(x_ptr, index), scale, shift), grad_gate)
            store(grad_input_ptr, index, fma(grad, gate, load(grad_input_ptr, index) if accumulate else fill(0)))
        store(grad_logits_ptr, block * TILE_PIXELS, grad_gate * gate * (1 - gate))
