"""The copies that turn any dense convolution into a 1x1 convolution, and their backward pass."""

import triton.language as tl

from timm_hdarts.backends.cuda.descriptors import Col2im, Im2col, Tap
from timm_hdarts.backends.cuda.kernels.common import (
    LANES,
    SCALE,
    SHIFT,
    apply_relu,
    get_channel_block_ptr,
    get_pixel_coordinates,
    get_pixel_offsets,
    jit_kernel,
    load_bn_coefficient,
    load_descriptor,
    load_float32,
)


@jit_kernel
def im2col_kernel(
    descriptor_ptr: tl.tensor,
    descriptor_stride: tl.tensor,
    activation_ptr: tl.tensor,
    param_ptr: tl.tensor,
    BLOCK_M: tl.constexpr,
) -> None:
    """Writes the input of one tap: the source after BatchNorm and ReLU, shifted, strided and padded with zeros."""
    task = Im2col(*load_descriptor(descriptor_ptr, descriptor_stride, len(Im2col._fields)))
    batch_size, height, width = task.batch_size, task.height, task.width
    out_height, out_width = tl.cdiv(height, task.row_step), tl.cdiv(width, task.column_step)
    pixel, image, row, column = get_pixel_coordinates(out_height, out_width, BLOCK_M)
    source_row, source_column = row * task.row_step + task.tap_row, column * task.column_step + task.tap_column
    offsets, mask = get_pixel_offsets(image, source_row, source_column, batch_size, height, width)
    x_ptr = get_channel_block_ptr(activation_ptr, task.source, batch_size * height * width)
    value = load_float32(x_ptr + offsets, mask) * load_bn_coefficient(param_ptr, task.source_bn, SCALE)
    value = apply_relu(value + load_bn_coefficient(param_ptr, task.source_bn, SHIFT), task.relu)
    output_ptr = get_channel_block_ptr(activation_ptr, task.output, batch_size * out_height * out_width)
    tl.store(output_ptr + pixel * LANES, tl.where(mask, value, 0.0), mask=image < batch_size)


@jit_kernel
def col2im_kernel(
    descriptor_ptr: tl.tensor,
    descriptor_stride: tl.tensor,
    activation_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    param_ptr: tl.tensor,
    BLOCK_M: tl.constexpr,
) -> None:
    """The backward pass of `im2col_kernel`, summed over all taps."""
    task = Col2im(*load_descriptor(descriptor_ptr, descriptor_stride, len(Col2im._fields)))
    batch_size, height, width = task.batch_size, task.height, task.width
    row_step, column_step = task.row_step, task.column_step
    out_height, out_width = tl.cdiv(height, row_step), tl.cdiv(width, column_step)
    output_pixels, input_pixels = batch_size * out_height * out_width, batch_size * height * width
    pixel, image, row, column = get_pixel_coordinates(height, width, BLOCK_M)
    grad_input = tl.zeros((BLOCK_M, LANES), tl.float32)
    for tap_index in range(task.tap_count):
        tap_ptr = descriptor_ptr + len(Col2im._fields) + len(Tap._fields) * tap_index
        tap = Tap(*load_descriptor(tap_ptr, descriptor_stride, len(Tap._fields)))
        out_row, out_column = (row - tap.row) // row_step, (column - tap.column) // column_step
        offsets, mask = get_pixel_offsets(image, out_row, out_column, batch_size, out_height, out_width)
        mask &= ((row - tap.row) % row_step == 0) & ((column - tap.column) % column_step == 0)
        tap_offset = task.grad_output + tap_index * tl.num_programs(1) * output_pixels
        grad_input += load_float32(get_channel_block_ptr(grad_ptr, tap_offset, output_pixels) + offsets, mask)
    x_ptr = get_channel_block_ptr(activation_ptr, task.source, input_pixels)
    normalized = load_float32(x_ptr + pixel * LANES, image < batch_size)
    normalized *= load_bn_coefficient(param_ptr, task.source_bn, SCALE)
    normalized += load_bn_coefficient(param_ptr, task.source_bn, SHIFT)
    grad_input = tl.where((task.relu != 0) & (normalized <= 0), 0.0, grad_input)
    grad_input_ptr = get_channel_block_ptr(grad_ptr, task.grad_input, input_pixels)
    tl.store(grad_input_ptr + pixel * LANES, grad_input, mask=image < batch_size)
