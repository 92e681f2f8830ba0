"""Plans a graph's backward pass: the forward stages in reverse, computing only the required gradients."""

from collections import Counter, defaultdict
from typing import NamedTuple

from timm_hdarts.backends.compiler.grad_analysis import GradAnalysis, RequiresGrad
from timm_hdarts.backends.compiler.ir import (
    ChannelGate,
    ConvGroup,
    FusedConv,
    GlobalPool,
    Operation,
    Pool,
    TensorNode,
    WeightedSum,
    get_inputs,
    get_outputs,
)
from timm_hdarts.backends.cpu.calls import Address, AddressSpace, Argument, Arguments, ParallelMode
from timm_hdarts.backends.cpu.emitter import (
    WORKER_ARGUMENTS,
    BlockedMatrix,
    PackedParameters,
    allocate_buffer,
    allocate_buffer_like,
    batch_terms,
    count_matrix_inputs,
)
from timm_hdarts.backends.cpu.forward_planner import ForwardPlanner
from timm_hdarts.backends.cpu.kernels import batch_norm, convolution, data_movement, pooling, squeeze_excite
from timm_hdarts.backends.cpu.kernels.registry import TILE_PIXELS
from timm_hdarts.backends.cpu.simd import FLOAT_BYTES, LANES, VECTOR_BYTES
from timm_hdarts.backends.cpu.windows import (
    WindowLayout,
    count_channel_blocks,
    count_vectors,
    create_grad_windows,
    create_input_windows,
    create_padded_windows,
    get_block_stride,
    list_phases,
)


class _Gradient(NamedTuple):
    """The gradient of a normalized node: a sum coefficient times `buffer`, so that a term can alias its sum's."""

    buffer: Address
    coefficient_index: int | None = None


class _GradWindows(NamedTuple):
    """The gradient of the windows that a `ConvGroup` reads, and the indices of the windows that have been written."""

    buffer: Address
    layout: WindowLayout
    written: set[int]

    def get_address(self, index: int) -> Address:
        return self.buffer.add_offset(index * self.layout.window_size * VECTOR_BYTES)


