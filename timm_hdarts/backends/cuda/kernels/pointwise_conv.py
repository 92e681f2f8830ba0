"""BatchNorm, ReLU and a 1x1 convolution, as a matrix product. Weights are stored as [output channel][input channel].

BLOCK_M tiles the pixels, BLOCK_K the input channels and BLOCK_N the output channels, in both passes.
"""

import triton
import triton.language as tl

from timm_hdarts.backends.cuda.descriptors import PointwiseBackward, PointwiseForward
from timm_hdarts.backends.cuda.kernels.common import (
    BN_FIELD_COUNT,
    GRAD_OFFSET,
    GRAD_SLOPE,
    LANES,
    NULL_OFFSET,
    SCALE,
    SHIFT,
    apply_relu,
    get_block_offsets,
    get_channel_offsets,
    get_pointer,
    jit_kernel,
    load_descriptor,
    load_float32,
    load_sum_coefficient,
    store_moments,
)


@triton.jit
def _load_bn_field(
    param_ptr: tl.tensor,
    bn: tl.tensor,
    FIELD: tl.constexpr,
    channel: tl.tensor,
    channels: tl.tensor,
) -> tl.tensor:
    field_ptr = get_pointer(param_ptr, bn + FIELD) + get_channel_offsets(channel, BN_FIELD_COUNT)
    return load_float32(field_ptr, channel < channels)


@triton.jit
def _normalize(
    x: tl.tensor,
    param_ptr: tl.tensor,
    bn: tl.tensor,
    channel: tl.tensor,
    channels: tl.tensor,
) -> tl.tensor:
    scale = _load_bn_field(param_ptr, bn, SCALE, channel, channels)
    shift = _load_bn_field(param_ptr, bn, SHIFT, channel, channels)
    return x.to(tl.float32) * scale + shift


@jit_kernel
def pointwise_conv_forward_kernel(
    descriptor_ptr: tl.tensor,
    descriptor_stride: tl.tensor,
    activation_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    param_ptr: tl.tensor,
    workspace_ptr: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    APPLY_BN_RELU: tl.constexpr,
    DOT_PRECISION: tl.constexpr,
) -> None:
    """Computes one tile of the output, and its moments for the BatchNorm that follows."""
    task = PointwiseForward(*load_descriptor(descriptor_ptr, descriptor_stride, len(PointwiseForward._fields)))
    pixel_count, in_channels, out_channels = task.pixel_count, task.input_blocks * LANES, task.output_blocks * LANES
    pixel = get_block_offsets(tl.program_id(0), BLOCK_M)[:, None]
    out_channel = get_block_offsets(tl.program_id(1), BLOCK_N)[None, :]
    accumulator = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for k in range(tl.cdiv(in_channels, BLOCK_K)):
        in_channel = get_block_offsets(k, BLOCK_K)
        mask = (pixel < pixel_count) & (in_channel[None, :] < in_channels)
        x_ptr = get_pointer(activation_ptr, task.source)
        x = tl.load(
            x_ptr + (get_channel_offsets(in_channel[None, :], pixel_count) + pixel * LANES), mask=mask, other=0.0
        )
        if APPLY_BN_RELU:
            normalized = _normalize(x, param_ptr, task.source_bn, in_channel[None, :], in_channels)
            x = apply_relu(normalized, task.relu).to(x.dtype)
        weight_mask = (in_channel[:, None] < in_channels) & (out_channel < out_channels)
        matrix_ptr = get_pointer(weight_ptr, task.weight)
        weight = tl.load(matrix_ptr + (out_channel * in_channels + in_channel[:, None]), mask=weight_mask, other=0.0)
        accumulator = tl.dot(x, weight, accumulator, input_precision=DOT_PRECISION)
    output_ptr = get_pointer(activation_ptr, task.output)
    output_ptr += get_channel_offsets(out_channel, pixel_count) + pixel * LANES
    tl.store(output_ptr, accumulator, mask=(pixel < pixel_count) & (out_channel < out_channels))
    if task.moments != NULL_OFFSET:
        store_moments(workspace_ptr, task.moments, accumulator, out_channel, out_channels, pixel_count)


