"""The channel-block layout and the BatchNorm coefficient fields of both targets.

Channels are grouped in blocks of `lanes`, and each segment of a node is padded with zeros to whole blocks. The block is
the outermost dimension and the lane the innermost, so a concatenation is its inputs in sequence.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from timm_hdarts.backends.compiler.ir import Filter, Normalization, ParameterSlice, TensorNode

# The BatchNorm coefficients of a node are a [block][field][lane] array with these fields. For the stored values x,
#   normalized = SCALE * x + SHIFT
#   grad_x     = SCALE * grad_normalized + GRAD_SLOPE * (x - center) + GRAD_OFFSET
# The center is MEAN on the CPU. It is 0 on CUDA, where GRAD_OFFSET includes the term of the mean.
BN_FIELD_COUNT = 8
SCALE, SHIFT, MEAN, INVERSE_STD, GRAD_SLOPE, GRAD_OFFSET, WEIGHT, BIAS = range(BN_FIELD_COUNT)

# Parameter slices, each with the index of each of its elements in a packed array.
PackedIndices = list[tuple[ParameterSlice, np.ndarray]]


def round_up(value: int, multiple: int) -> int:
    """Returns the smallest multiple of `multiple` that is at least `value`."""
    return -(-value // multiple) * multiple


@dataclass(frozen=True)
class ChannelLayout:
    """Index computations for blocks of `lanes` channels."""

    lanes: int

    def count_channel_blocks(self, node: TensorNode) -> int:
        """Returns the number of blocks that `node` occupies."""
        block_count = 0
        for channels in node.segments:
            block_count += -(-channels // self.lanes)
        return block_count

    def compute_concat_offsets(self, node: TensorNode) -> dict[TensorNode, int]:
        """Returns the first block of each input of `node`, or {} if `node` is not a concatenation."""
        return {source: index * self.count_channel_blocks(source) for index, source in enumerate(node.concat_inputs)}

    def compute_channel_indices(self, node: TensorNode) -> np.ndarray:
        """Returns the padded index of each channel of `node`."""
        ranges, start = [], 0
        for channels in node.segments:
            ranges.append(np.arange(start, start + channels))
            start += round_up(channels, self.lanes)
        return np.concatenate(ranges)

    def compute_blocked_indices(self, channel: np.ndarray, row: np.ndarray | int, row_count: int) -> np.ndarray:
        """Returns flat indices into a [block][row][lane] array.

        Args:
            channel: Padded channel indices.
            row: Row indices, which are broadcast against `channel`.
            row_count: The number of rows in each block.
        """
        return ((channel // self.lanes * row_count + row) * self.lanes + channel % self.lanes).ravel()

    def compute_depthwise_indices(self, source: TensorNode, tap_count: int) -> np.ndarray:
        """Returns the index of each element of a depthwise weight in a [block][tap][lane] array.

        Args:
            source: The input of the convolution.
            tap_count: The number of taps of the filter.
        """
        channels = self.compute_channel_indices(source)[:, None]
        return self.compute_blocked_indices(channels, np.arange(tap_count), tap_count)

    def compute_matrix_indices(
        self, source: TensorNode, filters: Sequence[Filter]
    ) -> list[tuple[ParameterSlice, np.ndarray, np.ndarray]]:
        """Maps dense filters to one weight matrix, whose input dimension is [tap][padded channel].

        Args:
            source: The input of the convolution.
            filters: The dense filters. Their taps are numbered consecutively.

        Returns:
            Each weight with its output and input indices, which broadcast to (out_channels, in_channels, tap_count).
        """
        channels = self.compute_channel_indices(source)[:, None]
        padded_channels, first_tap = self.count_channel_blocks(source) * self.lanes, 0
        indices = []
        for weight, taps in filters:
            output_indices = weight.channel_offset + np.arange(weight.shape[0])[:, None, None]
            input_indices = channels + np.arange(first_tap, first_tap + len(taps)) * padded_channels
            indices.append((weight, output_indices, input_indices))
            first_tap += len(taps)
        return indices

    def compute_norm_indices(
        self, norm: Normalization, weight_field: int = WEIGHT, bias_field: int = BIAS, field_count: int = BN_FIELD_COUNT
    ) -> PackedIndices:
        """Returns the indices of a normalization's parameters in a [block][field][lane] array.

        Args:
            norm: The normalization.
            weight_field: The field that holds the weight.
            bias_field: The field that holds the bias.
            field_count: The number of fields in each block.
        """
        indices = []
        for parameters, field in ((norm.weight, weight_field), (norm.bias, bias_field)):
            for parameter in parameters:
                channels = parameter.channel_offset + np.arange(parameter.numel)
                indices.append((parameter, self.compute_blocked_indices(channels, field, field_count)))
        return indices
