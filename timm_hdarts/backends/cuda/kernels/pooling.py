"""3x3 pooling, forward and backward."""

import triton
import triton.language as tl

from timm_hdarts.backends.cuda.descriptors import PoolBackward, PoolForward
from timm_hdarts.backends.cuda.kernels.common import (
    GRAD_OFFSET,
    GRAD_SLOPE,
    LANES,
    NULL_OFFSET,
    SCALE,
    SHIFT,
    get_channel_block_ptr,
    get_lane_offsets,
    get_pixel_coordinates,
    get_pixel_offsets,
    jit_kernel,
    load_bn_coefficient,
    load_descriptor,
    load_float32,
    load_sum_coefficient,
    store_moments,
)


@triton.jit
def _count_valid_taps(center: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Returns how many of the three rows or columns around `center` are in bounds."""
    return 1 + (center > 0).to(tl.int32) + (center + 1 < size).to(tl.int32)


@jit_kernel
def pool_forward_kernel(
    descriptor_ptr: tl.tensor,
    descriptor_stride: tl.tensor,
    activation_ptr: tl.tensor,
    param_ptr: tl.tensor,
    workspace_ptr: tl.tensor,
    BLOCK_M: tl.constexpr,
    STRIDE: tl.constexpr,
    IS_MAX: tl.constexpr,
) -> None:
    """Pools the normalized source. `argmax` records the first of equal maxima, as in PyTorch."""
    task = PoolForward(*load_descriptor(descriptor_ptr, descriptor_stride, len(PoolForward._fields)))
    batch_size, height, width = task.batch_size, task.height, task.width
    out_height, out_width = tl.cdiv(height, STRIDE), tl.cdiv(width, STRIDE)
    output_pixels = batch_size * out_height * out_width
    x_ptr = get_channel_block_ptr(activation_ptr, task.source, batch_size * height * width)
    pixel, image, row, column = get_pixel_coordinates(out_height, out_width, BLOCK_M)
    scale = load_bn_coefficient(param_ptr, task.source_bn, SCALE)
    shift = load_bn_coefficient(param_ptr, task.source_bn, SHIFT)
    argmax = tl.zeros((BLOCK_M, LANES), tl.float32)
    output = argmax + (float("-inf") if IS_MAX else 0.0)
    for tap in tl.static_range(9):
        tap_row, tap_column = row * STRIDE + tap // 3 - 1, column * STRIDE + tap % 3 - 1
        offsets, mask = get_pixel_offsets(image, tap_row, tap_column, batch_size, height, width)
        value = load_float32(x_ptr + offsets, mask) * scale + shift
        if IS_MAX:
            value = tl.where(mask, value, float("-inf"))
            argmax = tl.where(value > output, tap + 0.0, argmax)
            output = tl.maximum(output, value, tl.PropagateNan.ALL)
        else:
            output += tl.where(mask, value, 0.0)
    if IS_MAX:
        argmax_ptr = get_channel_block_ptr(activation_ptr, task.argmax, output_pixels)
        tl.store(argmax_ptr + pixel * LANES, argmax, mask=pixel < output_pixels)
    else:
        output /= _count_valid_taps(row * STRIDE, height) * _count_valid_taps(column * STRIDE, width)
    output_ptr = get_channel_block_ptr(activation_ptr, task.output, output_pixels)
    tl.store(output_ptr + pixel * LANES, output, mask=pixel < output_pixels)
    if task.moments != NULL_OFFSET:
        channel = tl.program_id(1) * LANES + get_lane_offsets()
        store_moments(workspace_ptr, task.moments, output, channel, tl.num_programs(1) * LANES, output_pixels)


@jit_kernel
def pool_backward_kernel(
    descriptor_ptr: tl.tensor,
    descriptor_stride: tl.tensor,
    activation_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    param_ptr: tl.tensor,
    coefficient_ptr: tl.tensor,
    BLOCK_M: tl.constexpr,
    STRIDE: tl.constexpr,
    IS_MAX: tl.constexpr,
    USE_BATCH_STATS: tl.constexpr,
    PER_IMAGE: tl.constexpr,
) -> None:
    """Backpropagates through the output's BatchNorm and the pooling. Each source pixel gathers from its outputs."""
    task = PoolBackward(*load_descriptor(descriptor_ptr, descriptor_stride, len(PoolBackward._fields)))
    batch_size, height, width = task.batch_size, task.height, task.width
    out_height, out_width = tl.cdiv(height, STRIDE), tl.cdiv(width, STRIDE)
    output_pixels, input_pixels = batch_size * out_height * out_width, batch_size * height * width
    pixel, image, row, column = get_pixel_coordinates(height, width, BLOCK_M)
    scale = load_bn_coefficient(param_ptr, task.output_bn, SCALE)
    scale *= load_sum_coefficient(
        coefficient_ptr, task.coefficient_index, pixel, input_pixels, height * width, PER_IMAGE
    )
    slope = load_bn_coefficient(param_ptr, task.output_bn, GRAD_SLOPE)
    grad_offset = load_bn_coefficient(param_ptr, task.output_bn, GRAD_OFFSET)
    grad_input = tl.zeros((BLOCK_M, LANES), tl.float32)
    for tap in tl.static_range(9):
        center_row, center_column = row + 1 - tap // 3, column + 1 - tap % 3
        out_row, out_column = center_row // STRIDE, center_column // STRIDE
        offsets, mask = get_pixel_offsets(image, out_row, out_column, batch_size, out_height, out_width)
        mask &= (center_row % STRIDE == 0) & (center_column % STRIDE == 0)
        grad = load_float32(get_channel_block_ptr(grad_ptr, task.grad_output, output_pixels) + offsets, mask) * scale
        if USE_BATCH_STATS:
            output_ptr = get_channel_block_ptr(activation_ptr, task.output, output_pixels)
            grad += load_float32(output_ptr + offsets, mask) * slope + grad_offset
        if IS_MAX:
            argmax_ptr = get_channel_block_ptr(activation_ptr, task.argmax, output_pixels)
            grad_input += tl.where(tl.load(argmax_ptr + offsets, mask=mask, other=-1.0) == tap, grad, 0.0)
        else:
            tap_count = _count_valid_taps(center_row, height) * _count_valid_taps(center_column, width)
            grad_input += tl.where(mask, grad * (1.0 / tap_count), 0.0)
    grad_input_ptr = get_channel_block_ptr(grad_ptr, task.grad_input, input_pixels)
    tl.store(grad_input_ptr + pixel * LANES, grad_input, mask=pixel < input_pixels)
