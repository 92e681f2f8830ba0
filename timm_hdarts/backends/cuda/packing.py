"""Packs a model's tensors into the kernels' layout, with one indexing operation for the whole model."""

from typing import NamedTuple

import numpy as np

from timm_hdarts.backends.compiler.ir import Graph, Normalization, ParameterSlice
from timm_hdarts.backends.compiler.layout import (
    BIAS,
    BN_FIELD_COUNT,
    INVERSE_STD,
    SCALE,
    SHIFT,
    WEIGHT,
    ChannelLayout,
    PackedIndices,
)
from timm_hdarts.backends.compiler.memory_planner import Buffer
from timm_hdarts.backends.cuda.descriptors import LANES
from timm_hdarts.backends.cuda.scheduler import AddressSpace, BufferView
from timm_hdarts.backends.cuda.steps import DepthwiseStep, PointwiseStep

LAYOUT = ChannelLayout(LANES)
count_channel_blocks = LAYOUT.count_channel_blocks


class PackedParameters(NamedTuple):
    """Parameters in the "param" space, with the index of each of their elements relative to `view`."""

    view: BufferView
    indices: PackedIndices


class ParameterPacker:
    """Defines the "state" space, and the indices that gather the "param" space from it.

    Args:
        graph: The graph whose tensors to pack.
        tensor_sizes: The element count of each tensor in `Guards.list_tensors`.

    Attributes:
        updated_tensors: The indices of the running statistics that the forward pass updates.
        tensor_order: The indices of all tensors in the order of the "state" space, starting with `updated_tensors`.
        constants: The scalars that follow the tensors in the "state" space.
        gather_indices: Consecutive chunks of the index in "state" of each element of "param".
    """

    def __init__(self, graph: Graph, tensor_sizes: list[int]) -> None:
        norms = [node.norm for node in graph.list_produced_nodes() if node.norm and node.norm.use_batch_stats]
        self.updated_tensors = sorted({stats.tensor_index for norm in norms for stats in norm.running_stats or ()})
        self.tensor_order = self.updated_tensors + sorted(set(range(len(tensor_sizes))) - set(self.updated_tensors))
        offsets = np.cumsum([0, *(tensor_sizes[index] for index in self.tensor_order)]).tolist()
        self._tensor_offsets = dict(zip(self.tensor_order, offsets, strict=False))
        self.constants = [0.0, 1.0]
        self._zero_offset, self._one_offset = offsets[-1], offsets[-1] + 1
        self.gather_indices: list[np.ndarray] = []
        self._param_size = 0

    def get_state_offset(self, parameter: ParameterSlice) -> int:
        """Returns the element offset of `parameter` in the "state" space."""
        return self._tensor_offsets[parameter.tensor_index] + parameter.start

    def add_constants(self, *values: float) -> int:
        """Appends `values` to the "state" space, and returns the element offset of the first."""
        self.constants += values
        return self._zero_offset + len(self.constants) - len(values)

    def pack_bn_coefficients(self, norm: Normalization, block_count: int) -> BufferView:
        """Packs the coefficients of `norm` for `block_count` blocks. Without statistics, the bias is the shift."""
        gather_indices = np.full((block_count, BN_FIELD_COUNT, LANES), self._zero_offset)
        gather_indices[:, [SCALE, INVERSE_STD, WEIGHT]] = self._one_offset
        indices = LAYOUT.compute_norm_indices(norm, bias_field=BIAS if norm.running_stats else SHIFT)
        return self._pack_parameters(gather_indices.ravel(), indices).view

    def pack_depthwise_weights(self, step: DepthwiseStep) -> PackedParameters:
        """Packs the weights of `step` as [block][tap][lane]."""
        tap_count = step.kernel_size**2
        indices = LAYOUT.compute_depthwise_indices(step.source, tap_count)
        numel = count_channel_blocks(step.source) * tap_count * LANES
        return self._pack_parameters(np.full(numel, self._zero_offset), [(step.weight, indices)])

    def pack_pointwise_weights(self, step: PointwiseStep) -> PackedParameters:
        """Packs the weights of `step` as [output channel][input channel]."""
        in_channels, out_channels = (count_channel_blocks(node) * LANES for node in (step.source, step.output))
        indices = [
            (weight, (outputs * in_channels + inputs).ravel())
            for weight, outputs, inputs in LAYOUT.compute_matrix_indices(step.conv_input, step.filters)
        ]
        return self._pack_parameters(np.full(out_channels * in_channels, self._zero_offset), indices)

    def _pack_parameters(self, gather_indices: np.ndarray, packed_indices: PackedIndices) -> PackedParameters:
        for parameter, indices in packed_indices:
            gather_indices[indices] = self.get_state_offset(parameter) + np.arange(parameter.numel)
        buffer: Buffer[AddressSpace] = Buffer("param", len(gather_indices) // LANES, self._param_size)
        self.gather_indices.append(gather_indices)
        self._param_size += buffer.size
        return PackedParameters(BufferView(buffer), packed_indices)
