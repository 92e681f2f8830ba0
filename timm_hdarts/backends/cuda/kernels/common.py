"""Constants and device functions that the kernels share."""

import triton
import triton.language as tl

from timm_hdarts.backends.compiler import layout
from timm_hdarts.backends.cuda import descriptors

# A kernel can read only those globals that are `tl.constexpr`.
LANES = tl.constexpr(descriptors.LANES)
NULL_OFFSET = tl.constexpr(descriptors.NULL_OFFSET)
GRAD_SUM = tl.constexpr(descriptors.GRAD_SUM)
GRAD_DOT = tl.constexpr(descriptors.GRAD_DOT)
GRAD_COEFFICIENT = tl.constexpr(descriptors.GRAD_COEFFICIENT)
GRAD_SUM_FIELD_COUNT = tl.constexpr(descriptors.GRAD_SUM_FIELD_COUNT)
SCALE = tl.constexpr(layout.SCALE)
SHIFT = tl.constexpr(layout.SHIFT)
MEAN = tl.constexpr(layout.MEAN)
INVERSE_STD = tl.constexpr(layout.INVERSE_STD)
GRAD_SLOPE = tl.constexpr(layout.GRAD_SLOPE)
GRAD_OFFSET = tl.constexpr(layout.GRAD_OFFSET)
WEIGHT = tl.constexpr(layout.WEIGHT)
BIAS = tl.constexpr(layout.BIAS)
BN_FIELD_COUNT = tl.constexpr(layout.BN_FIELD_COUNT)
_SCHEMAS = tl.constexpr(descriptors.format_schemas())

jit_kernel = triton.jit(do_not_specialize=["descriptor_stride"])


@triton.jit
def load_descriptor(descriptor_ptr: tl.tensor, descriptor_stride: tl.tensor, FIELD_COUNT: tl.constexpr) -> tl.tuple:
    """Returns the first `FIELD_COUNT` values of this program's descriptor, for the constructor of its schema."""
    # Triton's cache key covers constexpr globals but not classes. Naming _SCHEMAS makes a schema change recompile.
    tl.static_assert(FIELD_COUNT > 0, _SCHEMAS)
    row_ptr = descriptor_ptr + tl.program_id(2) * descriptor_stride
    fields = ()
    for index in tl.static_range(FIELD_COUNT):
        fields += (tl.load(row_ptr + index),)
    return fields


@triton.jit
def get_pointer(space_ptr: tl.tensor, offset: tl.tensor) -> tl.tensor:
    """Returns the pointer to the vector at `offset` in an address space."""
    return space_ptr + offset.to(tl.int64) * LANES


@triton.jit
def get_block_offsets(index: tl.tensor, BLOCK_SIZE: tl.constexpr) -> tl.tensor:
    """Returns the `BLOCK_SIZE` consecutive indices of the tile at `index`."""
    return index * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)


@triton.jit
def get_lane_offsets() -> tl.tensor:
    """Returns the lane indices, with shape (1, LANES)."""
    return tl.arange(0, LANES)[None, :]


@triton.jit
def get_channel_offsets(channel: tl.tensor, block_stride: tl.tensor) -> tl.tensor:
    """Returns the element offset of each `channel` in an array whose blocks are `block_stride` vectors apart."""
    return channel // LANES * block_stride * LANES + channel % LANES


@triton.jit
def get_channel_block_ptr(space_ptr: tl.tensor, offset: tl.tensor, block_stride: tl.tensor) -> tl.tensor:
    """Returns the lane pointers of the first vector in channel block `program_id(1)` of the buffer at `offset`."""
    return get_pointer(space_ptr, offset + tl.program_id(1) * block_stride) + get_lane_offsets()


@triton.jit
def get_partial_sums_ptr(workspace_ptr: tl.tensor, offset: tl.tensor, FIELD_COUNT: tl.constexpr) -> tl.tensor:
    """Returns the lane pointers of this program's first field in the [block][program][field] array at `offset`."""
    return get_channel_block_ptr(
        workspace_ptr, offset + tl.program_id(0) * FIELD_COUNT, tl.num_programs(0) * FIELD_COUNT
    )