class BackwardPlanner:
    """Emits the backward pass into the assembler of a forward pass.

    Args:
        forward: The planned forward pass.
        needs_input_grad: The inputs that require a gradient.
        tensor_sizes: The element count of each tensor in `Guards.list_tensors`.

    Attributes:
        grad_offsets: By tensor index, the offset of each parameter's gradient in GRAD_PARAMETERS, in floats.
    """

    def __init__(self, forward: ForwardPlanner, needs_input_grad: RequiresGrad, tensor_sizes: list[int]) -> None:
        self.grad_offsets: dict[int, int] = {}
        self._forward, self._assembler, self._emit_call = forward, forward.assembler, forward.emit_call
        self._needs_input_grad, self._tensor_sizes = needs_input_grad, tensor_sizes
        graph = forward.graph
        self._analysis = GradAnalysis(graph, needs_input_grad)
        self._use_counts = Counter(graph.list_consumed_nodes())
        self._pending_use_counts = self._use_counts.copy()
        self._sum_outputs = {operation.output for operation in graph.operations if isinstance(operation, WeightedSum)}
        self._grads: dict[TensorNode, _Gradient] = {}
        self._bn_sums: dict[TensorNode, Address] = {}
        self._pending_reductions: dict[Arguments, list[Arguments]] = defaultdict(list)  # terms, by shared arguments
        self._padded_grads: dict[tuple[WindowLayout, int], Address] = {}  # by layout and width
        self._parameter_grads: list[tuple[PackedParameters, Address]] = []

        self._assembler.begin_backward()
        with self._assembler.zero_accumulators():
            self._emit_stages()

    def _emit_stages(self) -> None:
        forward, images = self._forward, self._forward.graph.input
        for stage in reversed(forward.stages):
            outputs = [node for operation in stage for node in get_outputs(operation)]
            self._emit_finalize_batch_norms([node for node in outputs if node.uses_batch_stats])
            self._assembler.begin_stage(ParallelMode.PER_IMAGE)
            if stage is forward.stages[-1]:
                self._emit_grad_outputs()
            for operation in reversed(stage):
                self._emit_backward(operation)
                self._emit_grad_reductions()
        if self._needs_input_grad.images:
            grad_input = self._get_initialized_grad(images)
            forward.emit_layout_conversion(images, grad_input, Address(AddressSpace.GRAD_INPUT), to_tensor=True)
        self._emit_finalize_batch_norms(list(self._bn_sums))
        self._emit_unpack_parameter_grads()

    def _get_grad(self, node: TensorNode) -> _Gradient | None:
        """Returns None if no consumer of `node` has written a gradient yet."""
        if node not in self._forward.concat_aliases:
            return self._grads.get(node)
        concat, offset = self._forward.concat_aliases[node]
        if concat not in self._grads:
            return None
        return _Gradient(self._grads[concat].buffer.add_offset(offset, count_vectors(node) * VECTOR_BYTES))

    def _get_grad_destination(self, node: TensorNode) -> tuple[Address, bool]:
        """Returns the gradient buffer of `node`, and whether it has been written, so that a kernel must add to it."""
        if (grad := self._get_grad(node)) is not None:
            return grad.buffer, True
        self._grads[node] = _Gradient(allocate_buffer_like(node))
        return self._grads[node].buffer, False

    def _get_initialized_grad(self, node: TensorNode) -> Address:
        """Returns the gradient buffer of `node`, after emitting a call that zeroes it if it has not been written."""
        buffer, is_written = self._get_grad_destination(node)
        if not is_written:
            self._emit_call(data_movement.fill_zeros, buffer, count_vectors(node))
        return buffer

    def _accumulate_grad(self, node: TensorNode, grad: _Gradient) -> None:
        term = (grad.buffer, self._forward.identity_bn, self._forward.get_sum_coefficient(grad.coefficient_index))
        self._forward.emit_weighted_sum([term], node, *self._get_grad_destination(node))

    def _queue_grad_reduction(self, node: TensorNode, grad: _Gradient, include_bn_sums: bool) -> None:
        """Queues the reductions of `grad` for its sum coefficient and, optionally, for the BatchNorm of `node`."""
        forward, analysis, index = self._forward, self._analysis, grad.coefficient_index
        sums: Argument = 0
        if include_bn_sums and node in analysis.nodes and (node.uses_batch_stats or analysis.requires_norm_grad(node)):
            sums = self._bn_sums[node] = forward.reserve_bn_sums(node)
        grad_coefficient: Argument = 0
        if index is not None and analysis.requires_coefficient_grad(index):
            grad_coefficient = Address(AddressSpace.GRAD_COEFFICIENTS, index * FLOAT_BYTES)
        if sums != 0 or grad_coefficient != 0:
            term = (forward.get_buffer(node), forward.get_bn_coefficients(node), forward.get_sum_coefficient(index))
            shared_arguments = (count_channel_blocks(node), get_block_stride(node), node.pixel_count, grad.buffer)
            self._pending_reductions[shared_arguments].append((*term, sums, grad_coefficient))

    def _emit_grad_reductions(self) -> None:
        for shared_arguments, terms in self._pending_reductions.items():
            if len(terms) % batch_norm.TERMS_PER_CALL == 1:
                self._emit_call(batch_norm.accumulate_term_grad_sums, *terms.pop(), *shared_arguments)
            for batch in batch_terms(terms, 0, 0, 0):
                self._emit_call(batch_norm.accumulate_grad_sums, *batch, *shared_arguments)
        self._pending_reductions.clear()

    def _complete_use(self, node: TensorNode) -> None:
        """Counts one consumer of `node` as done. After the last one its gradient is final, and can be reduced."""
        self._pending_use_counts[node] -= 1
        if not self._pending_use_counts[node] and (grad := self._get_grad(node)) is not None:
            self._queue_grad_reduction(node, grad, include_bn_sums=True)

    def _emit_grad_outputs(self) -> None:
        for index, node in enumerate(self._forward.graph.outputs):
            if node in self._analysis.nodes:
                buffer, tensor = allocate_buffer_like(node), Address(AddressSpace.TENSORS + index)
                self._forward.emit_layout_conversion(node, buffer, tensor, to_tensor=False)
                self._accumulate_grad(node, _Gradient(buffer))
            self._complete_use(node)
        self._emit_grad_reductions()

    def _emit_finalize_batch_norms(self, nodes: list[TensorNode]) -> None:
        self._assembler.begin_stage(ParallelMode.PER_CALL)
        for node in nodes:
            if (sums := self._bn_sums.pop(node, None)) is not None:
                packed = self._forward.bn_coefficients[node]
                grad_bn = self._reserve_parameter_grad(packed) if self._analysis.requires_norm_grad(node) else 0
                shape = (node.channels, node.pixel_count, Address(AddressSpace.BATCH_SIZE))
                arguments = (packed.address, *shape, sums, *WORKER_ARGUMENTS, node.uses_batch_stats, grad_bn)
                self._emit_call(batch_norm.finalize_batch_norm_backward, *arguments)

    def _emit_backward_batch_norm(self, node: TensorNode) -> Address:
        """Returns the gradient of the values of `node` before normalization."""
        grad = self._get_grad(node)
        assert grad is not None
        if node.norm is None and grad.coefficient_index is None:
            return grad.buffer
        source, grad_pre_norm = self._forward.get_input_arguments(node), allocate_buffer_like(node)
        coefficient = self._forward.get_sum_coefficient(grad.coefficient_index)
        self._emit_call(
            batch_norm.batch_norm_backward, *source, node.pixel_count, coefficient, grad.buffer, grad_pre_norm
        )
        return grad_pre_norm

    def _emit_backward(self, operation: Operation) -> None:
        if isinstance(operation, WeightedSum):
            self._emit_backward_sum(operation)
            return
        inputs = get_inputs(operation)
        if isinstance(operation, ConvGroup):
            self._emit_backward_conv_group(operation)
        elif self._get_grad(operation.output) is not None and not self._analysis.nodes.isdisjoint(inputs):
            match operation:
                case Pool():
                    self._emit_backward_pool(operation)
                case GlobalPool():
                    self._emit_backward_global_pool(operation)
                case ChannelGate():
                    self._emit_backward_gate(operation)
        for node in inputs:
            self._complete_use(node)

    def _emit_backward_sum(self, operation: WeightedSum) -> None:
        grad_output = self._get_grad(operation.output) if operation.output in self._analysis.nodes else None
        for node, coefficient_index in operation.terms:
            if grad_output is not None:
                grad, needs_grad = _Gradient(grad_output.buffer, coefficient_index), node in self._analysis.nodes
                if needs_grad and self._use_counts[node] == 1 and node not in self._sum_outputs:
                    self._grads[node] = grad
                else:
                    self._queue_grad_reduction(node, grad, include_bn_sums=False)
                    if needs_grad:
                        self._accumulate_grad(node, grad)
            self._complete_use(node)

    def _emit_backward_pool(self, pool: Pool) -> None:
        arguments = self._forward.get_pool_arguments(pool)
        grad_output = self._emit_backward_batch_norm(pool.output)
        self._emit_call(pooling.pool_backward, *arguments, grad_output, self._get_initialized_grad(pool.source))

    def _emit_backward_global_pool(self, pool: GlobalPool) -> None:
        source = pool.source
        shape = (count_channel_blocks(source), get_block_stride(source), source.pixel_count)
        grad_output = self._emit_backward_batch_norm(pool.output)
        self._emit_call(squeeze_excite.global_pool_backward, *shape, grad_output, self._get_initialized_grad(source))

    def _emit_backward_gate(self, gate: ChannelGate) -> None:
        inputs = self._forward.get_gate_arguments(gate)
        grad_output = self._emit_backward_batch_norm(gate.output)
        grad_logits, _ = self._get_grad_destination(gate.logits)
        grad_input = self._get_grad_destination(gate.source)
        self._emit_call(squeeze_excite.channel_gate_backward, *inputs, grad_output, grad_logits, *grad_input)

    def _emit_backward_conv_group(self, group: ConvGroup) -> None:
        forward, analysis, source = self._forward, self._analysis, group.source
        windows, grad_layout = create_input_windows(group), create_grad_windows(group)
        grad_windows = _GradWindows(allocate_buffer(grad_layout.total_size), grad_layout, set())
        gathered: Address | None = None
        for conv in group.convs:
            if conv.output not in self._grads:
                continue
            grad_output = self._emit_backward_batch_norm(conv.output)
            needs_dense_grad = analysis.requires_grad([dense.weight for dense in conv.dense_filters])
            needs_depthwise_grad = conv.depthwise is not None and analysis.requires_grad([conv.depthwise.weight])
            if gathered is None and (needs_dense_grad or needs_depthwise_grad):
                gathered = forward.emit_gather(forward.get_gather_arguments(group), windows)
            if gathered is not None and needs_dense_grad:
                dense_input = forward.emit_dense_input(source, conv, gathered, windows)
                self._emit_dense_grad_weight(source, conv, dense_input, grad_output)
            if source not in analysis.nodes and not needs_depthwise_grad:
                continue
            if conv.depthwise is None:
                grad_input = BlockedMatrix(grad_windows.buffer, get_block_stride(conv.output))
                self._emit_dense_grad_input(source, conv, grad_output, grad_input, bool(grad_windows.written))
                grad_windows.written.update(range(len(grad_layout.origins)))
                continue
            self._emit_backward_depthwise(
                source,
                conv,
                grad_output,
                windows,
                gathered=gathered if needs_depthwise_grad else None,
                grad_windows=grad_windows if source in analysis.nodes else None,
            )
        if grad_windows.written:
            self._emit_scatter(group, grad_windows)

    def _emit_dense_grad_weight(
        self, source: TensorNode, conv: FusedConv, dense_input: Address, grad_output: Address
    ) -> None:
        input_count, block_stride = count_matrix_inputs(source, conv), get_block_stride(conv.output)
        row_count = input_count - (-source.segments[-1] % LANES)  # the last lanes are padding
        self._forward.emit_matmul(
            convolution.POINTWISE_GRAD_WEIGHT_KERNELS,
            a=(dense_input, block_stride, row_count, 1, conv.output.pixel_count),
            b=BlockedMatrix(grad_output, block_stride),
            output=BlockedMatrix(self._reserve_parameter_grad(self._forward.dense_weights[conv]), input_count),
            block_count=count_channel_blocks(conv.output),
            accumulate=True,
        )

    def _emit_dense_grad_input(
        self,
        source: TensorNode,
        conv: FusedConv,
        grad_output: Address,
        grad_input: BlockedMatrix,
        accumulate: bool,
        row_gaps: tuple[int, int] = (0, 0),
    ) -> None:
        node, block_stride = conv.output, get_block_stride(conv.output)
        weights = self._forward.pack_dense_weights(source, conv, transposed=True)
        self._forward.emit_matmul(
            convolution.POINTWISE_CONV_KERNELS,
            a=(grad_output, block_stride, node.pixel_count, 1, node.channels),
            b=BlockedMatrix(weights.address, count_channel_blocks(node) * LANES),
            output=grad_input,
            block_count=count_matrix_inputs(source, conv) // LANES,
            accumulate=accumulate,
            row_gaps=row_gaps,
        )

    def _emit_padded_grad(
        self, source: TensorNode, conv: FusedConv, grad_output: Address, layout: WindowLayout
    ) -> Address:
        """Returns the gradient of the depthwise filter's output, in the padded `layout`."""
        node, block_stride = conv.output, get_block_stride(conv.output)
        if node.width % TILE_PIXELS:
            grad = allocate_buffer(layout.block_count * block_stride)
            self._emit_dense_grad_input(source, conv, grad_output, BlockedMatrix(grad, block_stride), False)
            arguments = (grad, self._forward.identity_bn, layout.block_count, block_stride, node.height, node.width)
            return self._forward.emit_gather((*arguments, False), layout)
        key = (layout, node.width)
        if key not in self._padded_grads:  # accumulators start as zeros, and no call overwrites the padding
            num_bytes = (layout.total_size + layout.trailing_padding + TILE_PIXELS) * VECTOR_BYTES
            self._padded_grads[key] = self._assembler.reserve_memory(AddressSpace.ACCUMULATORS, num_bytes)
        first_pixel = self._padded_grads[key].add_offset(layout.get_tap_offset((0, 0)) * VECTOR_BYTES)
        row_gaps = (node.width, layout.row_stride - node.width)
        self._emit_dense_grad_input(
            source, conv, grad_output, BlockedMatrix(first_pixel, layout.block_stride), False, row_gaps
        )
        return self._padded_grads[key]

    def _emit_backward_depthwise(
        self,
        source: TensorNode,
        conv: FusedConv,
        grad_output: Address,
        windows: WindowLayout,
        gathered: Address | None,
        grad_windows: _GradWindows | None,
    ) -> None:
        """Emits the weight gradient if `gathered` is given, and the input gradient if `grad_windows` is given.

        The input gradient is a convolution with the flipped taps, for one phase of the input at a time.
        """
        assert conv.depthwise is not None
        forward, node, taps = self._forward, conv.output, conv.depthwise.taps
        stride, block_count = windows.stride[0], windows.block_count
        flipped_taps = [(-(row // stride), -(column // stride)) for row, column in taps]
        padded_layout = create_padded_windows(flipped_taps, 1, node, block_count)
        padded_grad = self._emit_padded_grad(source, conv, grad_output, padded_layout)
        weights = forward.depthwise_weights[conv.depthwise]
        if gathered is not None:
            geometry = (gathered, windows, range(source.height), node, dict(enumerate(taps)))
            grad_weight = (self._reserve_parameter_grad(weights), len(taps))
            first_pixel = padded_grad.add_offset(padded_layout.get_tap_offset((0, 0)) * VECTOR_BYTES)
            grad = (first_pixel, padded_layout.block_stride, padded_layout.row_stride, True)
            forward.emit_depthwise_conv(convolution.DEPTHWISE_GRAD_WEIGHT_KERNELS, *geometry, *grad_weight, *grad)
        if grad_windows is None:
            return
        strides = (grad_windows.layout.block_stride, grad_windows.layout.row_stride)
        for phase in list_phases(taps, stride):
            window_index = grad_windows.layout.origins.index(phase)
            phase_taps = {
                index: flipped_taps[index]
                for index, (row, column) in enumerate(taps)
                if (row % stride, column % stride) == phase
            }
            output = (grad_windows.get_address(window_index), *strides, window_index in grad_windows.written)
            geometry = (padded_grad, padded_layout, range(node.height), node, phase_taps)
            forward.emit_depthwise_conv(
                convolution.DEPTHWISE_CONV_KERNELS, *geometry, weights.address, len(taps), *output
            )
            grad_windows.written.add(window_index)

    def _emit_scatter(self, group: ConvGroup, grad_windows: _GradWindows) -> None:
        buffer, layout, written = grad_windows
        for index in set(range(len(layout.origins))) - written:
            self._emit_call(data_movement.fill_zeros, grad_windows.get_address(index), layout.window_size)
        if layout.origins == ((0, 0),) and layout.stride == (1, 1):  # one window covers every input pixel
            grad_input, accumulate = self._get_grad_destination(group.source)
        else:
            grad_input, accumulate = self._get_initialized_grad(group.source), True
        source = self._forward.get_gather_arguments(group)
        self._forward.emit_window_calls(
            data_movement.scatter_window_grad, source, layout, buffer, grad_input, accumulate
        )

    def _reserve_parameter_grad(self, packed: PackedParameters) -> Address:
        """Returns per-worker accumulators in the layout of `packed`, which are unpacked at the end of the pass."""
        accumulator = self._assembler.reserve_memory(AddressSpace.ACCUMULATORS, packed.num_bytes)
        self._parameter_grads.append((packed, accumulator))
        return accumulator

    def _emit_unpack_parameter_grads(self) -> None:
        self._assembler.begin_stage(ParallelMode.PER_CALL)
        for packed, accumulator in self._parameter_grads:
            for parameter, indices_ptr in packed.slices:
                if self._analysis.requires_grad([parameter]):
                    offset = self._get_grad_offset(parameter.tensor_index) + parameter.start
                    grad = Address(AddressSpace.GRAD_PARAMETERS, offset * FLOAT_BYTES)
                    arguments = (grad, parameter.numel, indices_ptr, accumulator, *WORKER_ARGUMENTS)
                    self._emit_call(data_movement.unpack_parameter_grad, *arguments)

    def _get_grad_offset(self, tensor_index: int) -> int:
        if tensor_index not in self.grad_offsets:
            num_bytes = self._tensor_sizes[tensor_index] * FLOAT_BYTES
            address = self._assembler.reserve_memory(AddressSpace.GRAD_PARAMETERS, num_bytes)
            self.grad_offsets[tensor_index] = address.offset // FLOAT_BYTES
        return self.grad_offsets[tensor_index]
