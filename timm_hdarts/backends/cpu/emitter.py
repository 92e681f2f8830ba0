"""The buffers, packed parameters and kernel calls that the planners of every pass share."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from timm_hdarts.backends.compiler.ir import (
    ChannelGate,
    ConvGroup,
    Filter,
    FusedConv,
    Graph,
    Offset,
    ParameterSlice,
    Pool,
    TensorNode,
)
from timm_hdarts.backends.compiler.layout import BN_FIELD_COUNT, SCALE, PackedIndices, round_up
from timm_hdarts.backends.compiler.memory_planner import Buffer
from timm_hdarts.backends.cpu.assembler import Assembler
from timm_hdarts.backends.cpu.calls import Address, AddressSpace, Argument, Arguments, ParallelMode
from timm_hdarts.backends.cpu.kernels import batch_norm, data_movement
from timm_hdarts.backends.cpu.kernels.convolution import DEPTHWISE_CONV_KERNELS, POINTWISE_CONV_KERNELS
from timm_hdarts.backends.cpu.kernels.registry import TILE_PIXELS
from timm_hdarts.backends.cpu.simd import FLOAT_BYTES, LANES, VECTOR_BYTES
from timm_hdarts.backends.cpu.windows import (
    LAYOUT,
    WindowLayout,
    count_channel_blocks,
    count_vectors,
    get_block_stride,
)

WORKER_ARGUMENTS = (Address(AddressSpace.WORKER_COUNT), Address(AddressSpace.WORKER_STRIDE))


class PackedParameters(NamedTuple):
    """Parameters in the kernels' layout. Each slice is listed with the address of its int32 packed indices."""

    address: Address
    num_bytes: int
    slices: list[tuple[ParameterSlice, int]]


class BlockedMatrix(NamedTuple):
    """A [block][row][lane] operand of a matrix product."""

    address: Address
    block_stride: int

    def slice_blocks(self, first_block: int, block_count: int) -> Address:
        """Returns the address of the `block_count` blocks that start at `first_block`."""
        block_bytes = self.block_stride * VECTOR_BYTES
        return self.address.add_offset(first_block * block_bytes, block_count * block_bytes)


def allocate_buffer(vector_count: int) -> Address:
    """Returns a per-image buffer of `vector_count` vectors, padded because the last tile may overrun it."""
    buffer = Buffer(AddressSpace.SCRATCH, (vector_count + TILE_PIXELS) * VECTOR_BYTES)
    return Address(buffer, 0, vector_count * VECTOR_BYTES)


def allocate_buffer_like(node: TensorNode) -> Address:
    """Returns a per-image buffer with the size of `node`."""
    return allocate_buffer(count_vectors(node))


def batch_terms(terms: Sequence[Arguments], *padding: Argument) -> Iterator[list[Argument]]:
    """Yields the flattened arguments of `TERMS_PER_CALL` terms at a time.

    Args:
        terms: The arguments of each term, starting with its activations and BatchNorm coefficients.
        padding: The remaining arguments of the terms that fill the last call, which reread the last activations.
    """
    for start in range(0, len(terms), batch_norm.TERMS_PER_CALL):
        batch = list(terms[start : start + batch_norm.TERMS_PER_CALL])
        batch += [(*batch[-1][:2], *padding)] * (batch_norm.TERMS_PER_CALL - len(batch))
        yield [argument for term in batch for argument in term]


