"""The reductions of BatchNorm, and the coefficients with which the other kernels apply it."""

import triton.language as tl

from timm_hdarts.backends.cuda.descriptors import BatchNormBackward, BatchNormForward, GradReduction
from timm_hdarts.backends.cuda.kernels.common import (
    BIAS,
    BN_FIELD_COUNT,
    GRAD_COEFFICIENT,
    GRAD_DOT,
    GRAD_OFFSET,
    GRAD_SLOPE,
    GRAD_SUM,
    GRAD_SUM_FIELD_COUNT,
    INVERSE_STD,
    LANES,
    MEAN,
    NULL_OFFSET,
    SCALE,
    SHIFT,
    WEIGHT,
    get_block_offsets,
    get_channel_block_ptr,
    get_lane_offsets,
    get_partial_sums_ptr,
    jit_kernel,
    load_bn_coefficient,
    load_descriptor,
    load_float32,
    load_sum_coefficient,
    store_partial_sum,
)


@jit_kernel
def finalize_batch_norm_kernel(
    descriptor_ptr: tl.tensor,
    descriptor_stride: tl.tensor,
    param_ptr: tl.tensor,
    workspace_ptr: tl.tensor,
    state_ptr: tl.tensor,
    BLOCK_M: tl.constexpr,
) -> None:
    """Computes the forward coefficients. With `moments` it uses batch statistics, and updates the running ones."""
    task = BatchNormForward(*load_descriptor(descriptor_ptr, descriptor_stride, len(BatchNormForward._fields)))
    channels, pixel_count, pixels_per_program = task.channels, task.pixel_count, task.pixels_per_program
    channel = tl.program_id(1) * LANES + get_lane_offsets()
    mean = load_float32(state_ptr + task.running_mean + channel, channel < channels)
    variance = tl.load(state_ptr + task.running_var + channel, mask=channel < channels, other=1.0)
    momentum, eps = tl.load(state_ptr + task.momentum_and_eps), tl.load(state_ptr + task.momentum_and_eps + 1)
    weight, bias = load_bn_coefficient(param_ptr, task.bn, WEIGHT), load_bn_coefficient(param_ptr, task.bn, BIAS)
    if task.moments != NULL_OFFSET:
        program_count = tl.cdiv(pixel_count, pixels_per_program)
        moments_ptr = get_channel_block_ptr(workspace_ptr, task.moments, 2 * program_count)
        pivot = tl.load(moments_ptr)
        shifted_sums, square_sums = tl.zeros((BLOCK_M, LANES), tl.float32), tl.zeros((BLOCK_M, LANES), tl.float32)
        for chunk in range(tl.cdiv(program_count, BLOCK_M)):
            program = get_block_offsets(chunk, BLOCK_M)[:, None]
            valid_count = tl.maximum(tl.minimum(pixel_count - program * pixels_per_program, pixels_per_program), 0)
            deviation = load_float32(moments_ptr + 2 * program * LANES, program < program_count) - pivot
            shifted_sums += valid_count * deviation
            program_square_sum = load_float32(moments_ptr + (2 * program + 1) * LANES, program < program_count)
            square_sums += program_square_sum + valid_count * deviation * deviation
        shifted_mean = tl.sum(shifted_sums, 0)[None, :] / pixel_count
        batch_var = tl.sum(square_sums, 0)[None, :] / pixel_count - shifted_mean * shifted_mean
        batch_var = tl.maximum(batch_var, 0.0, tl.PropagateNan.ALL)
        tl.debug_barrier()  # every warp has read the previous running statistics
        running_mean_ptr = state_ptr + task.running_mean + channel
        tl.store(running_mean_ptr, mean + momentum * (pivot + shifted_mean - mean), mask=channel < channels)
        unbiased_var = batch_var * pixel_count / (pixel_count - 1)
        running_var_ptr = state_ptr + task.running_var + channel
        tl.store(running_var_ptr, variance + momentum * (unbiased_var - variance), mask=channel < channels)
        mean, variance = pivot + shifted_mean, batch_var
    inverse_std = tl.where(channel < channels, 1 / tl.sqrt_rn(variance + eps), 0.0)
    bn_ptr = get_channel_block_ptr(param_ptr, task.bn, BN_FIELD_COUNT)
    tl.store(bn_ptr + SCALE * LANES, weight * inverse_std)
    tl.store(bn_ptr + SHIFT * LANES, bias - mean * weight * inverse_std)
    tl.store(bn_ptr + MEAN * LANES, mean)
    tl.store(bn_ptr + INVERSE_STD * LANES, inverse_std)


