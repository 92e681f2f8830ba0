"""Kernels that copy activations and parameters between layouts."""

import math

from timm_hdarts.backends.compiler.layout import BN_FIELD_COUNT, SCALE, SHIFT
from timm_hdarts.backends.cpu.kernels.registry import jit_inline, register_kernel
from timm_hdarts.backends.cpu.simd import (
    FLOAT_BYTES,
    LANES,
    VECTOR_BYTES,
    as_float32_ptr,
    as_int32_ptr,
    fill,
    fill4,
    fma,
    load,
    load4,
    load_transposed,
    maximum,
    store,
    store_strided,
    where_greater,
)

_CONVERSION_CHUNK_PIXELS = 64  # small enough that both layouts stay in the cache


@jit_inline
def _get_valid_range(origin: int, step: int, size: int, count: int) -> tuple[int, int]:
    """Returns the range of i below `count` for which `0 <= origin + i * step < size`."""
    start = min(count, max(0, -(origin // step)))
    return start, max(start, min(count, -((origin - size) // step)))


@register_kernel
def fill_zeros(output_ptr: int, vector_count: int) -> None:
    """Zeroes `vector_count` vectors."""
    for index in range(vector_count):
        store(output_ptr, index, fill(0))


@register_kernel
def gather_window(
    x_ptr: int,
    bn_ptr: int,
    block_count: int,
    block_stride: int,
    height: int,
    width: int,
    relu: int,
    top: int,
    left: int,
    row_step: int,
    column_step: int,
    window_ptr: int,
    window_block_stride: int,
    window_height: int,
    window_row_stride: int,
) -> None:
    """Writes `x[top::row_step, left::column_step]` after BatchNorm and an optional ReLU, with zeros out of bounds."""
    start_row, end_row = _get_valid_range(top, row_step, height, window_height)
    start_column, end_column = _get_valid_range(left, column_step, width, window_row_stride)
    lower_bound = fill(0 if relu else -math.inf)
    for block in range(block_count):
        scale, shift = load(bn_ptr, block * BN_FIELD_COUNT + SCALE), load(bn_ptr, block * BN_FIELD_COUNT + SHIFT)
        written_end = block * window_block_stride
        for row in range(start_row, end_row):
            x_index = block * block_stride + (top + row * row_step) * width + left + start_column * column_step
            window_index = block * window_block_stride + row * window_row_stride + start_column
            for index in range(written_end, window_index, 4):  # may overrun into pixels that are written next
                store(window_ptr, index, fill4(0))
            written_end = window_index + end_column - start_column
            while column_step == 1 and window_index + 4 <= written_end:
                store(window_ptr, window_index, maximum(lower_bound, fma(load4(x_ptr, x_index), scale, shift)))
                x_index, window_index = x_index + 4, window_index + 4
            for index in range(window_index, written_end):
                store(window_ptr, index, maximum(lower_bound, fma(load(x_ptr, x_index), scale, shift)))
                x_index += column_step
        for index in range(written_end, block * window_block_stride + window_height * window_row_stride):
            store(window_ptr, index, fill(0))


@register_kernel
def scatter_window_grad(
    x_ptr: int,
    bn_ptr: int,
    block_count: int,
    block_stride: int,
    height: int,
    width: int,
    relu: int,
    top: int,
    left: int,
    row_step: int,
    column_step: int,
    grad_window_ptr: int,
    window_block_stride: int,
    window_height: int,
    window_row_stride: int,
    grad_input_ptr: int,
    accumulate: int,
) -> None:
    """The backward pass of `gather_window`. It writes the gradient of the normalized input."""
    start_row, end_row = _get_valid_range(top, row_step, height, window_height)
    start_column, end_column = _get_valid_range(left, column_step, width, window_row_stride)
    for block in range(block_count):
        scale, shift = load(bn_ptr, block * BN_FIELD_COUNT + SCALE), load(bn_ptr, block * BN_FIELD_COUNT + SHIFT)
        for row in range(start_row, end_row):
            x_index = block * block_stride + (top + row * row_step) * width + left + start_column * column_step
            row_start = block * window_block_stride + row * window_row_stride
            for window_index in range(row_start + start_column, row_start + end_column):
                grad = load(grad_window_ptr, window_index)
                if relu:
                    grad = where_greater(fma(load(x_ptr, x_index), scale, shift), 0, grad, 0)
                store(grad_input_ptr, x_index, grad + load(grad_input_ptr, x_index) if accumulate else grad)
                x_index += column_step


@register_kernel
def pack_parameter(tensor_ptr: int, numel: int, indices_ptr: int, packed_ptr: int) -> None:
    """Computes `packed[indices] = tensor`."""
    for index in range(numel):
        as_float32_ptr(packed_ptr)[as_int32_ptr(indices_ptr)[index]] = as_float32_ptr(tensor_ptr)[index]


@register_kernel
def transpose_weights(
    weight_ptr: int,
    packed_ptr: int,
    channels: int,
    segment_count: int,
    segment_length: int,
    block_stride: int,
    input_stride: int,
) -> None:
    """Packs a 1x1 filter as one vector for each output block and padded input, for `segment_length >= LANES`.

    Padded lanes repeat the last channel, and padded inputs are not written.
    """
    row_bytes, padded_length = segment_count * segment_length * FLOAT_BYTES, -(-segment_length // LANES) * LANES
    for segment in range(segment_count):
        for start in range(0, segment_length, LANES):
            column = min(start, segment_length - LANES)  # the last tile overlaps the one before
            column_ptr = weight_ptr + (segment * segment_length + column) * FLOAT_BYTES
            input_ptr = packed_ptr + (segment * padded_length + column) * input_stride * VECTOR_BYTES
            for channel in range(0, channels, LANES):
                tile = load_transposed(column_ptr + channel * row_bytes, row_bytes, channels - 1 - channel)
                store_strided(input_ptr + channel // LANES * block_stride * VECTOR_BYTES, input_stride, tile)


@register_kernel
def unpack_parameter_grad(
    grad_ptr: int, numel: int, indices_ptr: int, packed_ptr: int, worker_count: int, worker_stride: int
) -> None:
    """The inverse of `pack_parameter`, summed over the workers' accumulators in a fixed order."""
    for worker in range(worker_count):
        packed = as_float32_ptr(packed_ptr + worker * worker_stride)
        for index in range(numel):
            value = packed[as_int32_ptr(indices_ptr)[index]]
            as_float32_ptr(grad_ptr)[index] = as_float32_ptr(grad_ptr)[index] + value if worker else value


@register_kernel
def convert_layout(
    blocked_ptr: int,
    block_stride: int,
    pixel_count: int,
    channels: int,
    channel_indices_ptr: int,
    tensor_ptr: int,
    channel_stride: int,
    pixel_stride: int,
    to_tensor: int,
) -> None:
    """Copies one image between the blocked layout and a PyTorch tensor, whose strides are in floats."""
    for start in range(0, pixel_count, _CONVERSION_CHUNK_PIXELS):
        for channel in range(channels):
            padded_channel = as_int32_ptr(channel_indices_ptr)[channel]
            block, lane = padded_channel // LANES, padded_channel % LANES
            blocked = as_float32_ptr(blocked_ptr + block * block_stride * VECTOR_BYTES + lane * FLOAT_BYTES)
            tensor = as_float32_ptr(tensor_ptr + channel * channel_stride * FLOAT_BYTES)
            for pixel in range(start, min(start + _CONVERSION_CHUNK_PIXELS, pixel_count)):
                if to_tensor:
                    tensor[pixel * pixel_stride] = blocked[pixel * LANES]
                else:
                    blocked[pixel * LANES] = tensor[pixel * pixel_stride]
