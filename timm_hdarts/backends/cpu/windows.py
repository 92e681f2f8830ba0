"""The CPU layout of activations, and of the windows that convolutions read. All sizes are in vectors."""

from collections.abc import Iterable
from dataclasses import dataclass

from timm_hdarts.backends.compiler.ir import ConvGroup, Offset, TensorNode
from timm_hdarts.backends.compiler.layout import ChannelLayout, round_up
from timm_hdarts.backends.cpu.kernels.registry import TILE_PIXELS
from timm_hdarts.backends.cpu.simd import LANES

LAYOUT = ChannelLayout(LANES)
count_channel_blocks = LAYOUT.count_channel_blocks


def get_block_stride(node: TensorNode) -> int:
    """Returns the distance between the channel blocks of `node`."""
    return round_up(node.pixel_count, TILE_PIXELS)


def count_vectors(node: TensorNode) -> int:
    """Returns the size of `node` for one image."""
    return count_channel_blocks(node) * get_block_stride(node)


@dataclass(frozen=True)
class WindowLayout:
    """Strided views of a node, copied in sequence so that a convolution reads only contiguous rows.

    Attributes:
        origins: The input pixel at which each window starts.
        stride: The distance between the input pixels that a window samples.
        block_count: The number of channel blocks in a window.
        height: The number of rows in a block.
        row_stride: The distance between rows.
        block_stride: The distance between blocks.
        padding: The number of zero rows and columns before the first pixel.
    """

    origins: tuple[Offset, ...]
    stride: Offset
    block_count: int
    height: int
    row_stride: int
    block_stride: int
    padding: int = 0

    @property
    def window_size(self) -> int:
        return self.block_count * self.block_stride

    @property
    def total_size(self) -> int:
        return len(self.origins) * self.window_size

    @property
    def trailing_padding(self) -> int:
        """The zeros after the last block, which have no next block to share."""
        return (self.padding + 1) * self.row_stride if self.padding else 0

    def get_tap_offset(self, tap: Offset) -> int:
        """Returns the offset at which the first output pixel reads `tap`. The layout must be a padded one."""
        (row, row_phase), (column, column_phase) = divmod(tap[0], self.stride[0]), divmod(tap[1], self.stride[1])
        origin = (row_phase - self.padding * self.stride[0], column_phase - self.padding * self.stride[1])
        offset_in_window = (row + self.padding) * self.row_stride + column + self.padding
        return self.origins.index(origin) * self.window_size + offset_in_window


def list_phases(taps: Iterable[Offset], stride: int) -> list[Offset]:
    """Returns the distinct values of `taps` modulo `stride`. A tap reads only the input pixels of its own phase."""
    return sorted({(row % stride, column % stride) for row, column in taps})


def create_padded_windows(taps: list[Offset], stride: int, output: TensorNode, block_count: int) -> WindowLayout:
    """Returns one zero-padded window for each phase. Adjacent rows and blocks share their padding.

    Args:
        taps: The taps of the depthwise filters that read the windows.
        stride: The stride of those filters.
        output: A node with the height and width of their output.
        block_count: The number of channel blocks of their input.
    """
    padding = max(abs(offset // stride) for tap in taps for offset in tap)
    row_stride = max(round_up(output.width, TILE_PIXELS), output.width + padding, 2 * padding)
    origins = tuple((row - padding * stride, column - padding * stride) for row, column in list_phases(taps, stride))
    height = output.height + padding
    return WindowLayout(origins, (stride, stride), block_count, height, row_stride, height * row_stride, padding)


def create_input_windows(group: ConvGroup) -> WindowLayout:
    """Returns the windows that `group` reads: one for each dense tap (im2col), or padded ones for depthwise filters."""
    output, block_count = group.convs[0].output, count_channel_blocks(group.source)
    if group.dense_taps is not None:
        return WindowLayout(
            group.dense_taps, group.stride, block_count, output.height, output.width, get_block_stride(output)
        )
    return create_padded_windows(_list_depthwise_taps(group), group.stride[0], output, block_count)


def create_grad_windows(group: ConvGroup) -> WindowLayout:
    """Returns the windows for the input gradient of `group`. They have no padding, and no tile overlaps two rows."""
    if group.dense_taps is not None:
        return create_input_windows(group)
    output, block_count = group.convs[0].output, count_channel_blocks(group.source)
    origins = tuple(list_phases(_list_depthwise_taps(group), group.stride[0]))
    row_stride = round_up(output.width, TILE_PIXELS)
    return WindowLayout(origins, group.stride, block_count, output.height, row_stride, output.height * row_stride)


def _list_depthwise_taps(group: ConvGroup) -> list[Offset]:
    return [tap for conv in group.convs if conv.depthwise for tap in conv.depthwise.taps]
