"""Plans a forward pass that needs neither gradients nor batch statistics, so the whole network is one stage.

A convolution runs on one band of rows at a time, and on one tile of output channels, whose weights are contiguous.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from timm_hdarts.backends.compiler.ir import ConvGroup, Filter, FusedConv, Graph, ParameterSlice, TensorNode, get_inputs
from timm_hdarts.backends.compiler.layout import round_up
from timm_hdarts.backends.cpu.calls import Address, AddressSpace, Arguments
from timm_hdarts.backends.cpu.emitter import BlockedMatrix, allocate_buffer, count_matrix_inputs, list_tile_widths
from timm_hdarts.backends.cpu.forward_planner import ForwardPlanner
from timm_hdarts.backends.cpu.kernels import data_movement, sparse_matmul
from timm_hdarts.backends.cpu.kernels.convolution import POINTWISE_CONV_KERNELS
from timm_hdarts.backends.cpu.kernels.registry import TILE_PIXELS
from timm_hdarts.backends.cpu.kernels.sparse_matmul import CHUNK_INPUTS, MASK_BYTES, SPARSE_MATMUL_KERNELS
from timm_hdarts.backends.cpu.simd import LANES, VECTOR_BYTES
from timm_hdarts.backends.cpu.windows import (
    LAYOUT,
    WindowLayout,
    count_channel_blocks,
    create_input_windows,
    get_block_stride,
)

_BAND_PIXELS = 400  # a band's intermediate values stay in the L2 cache, and outweigh packing its weights
_MIN_ROWS_PER_PADDING_ROW = 6
_MAX_BANDS = 32  # bounds the size of a plan, and the time to make it


class _OutputTile(NamedTuple):
    """Output blocks that one call computes, and the strides of their packed weights, in vectors."""

    first_block: int
    block_count: int
    block_stride: int
    input_stride: int


def list_bands(node: TensorNode, padding: int = 0) -> list[range]:
    """Returns the ranges of rows in which `node` is computed, by a filter that reaches `padding` rows beyond them."""
    min_rows = max(_BAND_PIXELS / node.width, _MIN_ROWS_PER_PADDING_ROW * padding, node.height / _MAX_BANDS)
    # A band ends with a whole tile, because a tile that overran it would race with the next band.
    row_multiple = TILE_PIXELS // math.gcd(node.width, TILE_PIXELS)
    band_rows = round_up(math.ceil(node.height / max(1, round(node.height / min_rows))), row_multiple)
    return [range(start, min(start + band_rows, node.height)) for start in range(0, node.height, band_rows)]


def is_sparse(group: ConvGroup, output: TensorNode) -> bool:
    """Returns whether the convolution of `group` that computes `output` skips the zeros of its ReLU."""
    is_wide = min(count_channel_blocks(output), sparse_matmul.MAX_TILE_BLOCKS) in SPARSE_MATMUL_KERNELS
    return group.relu and group.dense_taps is not None and is_wide


def _split_filters(group: ConvGroup, conv: FusedConv) -> Iterator[tuple[ConvGroup, FusedConv, int]]:
    """Yields separate convolutions, each with its first output block, for filters that share no block."""
    if len(conv.dense_filters) == 1 or any(weight.channel_offset % LANES for weight, _ in conv.dense_filters):
        yield group, conv, 0
        return
    for weight, taps in conv.dense_filters:
        output = TensorNode((weight.shape[0],), conv.output.height, conv.output.width)
        part = FusedConv(None, [Filter(weight._replace(channel_offset=0), taps)], output)
        yield replace(group, dense_taps=taps), part, weight.channel_offset // LANES


class InferencePlanner(ForwardPlanner):
    """Emits the forward pass of a batch, which packs the weights once for all its images.

    Args:
        graph: The graph to plan.
        channels_last: Whether the input and output tensors are in channels-last format.
    """

    def __init__(self, graph: Graph, channels_last: bool) -> None:
        self._packed_weights: dict[ParameterSlice, Address] = {}
        super().__init__(graph, channels_last)

    def _emit_input(self) -> None:
        """Converts the whole input only if it is needed: a convolution converts the rows of each band itself."""
        readers = [operation for operation in self.graph.operations if self.graph.input in get_inputs(operation)]
        if self.graph.input in self.graph.outputs or not all(isinstance(reader, ConvGroup) for reader in readers):
            super()._emit_input()

    def _emit_conv_group(self, group: ConvGroup) -> Iterator[TensorNode]:
        for rows in list_bands(group.convs[0].output, create_input_windows(group).padding):
            self._emit_band(group, rows)
        return (conv.output for conv in group.convs)

    def _emit_band(self, whole_group: ConvGroup, rows: range) -> None:
        source, gathered, masks = whole_group.source, {}, {}
        for whole_conv in whole_group.convs:
            for group, conv, first_block in _split_filters(whole_group, whole_conv):
                band = replace(conv, output=replace(conv.output, height=len(rows)))
                sparse, windows = is_sparse(group, band.output), _create_band_windows(group, band)
                is_stored = source.norm is None and source is not self.graph.input
                if sparse and is_stored and group.dense_taps == ((0, 0),) and group.stride == (1, 1):
                    a = self._get_band(source, rows)  # the masks apply the ReLU
                else:
                    if windows not in gathered:
                        gathered[windows] = self._emit_band_gather(group, windows, rows)
                    dense_input = self.emit_dense_input(source, band, gathered[windows], windows, rows.start)
                    a = BlockedMatrix(dense_input, get_block_stride(band.output))
                if sparse and a not in masks:
                    masks[a] = self._emit_masks(source, band, a)
                output = self._get_band(whole_conv.output, rows, first_block)
                self._emit_product(source, band, a, masks[a] if sparse else None, output)

    def _get_band(self, node: TensorNode, rows: range, first_block: int = 0) -> BlockedMatrix:
        offset = first_block * get_block_stride(node) + rows.start * node.width
        return BlockedMatrix(self.get_buffer(node).add_offset(offset * VECTOR_BYTES), get_block_stride(node))

    def _emit_band_gather(self, group: ConvGroup, windows: WindowLayout, rows: range) -> Address:
        source, top = group.source, rows.start * windows.stride[0]
        if source is self.graph.input:
            origin_rows = [top + row for row, _ in windows.origins]
            end_row = min(source.height, max(origin_rows) + (windows.height - 1) * windows.stride[0] + 1)
            source_rows = range(min(max(0, min(origin_rows)), source.height - 1), end_row)
            band, top = replace(source, height=len(source_rows)), top - source_rows.start
            self.emit_layout_conversion(source, self.get_buffer(band), Address(AddressSpace.INPUT), False, source_rows)
            group = replace(group, source=band)
        origins = tuple((top + row, column) for row, column in windows.origins)
        return self.emit_gather(self.get_gather_arguments(group), replace(windows, origins=origins))

    def _emit_masks(self, source: TensorNode, conv: FusedConv, a: BlockedMatrix) -> Address:
        input_count, row_count = count_matrix_inputs(source, conv), conv.output.pixel_count
        padded_indices = np.arange(round_up(input_count, CHUNK_INPUTS))
        is_channel = np.isin(
            padded_indices % (count_channel_blocks(source) * LANES), LAYOUT.compute_channel_indices(source)
        )
        is_valid = is_channel & (padded_indices < input_count)
        valid_masks = self.assembler.add_constant(np.packbits(is_valid, bitorder="little").view(np.int64))
        masks = allocate_buffer(len(is_valid) // CHUNK_INPUTS * row_count * MASK_BYTES // VECTOR_BYTES)
        self.emit_call(sparse_matmul.compute_masks, *a, row_count, input_count // LANES, valid_masks, masks)
        return masks

    def _emit_product(
        self, source: TensorNode, conv: FusedConv, a: BlockedMatrix, masks: Address | None, output: BlockedMatrix
    ) -> None:
        input_count, row_count = count_matrix_inputs(source, conv), conv.output.pixel_count
        tiles = _list_output_tiles(count_channel_blocks(conv.output), input_count, sparse=masks is not None)
        for tile in tiles:
            weights = self._emit_tile_weights(source, conv, tiles, tile)
            tile_output = output._replace(address=output.slice_blocks(tile.first_block, tile.block_count))
            if masks is None:
                segments = (input_count // round_up(source.segments[0], LANES), source.segments[0])
                b = BlockedMatrix(weights, tile.block_stride)
                self.emit_matmul(
                    POINTWISE_CONV_KERNELS, (*a, row_count, *segments), b, tile_output, tile.block_count, False
                )
            else:
                arguments = (math.ceil(input_count / CHUNK_INPUTS), masks, weights, *tile_output)
                self.emit_call(SPARSE_MATMUL_KERNELS[tile.block_count], *a, row_count, *arguments)

    def _emit_tile_weights(
        self, source: TensorNode, conv: FusedConv, tiles: list[_OutputTile], tile: _OutputTile
    ) -> Address:
        """Returns the packed weights of `tile`, one of the `tiles` of `conv`."""
        (weight, taps), *other_filters = conv.dense_filters
        input_count, first_channel = count_matrix_inputs(source, conv), tile.first_block * LANES
        if not other_filters and len(taps) == 1 and source.segments[0] >= LANES:
            channels = min(tile.block_count * LANES, weight.shape[0] - first_channel)
            rows = weight._replace(
                start=weight.start + first_channel * source.channels, shape=(channels, source.channels)
            )
            arguments = (channels, len(source.segments), source.segments[0], tile.block_stride, tile.input_stride)
            return self._emit_transposition(rows, tile.block_count * input_count, arguments)
        if weight not in self._packed_weights:
            first_blocks, _, block_strides, input_strides = np.repeat(tiles, [x.block_count for x in tiles], axis=0).T
            indices = []
            for parameter, outputs, inputs in LAYOUT.compute_matrix_indices(source, conv.dense_filters):
                block = outputs // LANES
                block_start = first_blocks[block] * input_count + (block - first_blocks[block]) * block_strides[block]
                indices.append(
                    (parameter, ((block_start + inputs * input_strides[block]) * LANES + outputs % LANES).ravel())
                )
            self._packed_weights[weight] = self._pack_parameters(len(first_blocks) * input_count, indices).address
        matrix = BlockedMatrix(self._packed_weights[weight], input_count)
        return matrix.slice_blocks(tile.first_block, tile.block_count)._replace(is_weight=True)

    def _emit_transposition(self, weight: ParameterSlice, vector_count: int, arguments: Arguments) -> Address:
        """Returns `vector_count` vectors that `transpose_weights` fills from `weight`, with its other `arguments`."""
        if weight not in self._packed_weights:
            packed = self.assembler.reserve_memory(AddressSpace.SHARED, vector_count * VECTOR_BYTES)
            source = self.get_parameter_address(weight)
            self._packing_calls.append((data_movement.transpose_weights, (source, packed, *arguments)))
            self._packed_weights[weight] = packed._replace(num_bytes=vector_count * VECTOR_BYTES, is_weight=True)
        return self._packed_weights[weight]


def _create_band_windows(group: ConvGroup, band: FusedConv) -> WindowLayout:
    """Returns the windows of `group` for the size of the output of `band`, at the top of the input."""
    windows = create_input_windows(replace(group, convs=[replace(conv, output=band.output) for conv in group.convs]))
    if windows.padding and band.output.height < group.convs[0].output.height:
        height = windows.height + windows.padding  # the padding rows hold pixels, so blocks cannot share them
        return replace(windows, height=height, block_stride=height * windows.row_stride)
    return windows


def _list_output_tiles(block_count: int, input_count: int, sparse: bool) -> list[_OutputTile]:
    widths = list_tile_widths(block_count, max(SPARSE_MATMUL_KERNELS if sparse else POINTWISE_CONV_KERNELS))
    return [
        _OutputTile(end - width, width, *((1, width) if sparse else (input_count, 1)))
        for width, end in zip(widths, accumulate(widths), strict=True)
    ]
