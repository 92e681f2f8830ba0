"""3x3 pooling, forward and backward."""

import math

from timm_hdarts.backends.compiler.layout import BN_FIELD_COUNT, SCALE, SHIFT
from timm_hdarts.backends.cpu.kernels.registry import register_kernel
from timm_hdarts.backends.cpu.simd import VECTOR_BYTES, fill, fma, load, maximum, store, where_greater


@register_kernel
def pool_forward(
    x_ptr: int,
    bn_ptr: int,
    block_count: int,
    block_stride: int,
    height: int,
    width: int,
    is_max: int,
    stride: int,
    output_ptr: int,
    output_block_stride: int,
) -> None:
    """Pools the normalized input, excluding the padding."""
    for block in range(block_count):
        scale, shift = load(bn_ptr, block * BN_FIELD_COUNT + SCALE), load(bn_ptr, block * BN_FIELD_COUNT + SHIFT)
        output_index = block * output_block_stride
        for row in range(0, height, stride):
            # The middle row replaces an out-of-bounds row. It cannot change a maximum, and has weight 0 in a mean.
            middle_ptr = x_ptr + (block * block_stride + row * width) * VECTOR_BYTES
            has_upper, has_lower = row > 0, row + 1 < height
            upper_ptr = middle_ptr - has_upper * width * VECTOR_BYTES
            lower_ptr = middle_ptr + has_lower * width * VECTOR_BYTES
            upper_weight, lower_weight, padding = fill(has_upper), fill(has_lower), fill(-math.inf if is_max else 0)
            left, center, right = padding, padding, padding  # each is the reduction of one column
            for column in range(width + 1):
                left, center, right = center, right, padding
                if column < width:
                    upper = fma(load(upper_ptr, column), scale, shift)
                    middle = fma(load(middle_ptr, column), scale, shift)
                    lower = fma(load(lower_ptr, column), scale, shift)
                    if is_max:
                        right = maximum(maximum(upper, lower), middle)
                    else:
                        right = fma(upper, upper_weight, fma(lower, lower_weight, middle))
                if column > 0 and (column - 1) & (stride - 1) == 0:
                    if is_max:
                        store(output_ptr, output_index, maximum(maximum(left, right), center))
                    else:
                        tap_count = (1 + has_upper + has_lower) * (1 + (column > 1) + (column < width))
                        store(output_ptr, output_index, (left + center + right) * (1 / tap_count))
                    output_index += 1


@register_kernel
def pool_backward(
    x_ptr: int,
    bn_ptr: int,
    block_count: int,
    block_stride: int,
    height: int,
    width: int,
    is_max: int,
    stride: int,
    output_ptr: int,
    output_block_stride: int,
    grad_output_ptr: int,
    grad_input_ptr: int,
) -> None:
    """Adds to `grad_input_ptr`. The first of equal maxima receives the whole gradient, as in PyTorch."""
    for block in range(block_count):
        scale, shift = load(bn_ptr, block * BN_FIELD_COUNT + SCALE), load(bn_ptr, block * BN_FIELD_COUNT + SHIFT)
        block_start, output_index = block * block_stride, block * output_block_stride
        for row in range(0, height, stride):
            start_row, end_row = max(row - 1, 0), min(row + 2, height)
            for column in range(0, width, stride):
                start_column, end_column = max(column - 1, 0), min(column + 2, width)
                grad = load(grad_output_ptr, output_index)
                max_value = load(output_ptr, output_index) if is_max else grad
                if not is_max:
                    grad = grad * (1 / ((end_row - start_row) * (end_column - start_column)))
                for row_start in range(block_start + start_row * width, block_start + end_row * width, width):
                    for tap in range(3):
                        if start_column + tap < end_column:
                            index, tap_grad = row_start + start_column + tap, grad
                            if is_max:
                                tap_grad = where_greater(max_value, fma(load(x_ptr, index), scale, shift), 0, grad)
                                grad = grad - tap_grad
                            store(grad_input_ptr, index, load(grad_input_ptr, index) + tap_grad)
                output_index += 1
