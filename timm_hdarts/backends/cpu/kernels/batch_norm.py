"""BatchNorm and weighted sums, forward and backward.

A worker's `sums_ptr` is a float64 [block][2][lane] array. It holds each channel's sums of x and x * x in the forward
pass, and of grad and grad * (x - mean) in the backward pass.
"""

import math
from typing import Any

import numba

from timm_hdarts.backends.compiler.layout import (
    BIAS,
    BN_FIELD_COUNT,
    GRAD_OFFSET,
    GRAD_SLOPE,
    INVERSE_STD,
    MEAN,
    SCALE,
    SHIFT,
    WEIGHT,
)
from timm_hdarts.backends.cpu.kernels.registry import jit_inline, register_kernel
from timm_hdarts.backends.cpu.simd import (
    FLOAT_BYTES,
    LANES,
    VECTOR_BYTES,
    as_float32_ptr,
    as_float64_ptr,
    dot,
    extract_lane,
    fill,
    fill4,
    fma,
    load,
    load4,
    store,
)

TERMS_PER_CALL = 4  # memory serves four read streams nearly twice as fast as one
SUMS_BYTES_PER_BLOCK = 2 * LANES * 8


@jit_inline
def _load_weighted_affine(bn_ptr: int, block: int, coefficient_ptr: int) -> Any:
    coefficient = as_float32_ptr(coefficient_ptr)[0]
    scale, shift = load(bn_ptr, block * BN_FIELD_COUNT + SCALE), load(bn_ptr, block * BN_FIELD_COUNT + SHIFT)
    return scale * coefficient, shift * coefficient


@register_kernel
def weighted_sum(
    a_ptr: int,
    a_bn_ptr: int,
    a_coefficient_ptr: int,
    b_ptr: int,
    b_bn_ptr: int,
    b_coefficient_ptr: int,
    c_ptr: int,
    c_bn_ptr: int,
    c_coefficient_ptr: int,
    d_ptr: int,
    d_bn_ptr: int,
    d_coefficient_ptr: int,
    block_count: int,
    block_stride: int,
    pixel_count: int,
    output_ptr: int,
    accumulate: int,
) -> None:
    """Computes the sum of `coefficient * normalized` over the terms a, b, c and d."""
    for block in range(block_count):
        a_scale, a_shift = _load_weighted_affine(a_bn_ptr, block, a_coefficient_ptr)
        b_scale, b_shift = _load_weighted_affine(b_bn_ptr, block, b_coefficient_ptr)
        c_scale, c_shift = _load_weighted_affine(c_bn_ptr, block, c_coefficient_ptr)
        d_scale, d_shift = _load_weighted_affine(d_bn_ptr, block, d_coefficient_ptr)
        shift = a_shift + b_shift + c_shift + d_shift
        for index in range(block * block_stride, block * block_stride + pixel_count, 4):
            total = fma(load4(b_ptr, index), b_scale, fma(load4(a_ptr, index), a_scale, shift))
            total = fma(load4(d_ptr, index), d_scale, fma(load4(c_ptr, index), c_scale, total))
            store(output_ptr, index, total + load4(output_ptr, index) if accumulate else total)