@triton.jit
def store_partial_sum(sums_ptr: tl.tensor, FIELD: tl.constexpr, values: tl.tensor) -> None:
    """Stores the sum of `values` over axis 0 in one field of this program's partial sums."""
    tl.store(sums_ptr + FIELD * LANES, tl.sum(values, 0)[None, :])


@triton.jit
def load_bn_coefficient(param_ptr: tl.tensor, bn: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    """Returns one field of the BatchNorm coefficients at offset `bn`, for channel block `program_id(1)`."""
    return tl.load(get_channel_block_ptr(param_ptr, bn + FIELD, BN_FIELD_COUNT))


@triton.jit
def load_float32(pointer: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Loads values as float32, with zeros where `mask` is false."""
    return tl.load(pointer, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def apply_relu(values: tl.tensor, relu: tl.tensor) -> tl.tensor:
    """Applies a ReLU that propagates NaN if `relu` is nonzero, and otherwise returns `values`."""
    return tl.maximum(values, tl.where(relu != 0, 0.0, float("-inf")), tl.PropagateNan.ALL)


@triton.jit
def load_sum_coefficient(
    coefficient_ptr: tl.tensor,
    index: tl.tensor,
    pixel: tl.tensor,
    pixel_count: tl.tensor,
    image_pixels: tl.tensor,
    PER_IMAGE: tl.constexpr,
) -> tl.tensor:
    """Returns the sum coefficient at `index` for each `pixel`, or one scalar unless it varies `PER_IMAGE`."""
    row_ptr = coefficient_ptr + index * (pixel_count // image_pixels)
    if PER_IMAGE:
        coefficient = tl.load(
            row_ptr + pixel // image_pixels, mask=(index != NULL_OFFSET) & (pixel < pixel_count), other=1.0
        )
    else:
        coefficient = tl.load(row_ptr, mask=index != NULL_OFFSET, other=1.0)
    return coefficient


@triton.jit
def store_moments(
    workspace_ptr: tl.tensor,
    offset: tl.tensor,
    values: tl.tensor,
    channel: tl.tensor,
    channels: tl.tensor,
    pixel_count: tl.tensor,
) -> None:
    """Stores the mean and the sum of squared deviations of a (pixel, channel) tile. Both are precise for any mean."""
    valid_count = tl.minimum(pixel_count - tl.program_id(0) * values.shape[0], values.shape[0])
    mask = tl.arange(0, values.shape[0])[:, None] < valid_count
    mean = tl.sum(tl.where(mask, values, 0.0), 0)[None, :] / valid_count
    deviation = tl.where(mask, values - mean, 0.0)
    moments_ptr = get_pointer(workspace_ptr, offset + 2 * tl.program_id(0))
    moments_ptr += get_channel_offsets(channel, 2 * tl.num_programs(0))
    tl.store(moments_ptr, mean, mask=channel < channels)
    tl.store(moments_ptr + LANES, tl.sum(deviation * deviation, 0)[None, :], mask=channel < channels)


@triton.jit
def get_pixel_coordinates(height: tl.tensor, width: tl.tensor, BLOCK_M: tl.constexpr) -> tl.tuple:
    """Returns the flat index, image, row and column of each pixel in tile `program_id(0)`."""
    pixel = get_block_offsets(tl.program_id(0), BLOCK_M)[:, None]
    return pixel, pixel // width // height, pixel // width % height, pixel % width


@triton.jit
def get_pixel_offsets(
    image: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    batch_size: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
) -> tl.tuple:
    """Returns the element offsets of pixels within a channel block, and their bounds mask."""
    mask = (image < batch_size) & (row >= 0) & (row < height) & (column >= 0) & (column < width)
    return ((image * height + row) * width + column) * LANES, mask
