"""BatchNorm, ReLU and a depthwise convolution.

A program processes BLOCK_TILES tiles. A thread computes one tile of TILE_HEIGHT x TILE_WIDTH pixels, so that each
loaded value serves several taps. The pixels of a tile are SPACING apart. At stride 1 that equals the dilation, so a
dilated filter needs no more loads than an undilated one.
"""

import triton
import triton.language as tl

from timm_hdarts.backends.cuda.descriptors import DepthwiseBackward, DepthwiseForward
from timm_hdarts.backends.cuda.kernels.common import (
    GRAD_DOT,
    GRAD_SUM,
    GRAD_SUM_FIELD_COUNT,
    LANES,
    MEAN,
    SCALE,
    SHIFT,
    get_block_offsets,
    get_channel_block_ptr,
    get_partial_sums_ptr,
    jit_kernel,
    load_bn_coefficient,
    load_descriptor,
    store_partial_sum,
)


@triton.jit
def _get_tile_origins(
    tile: tl.tensor,
    batch_size: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    TILE_HEIGHT: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
    SPACING: tl.constexpr,
) -> tl.tuple:
    """Returns each tile's image, top row and left column. A tile beyond the batch gets a row far out of bounds."""
    tile_rows = tl.cdiv(height, TILE_HEIGHT * SPACING) * SPACING
    tile_columns = tl.cdiv(width, TILE_WIDTH * SPACING) * SPACING
    image, row, column = tile // tile_columns // tile_rows, tile // tile_columns % tile_rows, tile % tile_columns
    top = tl.where(image < batch_size, row // SPACING * (TILE_HEIGHT * SPACING) + row % SPACING, 1 << 20)
    return image, top, column // SPACING * (TILE_WIDTH * SPACING) + column % SPACING


@triton.jit
def _get_window_pointers(
    block_ptr: tl.tensor,
    image: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tuple:
    """Returns the pointers and the bounds masks of a window's pixels, in row-major order."""
    pointers, masks = (), ()
    for i in tl.static_range(ROWS):
        row = top + i * STEP
        row_ptr = block_ptr + ((image * height + row) * width + left) * LANES
        row_mask = row.to(tl.uint32) < height.to(tl.uint32)
        for j in tl.static_range(COLUMNS):
            pointers += (row_ptr + j * STEP * LANES,)
            masks += (row_mask & ((left + j * STEP).to(tl.uint32) < width.to(tl.uint32)),)
    return pointers, masks


@triton.jit
def _load_window(pointers: tl.tuple, masks: tl.tuple, padding_value: tl.tensor) -> tl.tuple:
    values = ()
    for index in tl.static_range(len(pointers)):
        values += (tl.load(pointers[index], mask=masks[index], other=padding_value).to(tl.float32),)
    return values


@triton.jit
def _load_affine_and_padding(param_ptr: tl.tensor, bn: tl.tensor) -> tl.tuple:
    """Returns the scale, the shift, and a padding value that BatchNorm and ReLU map to zero without a second mask."""
    scale = load_bn_coefficient(param_ptr, bn, SCALE)
    padding_value = tl.where(scale < 0, float("inf"), float("-inf"))
    return tl.where(scale == 0, 1e-37, scale), load_bn_coefficient(param_ptr, bn, SHIFT), padding_value


@triton.jit
def _apply_bn_relu(pre_norm: tl.tuple, scale: tl.tensor, shift: tl.tensor) -> tl.tuple:
    values = ()
    for index in tl.static_range(len(pre_norm)):
        values += (tl.maximum(pre_norm[index] * scale + shift, 0.0, tl.PropagateNan.ALL),)
    return values


@triton.jit
def _load_weights(param_ptr: tl.tensor, offset: tl.tensor, TAP_COUNT: tl.constexpr) -> tl.tuple:
    filter_ptr, weights = get_channel_block_ptr(param_ptr, offset, TAP_COUNT), ()
    for tap in tl.static_range(TAP_COUNT):
        weights += (tl.load(filter_ptr + tap * LANES),)
    return weights


@jit_kernel
def depthwise_conv_forward_kernel(
    descriptor_ptr: tl.tensor,
    descriptor_stride: tl.tensor,
    activation_ptr: tl.tensor,
    param_ptr: tl.tensor,
    KERNEL_SIZE: tl.constexpr,
    DILATION: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK_TILES: tl.constexpr,
    TILE_HEIGHT: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
    SPACING: tl.constexpr,
) -> None:
    """Computes tiles of the output for one channel block."""
    task = DepthwiseForward(*load_descriptor(descriptor_ptr, descriptor_stride, len(DepthwiseForward._fields)))
    batch_size, height, width = task.batch_size, task.height, task.width
    OUTPUT_STEP: tl.constexpr = STRIDE * SPACING // DILATION  # between adjacent outputs, in pixels of the window
    WINDOW_HEIGHT: tl.constexpr = (TILE_HEIGHT - 1) * OUTPUT_STEP + KERNEL_SIZE
    WINDOW_WIDTH: tl.constexpr = (TILE_WIDTH - 1) * OUTPUT_STEP + KERNEL_SIZE
    PADDING: tl.constexpr = KERNEL_SIZE // 2 * DILATION
    out_height, out_width = tl.cdiv(height, STRIDE), tl.cdiv(width, STRIDE)
    tile = get_block_offsets(tl.program_id(0), BLOCK_TILES)[:, None]
    image, top, left = _get_tile_origins(tile, batch_size, out_height, out_width, TILE_HEIGHT, TILE_WIDTH, SPACING)
    scale, shift, padding_value = _load_affine_and_padding(param_ptr, task.source_bn)
    weights = _load_weights(param_ptr, task.weight, KERNEL_SIZE * KERNEL_SIZE)
    x_ptr = get_channel_block_ptr(activation_ptr, task.source, batch_size * height * width)
    window_top, window_left = top * STRIDE - PADDING, left * STRIDE - PADDING
    x_ptrs, masks = _get_window_pointers(
        x_ptr, image, window_top, window_left, height, width, WINDOW_HEIGHT, WINDOW_WIDTH, DILATION
    )
    window = _apply_bn_relu(_load_window(x_ptrs, masks, padding_value), scale, shift)
    output_ptr = get_channel_block_ptr(activation_ptr, task.output, batch_size * out_height * out_width)
    output_ptrs, store_masks = _get_window_pointers(
        output_ptr, image, top, left, out_height, out_width, TILE_HEIGHT, TILE_WIDTH, SPACING
    )
    for pixel in tl.static_range(TILE_HEIGHT * TILE_WIDTH):
        accumulator = tl.zeros((BLOCK_TILES, LANES), tl.float32)
        for tap in tl.static_range(KERNEL_SIZE * KERNEL_SIZE):
            value = window[
                (pixel // TILE_WIDTH * OUTPUT_STEP + tap // KERNEL_SIZE) * WINDOW_WIDTH
                + pixel % TILE_WIDTH * OUTPUT_STEP
                + tap % KERNEL_SIZE
            ]
            accumulator += weights[tap] * value
        tl.store(output_ptrs[pixel], accumulator, mask=store_masks[pixel])


@triton.constexpr_function
def _compute_grad_window(
    kernel_size: int, dilation: int, stride: int, tile_height: int, tile_width: int, spacing: int
) -> tuple:
    """Describes the window of output pixels that read a tile of the input.

    Returns:
        The window's padding, height and width. Then, for each pixel of the tile and each tap, the index in the window
        of the output pixel that reads it through that tap, or -1 if there is none.
    """
    padding, step = kernel_size // 2 * dilation, stride * spacing
    window_padding = padding // step
    window_height, window_width = (
        window_padding + ((size - 1) * spacing + padding) // step + 1 for size in (tile_height, tile_width)
    )
    table = [window_padding, window_height, window_width]
    for pixel in range(tile_height * tile_width):
        for tap in range(kernel_size * kernel_size):
            row = pixel // tile_width * spacing + padding - tap // kernel_size * dilation
            column = pixel % tile_width * spacing + padding - tap % kernel_size * dilation
            index = (row // step + window_padding) * window_width + column // step + window_padding
            table.append(-1 if row % step or column % step else index)
    return tuple(table)


@jit_kernel
def depthwise_conv_backward_kernel(
    descriptor_ptr: tl.tensor,
    descriptor_stride: tl.tensor,
    activation_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    param_ptr: tl.tensor,
    workspace_ptr: tl.tensor,
    KERNEL_SIZE: tl.constexpr,
    DILATION: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK_TILES: tl.constexpr,
    TILE_HEIGHT: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
    SPACING: tl.constexpr,
    NEEDS_WEIGHT_GRAD: tl.constexpr,
) -> None:
    """Computes the gradient of the normalized source, its partial sums for BatchNorm, and the weight gradient."""
    task = DepthwiseBackward(*load_descriptor(descriptor_ptr, descriptor_stride, len(DepthwiseBackward._fields)))
    batch_size, height, width = task.batch_size, task.height, task.width
    TAP_COUNT: tl.constexpr = KERNEL_SIZE * KERNEL_SIZE
    WINDOW: tl.constexpr = _compute_grad_window(KERNEL_SIZE, DILATION, STRIDE, TILE_HEIGHT, TILE_WIDTH, SPACING)
    pixel_count, out_height, out_width = batch_size * height * width, tl.cdiv(height, STRIDE), tl.cdiv(width, STRIDE)
    scale, shift, padding_value = _load_affine_and_padding(param_ptr, task.source_bn)
    mean = load_bn_coefficient(param_ptr, task.source_bn, MEAN)
    weights = _load_weights(param_ptr, task.weight, TAP_COUNT)
    zeros = tl.zeros((BLOCK_TILES, LANES), tl.float32)
    grad_sum, grad_dot, grad_weights = zeros, zeros, ()
    for _ in tl.static_range(TAP_COUNT):
        grad_weights += (zeros,)
    for iteration in range(task.tiles_per_program):
        tile = get_block_offsets(tl.program_id(0) * task.tiles_per_program + iteration, BLOCK_TILES)[:, None]
        image, top, left = _get_tile_origins(tile, batch_size, height, width, TILE_HEIGHT, TILE_WIDTH, SPACING)
        grad_output_ptr = get_channel_block_ptr(grad_ptr, task.grad_output, batch_size * out_height * out_width)
        window_top, window_left = top // STRIDE - WINDOW[0] * SPACING, left // STRIDE - WINDOW[0] * SPACING
        grad_output_ptrs, window_masks = _get_window_pointers(
            grad_output_ptr, image, window_top, window_left, out_height, out_width, WINDOW[1], WINDOW[2], SPACING
        )
        grad_outputs = _load_window(grad_output_ptrs, window_masks, zeros)
        x_ptr = get_channel_block_ptr(activation_ptr, task.source, pixel_count)
        x_ptrs, masks = _get_window_pointers(x_ptr, image, top, left, height, width, TILE_HEIGHT, TILE_WIDTH, SPACING)
        grad_input_ptr = get_channel_block_ptr(grad_ptr, task.grad_input, pixel_count)
        grad_input_ptrs = _get_window_pointers(
            grad_input_ptr, image, top, left, height, width, TILE_HEIGHT, TILE_WIDTH, SPACING
        )[0]
        pre_norm = _load_window(x_ptrs, masks, padding_value)
        activated = _apply_bn_relu(pre_norm, scale, shift)
        for pixel in tl.static_range(TILE_HEIGHT * TILE_WIDTH):
            grad_input, updated_grad_weights = zeros, ()
            for tap in tl.static_range(TAP_COUNT):
                grad_weight = grad_weights[tap]
                if WINDOW[3 + pixel * TAP_COUNT + tap] >= 0:
                    grad_output = grad_outputs[WINDOW[3 + pixel * TAP_COUNT + tap]]
                    grad_input += weights[tap] * grad_output
                    if NEEDS_WEIGHT_GRAD:
                        grad_weight += activated[pixel] * grad_output
                updated_grad_weights += (grad_weight,)
            grad_weights = updated_grad_weights
            grad_input = tl.where(activated[pixel] <= 0, 0.0, grad_input)
            grad_sum += grad_input
            grad_dot += tl.where(activated[pixel] <= 0, 0.0, grad_input * (pre_norm[pixel] - mean))
            tl.store(grad_input_ptrs[pixel], grad_input, mask=masks[pixel])
    store_partial_sum(get_partial_sums_ptr(workspace_ptr, task.grad_sums, GRAD_SUM_FIELD_COUNT), GRAD_SUM, grad_sum)
    store_partial_sum(get_partial_sums_ptr(workspace_ptr, task.grad_sums, GRAD_SUM_FIELD_COUNT), GRAD_DOT, grad_dot)
    if NEEDS_WEIGHT_GRAD:
        sums_ptr = get_partial_sums_ptr(workspace_ptr, task.grad_weight, TAP_COUNT)
        for tap in tl.static_range(TAP_COUNT):
            store_partial_sum(sums_ptr, tap, grad_weights[tap])
