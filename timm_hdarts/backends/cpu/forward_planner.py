"""Plans a graph's forward pass.

Images are independent except where a BatchNorm needs batch statistics, so the graph is split into stages at those
points. Within a stage, each worker runs every operation on one image while its activations are in the cache.
"""

from collections.abc import Iterator

import numpy as np

from timm_hdarts.backends.compiler.ir import (
    ChannelGate,
    ConvGroup,
    GlobalPool,
    Graph,
    Operation,
    Pool,
    TensorNode,
    WeightedSum,
    get_inputs,
    get_outputs,
)
from timm_hdarts.backends.cpu.calls import Address, AddressSpace, Argument, ParallelMode
from timm_hdarts.backends.cpu.emitter import WORKER_ARGUMENTS, BlockedMatrix, Emitter, allocate_buffer_like
from timm_hdarts.backends.cpu.kernels import batch_norm, pooling, squeeze_excite
from timm_hdarts.backends.cpu.simd import VECTOR_BYTES
from timm_hdarts.backends.cpu.windows import (
    count_channel_blocks,
    count_vectors,
    create_input_windows,
    get_block_stride,
)


def _split_into_stages(graph: Graph) -> list[list[Operation]]:
    ready_stages = {graph.input: 0}  # the first stage that can read each node
    stages: list[list[Operation]] = []
    for operation in graph.operations:
        stage = max(ready_stages[source] for node in get_inputs(operation) for source in node.concat_inputs or [node])
        if stage == len(stages):
            stages.append([])
        stages[stage].append(operation)
        ready_stages |= {node: stage + node.uses_batch_stats for node in get_outputs(operation)}
    # The last stage writes the outputs, so their BatchNorm coefficients must be final before it.
    return [*stages, []] if max(ready_stages.values()) == len(stages) else stages


class ForwardPlanner(Emitter):
    """Emits the forward pass. The backward planner reuses its buffers.

    Args:
        graph: The graph to plan.
        channels_last: Whether the input and output tensors are in channels-last format.
    """

    def __init__(self, graph: Graph, channels_last: bool) -> None:
        super().__init__(graph, channels_last)
        self.stages = _split_into_stages(graph)
        self.assembler.begin_stage(ParallelMode.PER_CALL)
        for node in graph.list_produced_nodes():
            if node.norm is not None and not node.norm.use_batch_stats:
                self._emit_finalize_batch_norm(node, sums=0)
        with self.assembler.zero_accumulators():
            for stage in self.stages:
                self._emit_stage(stage)

    def _emit_stage(self, stage: list[Operation]) -> None:
        self.assembler.begin_stage(ParallelMode.PER_IMAGE)
        if stage is self.stages[0]:
            self._emit_input()
        bn_sums = {}
        for operation in stage:
            for node in self._emit_operation(operation):
                if node.uses_batch_stats:
                    bn_sums[node] = self.reserve_bn_sums(node)
                    shape = (count_channel_blocks(node), get_block_stride(node), node.pixel_count)
                    self.emit_call(batch_norm.accumulate_moments, self.get_buffer(node), *shape, bn_sums[node])
        if bn_sums:
            self.assembler.begin_stage(ParallelMode.PER_CALL)
            for node, sums in bn_sums.items():
                self._emit_finalize_batch_norm(node, sums)
        if stage is self.stages[-1]:
            self._emit_outputs()

    def _emit_input(self) -> None:
        images = self.graph.input
        self.emit_layout_conversion(images, self.get_buffer(images), Address(AddressSpace.INPUT), to_tensor=False)

    def _emit_operation(self, operation: Operation) -> Iterator[TensorNode]:
        """Yields each output that can have a BatchNorm directly after its calls, while it is in the cache."""
        if isinstance(operation, Pool):
            self.emit_call(pooling.pool_forward, *self.get_pool_arguments(operation))
            yield operation.output
        elif isinstance(operation, GlobalPool):
            source = (*self.get_input_arguments(operation.source), operation.source.pixel_count)
            self.emit_call(squeeze_excite.global_pool_forward, *source, self.get_buffer(operation.output))
        elif isinstance(operation, ChannelGate):
            inputs = self.get_gate_arguments(operation)
            self.emit_call(squeeze_excite.channel_gate_forward, *inputs, self.get_buffer(operation.output))
        elif isinstance(operation, WeightedSum):
            self._emit_sum(operation, range(operation.output.height))
        else:
            yield from self._emit_conv_group(operation)

    def _emit_sum(self, operation: WeightedSum, rows: range) -> None:
        node = operation.output
        offset, num_bytes = rows.start * node.width * VECTOR_BYTES, count_vectors(node) * VECTOR_BYTES
        terms = [
            (
                self.get_buffer(term).add_offset(offset, num_bytes),
                self.get_bn_coefficients(term),
                self.get_sum_coefficient(index),
            )
            for term, index in operation.terms
        ]
        output = self.get_buffer(node).add_offset(offset, num_bytes)
        self.emit_weighted_sum(terms, node, output, accumulate=False, pixel_count=len(rows) * node.width)

    def _emit_conv_group(self, group: ConvGroup) -> Iterator[TensorNode]:
        source, windows = group.source, create_input_windows(group)
        gathered = self.emit_gather(self.get_gather_arguments(group), windows)
        for conv in group.convs:
            self.dense_weights[conv] = self.pack_dense_weights(source, conv, transposed=False)
            dense_input = self.emit_dense_input(source, conv, gathered, windows)
            output = BlockedMatrix(self.get_buffer(conv.output), get_block_stride(conv.output))
            self.emit_pointwise_conv(source, conv, dense_input, self.dense_weights[conv].address, output)
            yield conv.output

    def _emit_finalize_batch_norm(self, node: TensorNode, sums: Argument) -> None:
        norm = node.norm
        assert norm is not None
        shape = (node.channels, node.pixel_count, Address(AddressSpace.BATCH_SIZE))
        running_stats = map(self.get_parameter_address, norm.running_stats) if norm.running_stats else (0, 0)
        self.emit_call(
            batch_norm.finalize_batch_norm,
            self.get_bn_coefficients(node),
            *shape,
            sums,
            *WORKER_ARGUMENTS,
            bool(norm.weight),
            *running_stats,
            self.assembler.add_constant(np.array([norm.momentum, norm.eps])),
        )

    def _emit_outputs(self) -> None:
        for index, node in enumerate(self.graph.outputs):
            buffer = self.get_buffer(node)
            if node.norm is not None:
                term, buffer = (buffer, self.get_bn_coefficients(node), self._one), allocate_buffer_like(node)
                self.emit_weighted_sum([term], node, buffer, accumulate=False)
            self.emit_layout_conversion(node, buffer, Address(AddressSpace.TENSORS + index), to_tensor=True)