@register_kernel
def accumulate_moments(x_ptr: int, block_count: int, block_stride: int, pixel_count: int, sums_ptr: int) -> None:
    """Adds each channel's sum and sum of squares to `sums_ptr`."""
    sums = as_float64_ptr(sums_ptr)
    for block in range(block_count):
        block_start = block * block_stride
        # Subtracting one of the values preserves precision when the mean is much larger than the standard deviation.
        pivot = load(x_ptr, block_start + pixel_count // 2)
        tile_sum, tile_square_sum = fill4(0), fill4(0)
        for index in range(block_start, block_start + pixel_count - 3, 4):
            tile = load4(x_ptr, index) - pivot
            tile_sum, tile_square_sum = tile_sum + tile, fma(tile, tile, tile_square_sum)
        shifted_sum, square_sum = dot(tile_sum, 1, fill(0)), dot(tile_square_sum, 1, fill(0))
        for index in range(block_start + pixel_count // 4 * 4, block_start + pixel_count):
            value = load(x_ptr, index) - pivot
            shifted_sum, square_sum = shifted_sum + value, fma(value, value, square_sum)
        for lane in range(LANES):
            center, deviation = numba.float64(extract_lane(pivot, lane)), numba.float64(extract_lane(shifted_sum, lane))
            square_correction = center * (2 * deviation + pixel_count * center)
            sums[2 * block * LANES + lane] += deviation + pixel_count * center
            sums[(2 * block + 1) * LANES + lane] += extract_lane(square_sum, lane) + square_correction


@jit_inline
def _store_grad_sums(
    bn_ptr: int,
    block: int,
    coefficient_ptr: int,
    sums_ptr: int,
    grad_coefficient_ptr: int,
    grad_sum: Any,
    grad_dot: Any,
) -> None:
    scale, shift = load(bn_ptr, block * BN_FIELD_COUNT + SCALE), load(bn_ptr, block * BN_FIELD_COUNT + SHIFT)
    mean = load(bn_ptr, block * BN_FIELD_COUNT + MEAN)
    if sums_ptr:
        sums, coefficient = as_float64_ptr(sums_ptr), as_float32_ptr(coefficient_ptr)[0]
        for lane in range(LANES):
            sums[2 * block * LANES + lane] += coefficient * extract_lane(grad_sum, lane)
            sums[(2 * block + 1) * LANES + lane] += coefficient * extract_lane(grad_dot, lane)
    if grad_coefficient_ptr:
        channel_grads, grad_coefficient = fma(grad_dot, scale, grad_sum * fma(mean, scale, shift)), 0.0
        for lane in range(LANES):
            grad_coefficient += extract_lane(channel_grads, lane)
        as_float32_ptr(grad_coefficient_ptr)[0] += grad_coefficient


@register_kernel
def accumulate_grad_sums(
    a_ptr: int,
    a_bn_ptr: int,
    a_coefficient_ptr: int,
    a_sums_ptr: int,
    a_grad_coefficient_ptr: int,
    b_ptr: int,
    b_bn_ptr: int,
    b_coefficient_ptr: int,
    b_sums_ptr: int,
    b_grad_coefficient_ptr: int,
    c_ptr: int,
    c_bn_ptr: int,
    c_coefficient_ptr: int,
    c_sums_ptr: int,
    c_grad_coefficient_ptr: int,
    d_ptr: int,
    d_bn_ptr: int,
    d_coefficient_ptr: int,
    d_sums_ptr: int,
    d_grad_coefficient_ptr: int,
    block_count: int,
    block_stride: int,
    pixel_count: int,
    grad_output_ptr: int,
) -> None:
    """Reduces the gradient of a weighted sum to each term's BatchNorm sums and coefficient gradient, both optional."""
    for block in range(block_count):
        mean_index = block * BN_FIELD_COUNT + MEAN
        a_mean, b_mean = load(a_bn_ptr, mean_index), load(b_bn_ptr, mean_index)
        c_mean, d_mean = load(c_bn_ptr, mean_index), load(d_bn_ptr, mean_index)
        grad_sum, a_dot, b_dot, c_dot, d_dot = fill(0), fill(0), fill(0), fill(0), fill(0)
        for index in range(block * block_stride, block * block_stride + pixel_count):
            grad = load(grad_output_ptr, index)
            a_dot = fma(grad, load(a_ptr, index) - a_mean, a_dot)
            b_dot = fma(grad, load(b_ptr, index) - b_mean, b_dot)
            c_dot = fma(grad, load(c_ptr, index) - c_mean, c_dot)
            d_dot = fma(grad, load(d_ptr, index) - d_mean, d_dot)
            grad_sum = grad_sum + grad
        _store_grad_sums(a_bn_ptr, block, a_coefficient_ptr, a_sums_ptr, a_grad_coefficient_ptr, grad_sum, a_dot)
        _store_grad_sums(b_bn_ptr, block, b_coefficient_ptr, b_sums_ptr, b_grad_coefficient_ptr, grad_sum, b_dot)
        _store_grad_sums(c_bn_ptr, block, c_coefficient_ptr, c_sums_ptr, c_grad_coefficient_ptr, grad_sum, c_dot)
        _store_grad_sums(d_bn_ptr, block, d_coefficient_ptr, d_sums_ptr, d_grad_coefficient_ptr, grad_sum, d_dot)


@register_kernel
def accumulate_term_grad_sums(
    x_ptr: int,
    bn_ptr: int,
    coefficient_ptr: int,
    sums_ptr: int,
    grad_coefficient_ptr: int,
    block_count: int,
    block_stride: int,
    pixel_count: int,
    grad_output_ptr: int,
) -> None:
    """`accumulate_grad_sums` for a single term, with four pixels in place of four terms to hide the latency."""
    for block in range(block_count):
        mean, block_start = load(bn_ptr, block * BN_FIELD_COUNT + MEAN), block * block_stride
        tile_sum, tile_dot = fill4(0), fill4(0)
        for index in range(block_start, block_start + pixel_count - 3, 4):
            tile = load4(grad_output_ptr, index)
            tile_sum, tile_dot = tile_sum + tile, fma(tile, load4(x_ptr, index) - mean, tile_dot)
        grad_sum, grad_dot = dot(tile_sum, 1, fill(0)), dot(tile_dot, 1, fill(0))
        for index in range(block_start + pixel_count // 4 * 4, block_start + pixel_count):
            grad = load(grad_output_ptr, index)
            grad_sum, grad_dot = grad_sum + grad, fma(grad, load(x_ptr, index) - mean, grad_dot)
        _store_grad_sums(bn_ptr, block, coefficient_ptr, sums_ptr, grad_coefficient_ptr, grad_sum, grad_dot)


@register_kernel
def batch_norm_backward(
    x_ptr: int,
    bn_ptr: int,
    block_count: int,
    block_stride: int,
    pixel_count: int,
    coefficient_ptr: int,
    grad_output_ptr: int,
    grad_input_ptr: int,
) -> None:
    """Computes the gradient of x from that of `coefficient * normalized`."""
    for block in range(block_count):
        fields_ptr = bn_ptr + block * BN_FIELD_COUNT * VECTOR_BYTES
        scale, mean = load(fields_ptr, SCALE) * as_float32_ptr(coefficient_ptr)[0], load(fields_ptr, MEAN)
        slope, offset = load(fields_ptr, GRAD_SLOPE), load(fields_ptr, GRAD_OFFSET)
        for index in range(block * block_stride, block * block_stride + pixel_count, 4):
            grad_input = fma(load4(grad_output_ptr, index), scale, fma(load4(x_ptr, index) - mean, slope, offset))
            store(grad_input_ptr, index, grad_input)


@jit_inline
def _reduce_worker_sums(sums_ptr: int, worker_count: int, worker_stride: int, channel: int) -> tuple[float, float]:
    first_sum, second_sum = 0.0, 0.0
    for worker in range(worker_count):
        sums = as_float64_ptr(sums_ptr + worker * worker_stride)
        first_sum += sums[channel // LANES * 2 * LANES + channel % LANES]
        second_sum += sums[(channel // LANES * 2 + 1) * LANES + channel % LANES]
    return first_sum, second_sum


@jit_inline
def _get_channel_offset(channel: int) -> int:
    """Returns the byte offset of a channel's first BatchNorm coefficient."""
    return channel // LANES * BN_FIELD_COUNT * VECTOR_BYTES + channel % LANES * FLOAT_BYTES


@register_kernel
def finalize_batch_norm(
    bn_ptr: int,
    channels: int,
    pixel_count: int,
    batch_size: int,
    sums_ptr: int,
    worker_count: int,
    worker_stride: int,
    has_weight: int,
    running_mean_ptr: int,
    running_var_ptr: int,
    momentum_and_eps_ptr: int,
) -> None:
    """Computes the forward coefficients. With `sums_ptr` it uses batch statistics, and updates the running ones."""
    value_count = batch_size * pixel_count
    momentum, eps = as_float64_ptr(momentum_and_eps_ptr)[0], as_float64_ptr(momentum_and_eps_ptr)[1]
    running_mean, running_var = as_float32_ptr(running_mean_ptr), as_float32_ptr(running_var_ptr)
    for channel in range(channels):
        mean, variance = 0.0, 1.0
        if sums_ptr:
            value_sum, square_sum = _reduce_worker_sums(sums_ptr, worker_count, worker_stride, channel)
            mean = value_sum / value_count
            variance = square_sum / value_count - mean * mean
            variance = 0.0 if variance < 0 else variance
            running_mean[channel] += momentum * (mean - running_mean[channel])
            running_var[channel] += momentum * (variance * value_count / (value_count - 1) - running_var[channel])
        elif running_mean_ptr:
            mean, variance = running_mean[channel], running_var[channel]
        fields = as_float32_ptr(bn_ptr + _get_channel_offset(channel))
        inverse_std = 1 / math.sqrt(variance + eps)
        scale = inverse_std * fields[WEIGHT * LANES] if has_weight else inverse_std
        fields[SCALE * LANES], fields[SHIFT * LANES] = scale, fields[BIAS * LANES] - mean * scale
        fields[MEAN * LANES], fields[INVERSE_STD * LANES] = mean, inverse_std


@register_kernel
def finalize_batch_norm_backward(
    bn_ptr: int,
    channels: int,
    pixel_count: int,
    batch_size: int,
    sums_ptr: int,
    worker_count: int,
    worker_stride: int,
    use_batch_stats: int,
    grad_bn_ptr: int,
) -> None:
    """Computes the coefficients for `batch_norm_backward`, and the optional gradients of the weight and bias."""
    for channel in range(channels):
        grad_sum, grad_dot = _reduce_worker_sums(sums_ptr, worker_count, worker_stride, channel)
        offset = _get_channel_offset(channel)
        fields, grad_fields = as_float32_ptr(bn_ptr + offset), as_float32_ptr(grad_bn_ptr + offset)
        inverse_std, scale_per_value = fields[INVERSE_STD * LANES], fields[SCALE * LANES] / (batch_size * pixel_count)
        if use_batch_stats:
            fields[GRAD_SLOPE * LANES] = -scale_per_value * grad_dot * inverse_std**2
            fields[GRAD_OFFSET * LANES] = -scale_per_value * grad_sum
        if grad_bn_ptr:
            grad_fields[WEIGHT * LANES], grad_fields[BIAS * LANES] = grad_dot * inverse_std, grad_sum
