"""The global average pooling and the channel gate of squeeze-and-excitation, forward and backward.

Each program processes one channel block of one image, in tiles of BLOCK_M pixels. The grid is (image, block).
"""

import triton
import triton.language as tl

from timm_hdarts.backends.cuda.descriptors import (
    ChannelGateBackward,
    ChannelGateForward,
    GlobalPoolBackward,
    GlobalPoolForward,
)
from timm_hdarts.backends.cuda.kernels.common import (
    LANES,
    SCALE,
    SHIFT,
    get_block_offsets,
    get_channel_block_ptr,
    jit_kernel,
    load_bn_coefficient,
    load_descriptor,
    load_float32,
)


@triton.jit
def _get_image_ptr(space_ptr: tl.tensor, offset: tl.tensor, image_pixels: tl.tensor) -> tl.tensor:
    """Returns the lane pointers of the first pixel of this program's image and block in the buffer at `offset`."""
    return get_channel_block_ptr(space_ptr, offset + tl.program_id(0) * image_pixels, tl.num_programs(0) * image_pixels)


@triton.jit
def _load_gate(activation_ptr: tl.tensor, logits: tl.tensor) -> tl.tensor:
    return tl.sigmoid(tl.load(_get_image_ptr(activation_ptr, logits, 1)).to(tl.float32))


@jit_kernel
def global_pool_forward_kernel(
    descriptor_ptr: tl.tensor,
    descriptor_stride: tl.tensor,
    activation_ptr: tl.tensor,
    param_ptr: tl.tensor,
    BLOCK_M: tl.constexpr,
) -> None:
    """Computes the mean of each channel of the normalized source."""
    task = GlobalPoolForward(*load_descriptor(descriptor_ptr, descriptor_stride, len(GlobalPoolForward._fields)))
    x_ptr = _get_image_ptr(activation_ptr, task.source, task.image_pixels)
    sums = tl.zeros((BLOCK_M, LANES), tl.float32)
    for tile in range(tl.cdiv(task.image_pixels, BLOCK_M)):
        pixel = get_block_offsets(tile, BLOCK_M)[:, None]
        sums += load_float32(x_ptr + pixel * LANES, pixel < task.image_pixels)
    scale = load_bn_coefficient(param_ptr, task.source_bn, SCALE)
    shift = load_bn_coefficient(param_ptr, task.source_bn, SHIFT)
    mean = tl.sum(sums, 0)[None, :] / task.image_pixels
    tl.store(_get_image_ptr(activation_ptr, task.output, 1), mean * scale + shift)


@jit_kernel
def global_pool_backward_kernel(
    descriptor_ptr: tl.tensor, descriptor_stride: tl.tensor, grad_ptr: tl.tensor, BLOCK_M: tl.constexpr
) -> None:
    """Computes the gradient of the normalized source."""
    task = GlobalPoolBackward(*load_descriptor(descriptor_ptr, descriptor_stride, len(GlobalPoolBackward._fields)))
    grad = tl.load(_get_image_ptr(grad_ptr, task.grad_output, 1)).to(tl.float32) / task.image_pixels
    grad_input_ptr = _get_image_ptr(grad_ptr, task.grad_input, task.image_pixels)
    for tile in range(tl.cdiv(task.image_pixels, BLOCK_M)):
        pixel = get_block_offsets(tile, BLOCK_M)[:, None]
        tl.store(grad_input_ptr + pixel * LANES, grad, mask=pixel < task.image_pixels)


@jit_kernel
def channel_gate_forward_kernel(
    descriptor_ptr: tl.tensor,
    descriptor_stride: tl.tensor,
    activation_ptr: tl.tensor,
    param_ptr: tl.tensor,
    BLOCK_M: tl.constexpr,
) -> None:
    """Computes `normalized * sigmoid(logits)`."""
    task = ChannelGateForward(*load_descriptor(descriptor_ptr, descriptor_stride, len(ChannelGateForward._fields)))
    gate = _load_gate(activation_ptr, task.logits)
    scale = load_bn_coefficient(param_ptr, task.source_bn, SCALE) * gate
    shift = load_bn_coefficient(param_ptr, task.source_bn, SHIFT) * gate
    x_ptr = _get_image_ptr(activation_ptr, task.source, task.image_pixels)
    output_ptr = _get_image_ptr(activation_ptr, task.output, task.image_pixels)
    for tile in range(tl.cdiv(task.image_pixels, BLOCK_M)):
        pixel = get_block_offsets(tile, BLOCK_M)[:, None]
        mask = pixel < task.image_pixels
        tl.store(output_ptr + pixel * LANES, load_float32(x_ptr + pixel * LANES, mask) * scale + shift, mask=mask)


@jit_kernel
def channel_gate_backward_kernel(
    descriptor_ptr: tl.tensor,
    descriptor_stride: tl.tensor,
    activation_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    param_ptr: tl.tensor,
    BLOCK_M: tl.constexpr,
) -> None:
    """Computes the gradients of the normalized source and of the logits."""
    task = ChannelGateBackward(*load_descriptor(descriptor_ptr, descriptor_stride, len(ChannelGateBackward._fields)))
    gate = _load_gate(activation_ptr, task.logits)
    scale = load_bn_coefficient(param_ptr, task.source_bn, SCALE)
    shift = load_bn_coefficient(param_ptr, task.source_bn, SHIFT)
    x_ptr = _get_image_ptr(activation_ptr, task.source, task.image_pixels)
    grad_output_ptr = _get_image_ptr(grad_ptr, task.grad_output, task.image_pixels)
    grad_input_ptr = _get_image_ptr(grad_ptr, task.grad_input, task.image_pixels)
    grad_gate = tl.zeros((BLOCK_M, LANES), tl.float32)
    for tile in range(tl.cdiv(task.image_pixels, BLOCK_M)):
        pixel = get_block_offsets(tile, BLOCK_M)[:, None]
        mask = pixel < task.image_pixels
        grad_output = load_float32(grad_output_ptr + pixel * LANES, mask)
        grad_gate += grad_output * (load_float32(x_ptr + pixel * LANES, mask) * scale + shift)
        tl.store(grad_input_ptr + pixel * LANES, grad_output * gate, mask=mask)
    tl.store(_get_image_ptr(grad_ptr, task.grad_logits, 1), tl.sum(grad_gate, 0)[None, :] * gate * (1 - gate))