@jit_kernel
def reduce_grad_kernel(
    descriptor_ptr: tl.tensor,
    descriptor_stride: tl.tensor,
    activation_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    param_ptr: tl.tensor,
    workspace_ptr: tl.tensor,
    coefficient_ptr: tl.tensor,
    BLOCK_M: tl.constexpr,
    PER_IMAGE: tl.constexpr,
) -> None:
    """Computes the partial sums over a gradient that its BatchNorm and its sum coefficient need."""
    task = GradReduction(*load_descriptor(descriptor_ptr, descriptor_stride, len(GradReduction._fields)))
    pixel_count = task.pixel_count
    scale = load_bn_coefficient(param_ptr, task.source_bn, SCALE)
    shift = load_bn_coefficient(param_ptr, task.source_bn, SHIFT)
    mean = load_bn_coefficient(param_ptr, task.source_bn, MEAN)
    zeros = tl.zeros((BLOCK_M, LANES), tl.float32)
    grad_sum, grad_dot, grad_coefficient = zeros, zeros, zeros
    for tile in range(task.tiles_per_program):
        pixel = get_block_offsets(tl.program_id(0) * task.tiles_per_program + tile, BLOCK_M)[:, None]
        grad_output_ptr = get_channel_block_ptr(grad_ptr, task.grad_output, pixel_count)
        grad_output = load_float32(grad_output_ptr + pixel * LANES, pixel < pixel_count)
        x_ptr = get_channel_block_ptr(activation_ptr, task.source, pixel_count)
        pre_norm = load_float32(x_ptr + pixel * LANES, pixel < pixel_count)
        grad_coefficient += grad_output * (pre_norm * scale + shift)
        grad_output *= load_sum_coefficient(
            coefficient_ptr, task.coefficient_index, pixel, pixel_count, task.image_pixels, PER_IMAGE
        )
        grad_sum += grad_output
        grad_dot += grad_output * (pre_norm - mean)
    sums_ptr = get_partial_sums_ptr(workspace_ptr, task.grad_sums, GRAD_SUM_FIELD_COUNT)
    store_partial_sum(sums_ptr, GRAD_SUM, grad_sum)
    store_partial_sum(sums_ptr, GRAD_DOT, grad_dot)
    store_partial_sum(sums_ptr, GRAD_COEFFICIENT, grad_coefficient)


@jit_kernel
def finalize_batch_norm_backward_kernel(
    descriptor_ptr: tl.tensor,
    descriptor_stride: tl.tensor,
    param_ptr: tl.tensor,
    workspace_ptr: tl.tensor,
    BLOCK_M: tl.constexpr,
) -> None:
    """Computes the backward coefficients, and the gradients of the weight and bias."""
    task = BatchNormBackward(*load_descriptor(descriptor_ptr, descriptor_stride, len(BatchNormBackward._fields)))
    program_count = task.program_count
    scale, mean = load_bn_coefficient(param_ptr, task.bn, SCALE), load_bn_coefficient(param_ptr, task.bn, MEAN)
    inverse_std = load_bn_coefficient(param_ptr, task.bn, INVERSE_STD)
    grad_sums, grad_dots = tl.zeros((BLOCK_M, LANES), tl.float32), tl.zeros((BLOCK_M, LANES), tl.float32)
    for chunk in range(tl.cdiv(program_count, BLOCK_M)):
        program = get_block_offsets(chunk, BLOCK_M)[:, None]
        sums_ptr = get_channel_block_ptr(workspace_ptr, task.grad_sums, GRAD_SUM_FIELD_COUNT * program_count)
        sums_ptr += GRAD_SUM_FIELD_COUNT * program * LANES
        grad_sums += load_float32(sums_ptr + GRAD_SUM * LANES, program < program_count)
        grad_dots += load_float32(sums_ptr + GRAD_DOT * LANES, program < program_count)
    grad_bias, grad_weight = tl.sum(grad_sums, 0)[None, :], tl.sum(grad_dots, 0)[None, :] * inverse_std
    tl.store(get_channel_block_ptr(workspace_ptr, task.grad_parameters, 2), grad_weight)
    tl.store(get_channel_block_ptr(workspace_ptr, task.grad_parameters + 1, 2), grad_bias)
    if task.use_batch_stats != 0:
        slope = -scale * grad_weight * inverse_std / task.pixel_count
        tl.store(get_channel_block_ptr(param_ptr, task.bn + GRAD_SLOPE, BN_FIELD_COUNT), slope)
        offset_ptr = get_channel_block_ptr(param_ptr, task.bn + GRAD_OFFSET, BN_FIELD_COUNT)
        tl.store(offset_ptr, -scale * grad_bias / task.pixel_count - slope * mean)