@jit_kernel
def pointwise_conv_backward_kernel(
    descriptor_ptr: tl.tensor,
    descriptor_stride: tl.tensor,
    activation_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    param_ptr: tl.tensor,
    workspace_ptr: tl.tensor,
    coefficient_ptr: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    APPLY_BN_RELU: tl.constexpr,
    DOT_PRECISION: tl.constexpr,
    PER_IMAGE: tl.constexpr,
    NEEDS_WEIGHT_GRAD: tl.constexpr,
) -> None:
    """Backpropagates through the output's BatchNorm to the normalized source and the weights, reading each once.

    A task covers at most `BLOCK_N` output channels.
    """
    task = PointwiseBackward(*load_descriptor(descriptor_ptr, descriptor_stride, len(PointwiseBackward._fields)))
    pixel_count, in_channels, out_channels = task.pixel_count, task.input_blocks * LANES, task.output_blocks * LANES
    in_channel, out_channel = get_block_offsets(tl.program_id(1), BLOCK_K)[None, :], tl.arange(0, BLOCK_N)
    weight_offsets = out_channel[:, None] * in_channels + in_channel
    weight_mask = (out_channel[:, None] < out_channels) & (in_channel < in_channels)
    weight = tl.load(get_pointer(weight_ptr, task.weight) + weight_offsets, mask=weight_mask, other=0.0)
    scale = _load_bn_field(param_ptr, task.output_bn, SCALE, out_channel[None, :], out_channels)
    slope = _load_bn_field(param_ptr, task.output_bn, GRAD_SLOPE, out_channel[None, :], out_channels)
    offset = _load_bn_field(param_ptr, task.output_bn, GRAD_OFFSET, out_channel[None, :], out_channels)
    grad_weight = tl.zeros((BLOCK_N, BLOCK_K), tl.float32)
    for tile in range(task.tiles_per_program):
        pixel = get_block_offsets(tl.program_id(0) * task.tiles_per_program + tile, BLOCK_M)[:, None]
        output_offsets = get_channel_offsets(out_channel[None, :], pixel_count) + pixel * LANES
        input_offsets = get_channel_offsets(in_channel, pixel_count) + pixel * LANES
        output_mask = (pixel < pixel_count) & (out_channel[None, :] < out_channels)
        input_mask = (pixel < pixel_count) & (in_channel < in_channels)
        grad_output = load_float32(get_pointer(grad_ptr, task.grad_output) + output_offsets, output_mask)
        pre_norm = load_float32(get_pointer(activation_ptr, task.output) + output_offsets, output_mask)
        if APPLY_BN_RELU or NEEDS_WEIGHT_GRAD:
            x = tl.load(get_pointer(activation_ptr, task.source) + input_offsets, mask=input_mask, other=0.0)
        grad_output *= load_sum_coefficient(
            coefficient_ptr, task.coefficient_index, pixel, pixel_count, task.image_pixels, PER_IMAGE
        )
        grad_pre_norm = tl.where(pixel < pixel_count, grad_output * scale + (pre_norm * slope + offset), 0.0)
        grad_pre_norm = grad_pre_norm.to(weight.dtype)
        grad_input = tl.dot(grad_pre_norm, weight, input_precision=DOT_PRECISION).to(weight.dtype)
        if APPLY_BN_RELU:
            activated = apply_relu(_normalize(x, param_ptr, task.source_bn, in_channel, in_channels), task.relu)
            grad_input = tl.where((task.relu != 0) & (activated <= 0), 0.0, grad_input)
            x = activated.to(weight.dtype)
        tl.store(get_pointer(grad_ptr, task.grad_input) + input_offsets, grad_input, mask=input_mask)
        if NEEDS_WEIGHT_GRAD:
            grad_weight = tl.dot(tl.trans(grad_pre_norm), x, grad_weight, input_precision=DOT_PRECISION)
    if NEEDS_WEIGHT_GRAD:
        sums_ptr = get_pointer(workspace_ptr, task.grad_weight + tl.program_id(0) * out_channels * task.input_blocks)
        tl.store(sums_ptr + weight_offsets, grad_weight, mask=weight_mask)
