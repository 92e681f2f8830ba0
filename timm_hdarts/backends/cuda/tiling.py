"""The tile sizes of the kernels. They are chosen to fit registers and shared memory, and are only lightly tuned."""

from typing import Any

from triton import cdiv, next_power_of_2

from timm_hdarts.backends.cuda.scheduler import Options
from timm_hdarts.backends.cuda.steps import DepthwiseStep

WINDOW_OPTIONS: Options = {"BLOCK_M": 128}  # pooling, im2col and col2im
SQUEEZE_EXCITE_OPTIONS: Options = {"BLOCK_M": 128}
GRAD_REDUCTION_OPTIONS: Options = {"BLOCK_M": 256}
BATCH_NORM_OPTIONS: Options = {"BLOCK_M": 512, "num_warps": 8}
PARTIAL_SUM_OPTIONS: Options = {"BLOCK_M": 16, "BLOCK_N": 128}
_SATURATING_PROGRAM_COUNT = 256  # enough to occupy a large GPU


def get_sum_options(term_count: int) -> Options:
    """Returns the tile sizes for a weighted sum of `term_count` terms."""
    if term_count <= 2:
        return {"BLOCK_M": 256, "BLOCK_TERMS": 2}
    return {"BLOCK_M": 128, "BLOCK_TERMS": 4 if term_count <= 4 else 8}


def get_depthwise_options(step: DepthwiseStep, backward: bool) -> dict[str, Any]:
    """Returns the options for `step`. The tiles cover its output, or its source in the `backward` pass."""
    height = step.source.height if backward else step.output.height
    spacing = step.dilation if step.stride == 1 else 1
    tile_height = 8 if height > 4 * spacing and (backward or step.stride == 1) else 4
    shape = {"KERNEL_SIZE": step.kernel_size, "DILATION": step.dilation, "STRIDE": step.stride}
    return shape | {"BLOCK_TILES": 16, "TILE_HEIGHT": tile_height, "TILE_WIDTH": 2, "SPACING": spacing}


def count_depthwise_programs(options: Options, batch_size: int, height: int, width: int) -> int:
    """Returns the number of programs that cover one channel block.

    Args:
        options: The result of `get_depthwise_options`.
        batch_size: The number of images.
        height: The height of the tensor that the kernel writes.
        width: Its width.
    """
    spacing = options["SPACING"]
    rows, columns = cdiv(height, options["TILE_HEIGHT"] * spacing), cdiv(width, options["TILE_WIDTH"] * spacing)
    return cdiv(batch_size * rows * columns * spacing**2, options["BLOCK_TILES"])


def get_pointwise_forward_options(in_channels: int, out_channels: int, itemsize: int) -> dict[str, Any]:
    """Returns the tile sizes for a 1x1 convolution.

    Args:
        in_channels: The padded number of input channels.
        out_channels: The padded number of output channels.
        itemsize: The size of an activation value in bytes.
    """
    block_k, block_n = _get_block_size(in_channels, 128 // itemsize), _get_block_size(out_channels, 64)
    return {"BLOCK_M": 128, "BLOCK_K": block_k, "BLOCK_N": block_n, "num_stages": 2}


def get_pointwise_backward_options(
    in_channels: int, out_channels: int, itemsize: int, dot_precision: str
) -> dict[str, Any]:
    """Returns the tile sizes for the backward pass of a 1x1 convolution.

    BLOCK_N is as large as possible, because each further task writes a complete input gradient.

    Args:
        in_channels: The padded number of input channels.
        out_channels: The padded number of output channels.
        itemsize: The size of an activation value in bytes.
        dot_precision: The precision of float32 matrix products.
    """
    block_n = _get_block_size(out_channels, 512 // itemsize)
    tile = {"BLOCK_M": 128 if block_n <= 32 else 64, "BLOCK_K": _get_block_size(in_channels, 64), "BLOCK_N": block_n}
    if itemsize == 4 and block_n > 64:  # a larger tile exceeds the shared memory of GeForce GPUs
        tile["BLOCK_K"] = _get_block_size(in_channels, 32)
    if itemsize == 4 and dot_precision == "ieee":  # without tensor cores, the operands must fit in registers
        tile |= {"BLOCK_M": 32, "BLOCK_K": _get_block_size(in_channels, 32)}
    return tile | {"num_warps": 4 if block_n <= 64 else 8, "num_stages": 1}


def get_tiles_per_program(tile_count: int, minimum: int = 1) -> int:
    """Returns how many tiles each program processes. More tiles mean fewer partial sums, but lower occupancy.

    Args:
        tile_count: The number of tiles in the task.
        minimum: The lower bound of the result.
    """
    return max(minimum, min(8, tile_count // _SATURATING_PROGRAM_COUNT))


def _get_block_size(channels: int, maximum: int) -> int:
    return max(16, min(maximum, next_power_of_2(channels)))