def list_tile_widths(block_count: int, max_width: int = 3) -> list[int]:
    """Splits `block_count` output blocks into the fewest tiles of at most `max_width`, as equal as possible."""
    tile_count = -(-block_count // max_width)
    return [(block_count + index) // tile_count for index in reversed(range(tile_count))]


def count_matrix_inputs(source: TensorNode, conv: FusedConv) -> int:
    """Returns the input dimension of the weight matrix of `conv`: the padded channels of `source` for each tap."""
    return sum(len(dense.taps) for dense in conv.dense_filters) * count_channel_blocks(source) * LANES


class Emitter:
    """Allocates the buffers of a graph, and emits kernel calls into `assembler`.

    Args:
        graph: The graph to plan.
        channels_last: Whether the input and output tensors are in channels-last format.
    """

    def __init__(self, graph: Graph, channels_last: bool) -> None:
        self.graph, self._channels_last = graph, channels_last
        self.assembler = Assembler()
        self.emit_call = self.assembler.emit_call
        consumed_nodes, produced_nodes = graph.list_consumed_nodes(), graph.list_produced_nodes()
        # For each input of a concatenation: the concatenation, and the byte offset in its buffer.
        self.concat_aliases = {
            source: (concat, first_block * get_block_stride(source) * VECTOR_BYTES)
            for concat in consumed_nodes
            for source, first_block in LAYOUT.compute_concat_offsets(concat).items()
        }
        self.bn_coefficients: dict[TensorNode, PackedParameters] = {}
        self.depthwise_weights: dict[Filter, PackedParameters] = {}
        self.dense_weights: dict[FusedConv, PackedParameters] = {}
        self._buffers: dict[TensorNode, Address] = {}
        max_block_count = max(map(count_channel_blocks, consumed_nodes + produced_nodes))
        identity = np.zeros((max_block_count, BN_FIELD_COUNT, LANES), np.float32)
        identity[:, SCALE] = 1
        self.identity_bn = self.assembler.add_constant(identity)
        self._zero, self._one = (self.assembler.add_constant(np.full(1, value, np.float32)) for value in (0, 1))

        self._packing_calls = self.assembler.begin_stage(ParallelMode.PER_CALL)

    def get_buffer(self, node: TensorNode) -> Address:
        """Returns the address of the values of `node` before normalization. The first call allocates them."""
        if node in self.concat_aliases:
            concat, offset = self.concat_aliases[node]
            return self.get_buffer(concat).add_offset(offset, count_vectors(node) * VECTOR_BYTES)
        if node not in self._buffers:
            self._buffers[node] = allocate_buffer_like(node)
        return self._buffers[node]

    def get_bn_coefficients(self, node: TensorNode) -> Argument:
        """Returns the address of the BatchNorm coefficients of `node`. The first call packs its weight and bias."""
        if node.norm is None:
            return self.identity_bn
        if node not in self.bn_coefficients:
            vector_count = count_channel_blocks(node) * BN_FIELD_COUNT
            self.bn_coefficients[node] = self._pack_parameters(vector_count, LAYOUT.compute_norm_indices(node.norm))
        return self.bn_coefficients[node].address

    def get_sum_coefficient(self, index: int | None) -> Argument:
        """Returns the address of the current image's sum coefficient at `index`, or that of 1 for None."""
        return self._one if index is None else Address(AddressSpace.COEFFICIENTS, index * FLOAT_BYTES)

    def get_input_arguments(self, node: TensorNode) -> Arguments:
        """Returns `(x_ptr, bn_ptr, block_count, block_stride)` for a kernel that reads `node`."""
        return self.get_buffer(node), self.get_bn_coefficients(node), count_channel_blocks(node), get_block_stride(node)

    def get_gather_arguments(self, group: ConvGroup) -> Arguments:
        """Returns the arguments of `gather_window` and `scatter_window_grad` that describe the input of `group`."""
        return *self.get_input_arguments(group.source), group.source.height, group.source.width, group.relu

    def get_pool_arguments(self, pool: Pool) -> Arguments:
        """Returns the arguments of `pool_forward` for `pool`, which also start those of `pool_backward`."""
        source = (*self.get_input_arguments(pool.source), pool.source.height, pool.source.width)
        return *source, pool.is_max, pool.stride, self.get_buffer(pool.output), get_block_stride(pool.output)

    def get_gate_arguments(self, gate: ChannelGate) -> Arguments:
        """Returns the arguments that describe the inputs of `gate`, which start those of both its kernels."""
        return *self.get_input_arguments(gate.source), gate.source.pixel_count, self.get_buffer(gate.logits)

    def reserve_bn_sums(self, node: TensorNode) -> Address:
        """Returns new per-worker accumulators for the two BatchNorm sums of each channel of `node`."""
        num_bytes = count_channel_blocks(node) * batch_norm.SUMS_BYTES_PER_BLOCK
        return self.assembler.reserve_memory(AddressSpace.ACCUMULATORS, num_bytes)

    def pack_dense_weights(self, source: TensorNode, conv: FusedConv, transposed: bool) -> PackedParameters:
        """Packs dense filters as an [output block][input][lane] matrix.

        Args:
            source: The input of the convolution.
            conv: The convolution.
            transposed: Whether to pack [input block][output][lane] instead, for the input gradient.
        """
        input_count, output_count = count_matrix_inputs(source, conv), count_channel_blocks(conv.output) * LANES
        indices = []
        for weight, outputs, inputs in LAYOUT.compute_matrix_indices(source, conv.dense_filters):
            channel, row, row_count = (inputs, outputs, output_count) if transposed else (outputs, inputs, input_count)
            indices.append((weight, LAYOUT.compute_blocked_indices(channel, row, row_count)))
        return self._pack_parameters(input_count * output_count // LANES, indices)

    def emit_layout_conversion(
        self, node: TensorNode, buffer: Address, tensor: Address, to_tensor: bool, rows: range | None = None
    ) -> None:
        """Emits a copy between the blocked layout and a PyTorch tensor.

        Args:
            node: A node with the shape of the data.
            buffer: The blocked data.
            tensor: The current image of the PyTorch tensor.
            to_tensor: Whether to copy from `buffer` to `tensor`, instead of the reverse.
            rows: The only rows to copy, if `buffer` holds no others.
        """
        strides = (1, node.channels) if self._channels_last else (node.pixel_count, 1)
        if rows is not None:
            node = replace(node, height=len(rows))
            tensor = tensor.add_offset(rows.start * node.width * strides[1] * FLOAT_BYTES)
        if not to_tensor and node.channels < count_channel_blocks(node) * LANES:
            self.emit_call(data_movement.fill_zeros, buffer, count_vectors(node))
        channel_indices = self.assembler.add_constant(LAYOUT.compute_channel_indices(node).astype(np.int32))
        blocked = (buffer, get_block_stride(node), node.pixel_count, node.channels, channel_indices)
        self.emit_call(data_movement.convert_layout, *blocked, tensor, *strides, to_tensor)

    def emit_window_calls(
        self, kernel: Any, source: Arguments, windows: WindowLayout, buffer: Address, *extra_arguments: Argument
    ) -> None:
        """Emits one call for each window.

        Args:
            kernel: `gather_window` or `scatter_window_grad`.
            source: The arguments that describe the input.
            windows: The layout of the windows.
            buffer: The address of the first window.
            extra_arguments: The arguments after those that describe the window.
        """
        geometry = (windows.block_stride, windows.height, windows.row_stride)
        for index, origin in enumerate(windows.origins):
            window = buffer.add_offset(index * windows.window_size * VECTOR_BYTES)
            self.emit_call(kernel, *source, *origin, *windows.stride, window, *geometry, *extra_arguments)

    def emit_gather(self, source: Arguments, windows: WindowLayout) -> Address:
        """Emits a copy of the input that `source` describes into `windows`, and returns the address of the copy."""
        trailing_padding = windows.trailing_padding
        buffer = allocate_buffer(windows.total_size + trailing_padding)
        self.emit_window_calls(data_movement.gather_window, source, windows, buffer)
        if trailing_padding:
            self.emit_call(
                data_movement.fill_zeros, buffer.add_offset(windows.total_size * VECTOR_BYTES), trailing_padding
            )
        return buffer

    def emit_depthwise_conv(
        self,
        kernels: dict[tuple[int, int], Any],
        gathered: Address,
        windows: WindowLayout,
        input_rows: range,
        node: TensorNode,
        taps: dict[int, Offset],
        *arguments: Argument,
    ) -> None:
        """Emits a depthwise convolution or its weight gradient, with the fastest kernel that accepts its taps.

        Args:
            kernels: The kernels, by the length and spacing of their runs of taps.
            gathered: The padded input.
            windows: Its layout.
            input_rows: The input rows that are not padding. The first output row is centered on row 0.
            node: A node with the height and width of the output.
            taps: The input offset for each weight index.
            arguments: The kernel's arguments from `weight_ptr` on.
        """
        table = np.array(sorted((windows.get_tap_offset(tap), index) for index, tap in taps.items()), np.int32)
        run_length, spacing = next(
            (length, spacing)
            for length, spacing in kernels
            if len(taps) % length == 0 and (np.diff(table[:, 0].reshape(-1, length)) == spacing).all()
        )
        rows = np.arange(node.height)[:, None] * windows.stride[0] + [taps[index][0] for index in table[:, 1]]
        is_valid = (input_rows.start <= rows) & (rows < input_rows.stop)
        is_used = is_valid.reshape(node.height, -1, run_length).max(2)
        tap_ranges = np.stack([is_used.argmax(1), is_used.shape[1] - is_used[:, ::-1].argmax(1)], 1) * run_length
        source = (gathered, windows.block_stride, windows.row_stride, windows.block_count, node.height, node.width)
        tables = map(self.assembler.add_constant, (table, tap_ranges.astype(np.int32)))
        self.emit_call(kernels[run_length, spacing], *source, *tables, *arguments)

    def emit_matmul(
        self,
        kernels: dict[int, Any],
        a: Arguments,
        b: BlockedMatrix,
        output: BlockedMatrix,
        block_count: int,
        accumulate: bool,
        row_gaps: tuple[int, int] = (0, 0),
    ) -> None:
        """Emits `output (+)= a @ b`.

        Args:
            kernels: The matrix product kernels, by the number of blocks in a tile.
            a: `(a_ptr, a_block_stride, row_count, segment_count, segment_length)`.
            b: The right operand.
            output: The result.
            block_count: The number of blocks in `b` and in `output`.
            accumulate: Whether to add to `output`.
            row_gaps: `(output_width, output_gap)`, if the rows of `output` are padded.
        """
        first_block = 0
        for tile_blocks, tiles in groupby(list_tile_widths(block_count)):
            run_length = sum(tiles)
            b_arguments = (b.slice_blocks(first_block, run_length), b.block_stride, run_length)
            output_arguments = (output.slice_blocks(first_block, run_length), output.block_stride, accumulate)
            self.emit_call(kernels[tile_blocks], *a, *b_arguments, *output_arguments, *row_gaps)
            first_block += run_length

    def emit_weighted_sum(
        self, terms: Sequence[Arguments], node: TensorNode, output: Address, accumulate: bool, pixel_count: int = 0
    ) -> None:
        """Emits a weighted sum.

        Args:
            terms: The addresses of each term's activations, BatchNorm coefficients and sum coefficient.
            node: A node with the shape of the terms.
            output: The result.
            accumulate: Whether to add to `output`.
            pixel_count: The number of pixels to sum in each block, or 0 for all.
        """
        shape = (count_channel_blocks(node), get_block_stride(node), pixel_count or node.pixel_count)
        for index, batch in enumerate(batch_terms(terms, self._zero)):
            self.emit_call(batch_norm.weighted_sum, *batch, *shape, output, accumulate or index > 0)

    def emit_dense_input(
        self, source: TensorNode, conv: FusedConv, gathered: Address, windows: WindowLayout, first_row: int = 0
    ) -> Address:
        """Emits the depthwise filter, if any, and returns the input of the dense filters.

        The backward pass recomputes this instead of saving it.

        Args:
            source: The input of the convolution.
            conv: The convolution.
            gathered: The windows of `source`.
            windows: Their layout.
            first_row: The output row at which the windows start.
        """
        if conv.depthwise is None:
            return gathered
        (weight, taps), block_stride = conv.depthwise, get_block_stride(conv.output)
        if conv.depthwise not in self.depthwise_weights:
            indices = LAYOUT.compute_depthwise_indices(source, len(taps))
            self.depthwise_weights[conv.depthwise] = self._pack_parameters(
                windows.block_count * len(taps), [(weight, indices)]
            )
        buffer = allocate_buffer(windows.block_count * block_stride)
        top = first_row * windows.stride[0]
        geometry = (gathered, windows, range(-top, source.height - top), conv.output, dict(enumerate(taps)))
        weights = (self.depthwise_weights[conv.depthwise].address, len(taps))
        self.emit_depthwise_conv(
            DEPTHWISE_CONV_KERNELS, *geometry, *weights, buffer, block_stride, conv.output.width, False
        )
        return buffer

    def emit_pointwise_conv(
        self, source: TensorNode, conv: FusedConv, dense_input: Address, weights: Address, output: BlockedMatrix
    ) -> None:
        """Emits the dense filters of `conv` as one matrix product.

        Args:
            source: The input of the convolution.
            conv: The convolution.
            dense_input: The result of `emit_dense_input`.
            weights: The packed dense filters.
            output: The result.
        """
        node, input_count, segment_length = conv.output, count_matrix_inputs(source, conv), source.segments[0]
        segment_count = input_count // round_up(segment_length, LANES)
        self.emit_matmul(
            POINTWISE_CONV_KERNELS,
            a=(dense_input, get_block_stride(node), node.pixel_count, segment_count, segment_length),
            b=BlockedMatrix(weights, input_count),
            output=output,
            block_count=count_channel_blocks(node),
            accumulate=False,
        )

    def get_parameter_address(self, parameter: ParameterSlice) -> Address:
        """Returns the address of a slice of one of the graph's tensors, in PyTorch's layout."""
        space = AddressSpace.TENSORS + len(self.graph.outputs) + parameter.tensor_index
        return Address(space, parameter.start * FLOAT_BYTES)

    def _pack_parameters(self, vector_count: int, packed_indices: PackedIndices) -> PackedParameters:
        address = self.assembler.reserve_memory(AddressSpace.SHARED, vector_count * VECTOR_BYTES)
        slices = []
        for parameter, indices in packed_indices:
            indices_ptr = self.assembler.add_constant(indices.astype(np.int32))
            slices.append((parameter, indices_ptr))
            arguments = (self.get_parameter_address(parameter), parameter.numel, indices_ptr, address)
            self._packing_calls.append((data_movement.pack_parameter, arguments))
        return PackedParameters(address, vector_count * VECTOR_BYTES, slices)
