"""Plans a graph's forward pass for one batch size."""

from collections.abc import Sequence
from typing import Any

from triton import cdiv

from timm_hdarts.backends.compiler.ir import (
    ChannelGate,
    GlobalPool,
    Graph,
    Normalization,
    Pool,
    TensorNode,
    WeightedSum,
)
from timm_hdarts.backends.cuda import descriptors, tiling
from timm_hdarts.backends.cuda.descriptors import LANES, NULL_OFFSET
from timm_hdarts.backends.cuda.kernels.batch_norm import finalize_batch_norm_kernel
from timm_hdarts.backends.cuda.kernels.depthwise_conv import depthwise_conv_forward_kernel
from timm_hdarts.backends.cuda.kernels.im2col import im2col_kernel
from timm_hdarts.backends.cuda.kernels.pointwise_conv import pointwise_conv_forward_kernel
from timm_hdarts.backends.cuda.kernels.pooling import pool_forward_kernel
from timm_hdarts.backends.cuda.kernels.squeeze_excite import channel_gate_forward_kernel, global_pool_forward_kernel
from timm_hdarts.backends.cuda.kernels.sums import weighted_sum_kernel
from timm_hdarts.backends.cuda.packing import LAYOUT, PackedParameters, ParameterPacker, count_channel_blocks
from timm_hdarts.backends.cuda.precision import PrecisionConfig
from timm_hdarts.backends.cuda.scheduler import AddressSpace, BufferView, Field, Options, Scheduler, allocate_buffer
from timm_hdarts.backends.cuda.steps import DepthwiseStep, Im2colStep, PointwiseStep, Step, split_into_steps

Fields = dict[str, Any]  # keyword arguments for a descriptor


def encode_coefficient_index(index: int | None) -> int:
    """Returns the descriptor field for the sum coefficient at `index`."""
    return NULL_OFFSET if index is None else index


class ForwardPlanner:
    """Adds the tasks of the forward pass to `scheduler`. The backward planner reuses its buffers and fields.

    Args:
        graph: The graph to plan.
        batch_size: The number of images.
        precision: The numeric formats.
        tensor_sizes: The element count of each tensor in `Guards.list_tensors`.
    """

    def __init__(self, graph: Graph, batch_size: int, precision: PrecisionConfig, tensor_sizes: list[int]) -> None:
        self.graph, self.batch_size, self.precision = graph, batch_size, precision
        # A sum with one term applies the normalization of an output.
        copies = {
            node: WeightedSum([(node, None)], TensorNode(node.segments, node.height, node.width))
            for node in graph.outputs
            if node.norm
        }
        self.outputs = [copies[node].output if node in copies else node for node in graph.outputs]
        self.steps: list[Step] = [*split_into_steps(graph), *copies.values()]
        self.packer = ParameterPacker(graph, tensor_sizes)
        self.scheduler = Scheduler(
            [weighted_sum_kernel, channel_gate_forward_kernel],
            [im2col_kernel, pool_forward_kernel, global_pool_forward_kernel, depthwise_conv_forward_kernel],
            [pointwise_conv_forward_kernel],
            [finalize_batch_norm_kernel],
        )
        self.weights: dict[Step, PackedParameters] = {}
        self.argmax_buffers: dict[Pool, Field] = {}
        self._bn_coefficients: dict[TensorNode, BufferView] = {}
        self._buffers: dict[TensorNode, BufferView] = {}
        for node in graph.list_consumed_nodes():
            self._buffers |= self.get_concat_aliases(node, self.get_buffer(node))
        max_output_blocks = max(count_channel_blocks(step.output) for step in self.steps)
        max_input_blocks = max(map(count_channel_blocks, self._buffers))
        self.identity_bn = self.packer.pack_bn_coefficients(Normalization(), max_output_blocks + max_input_blocks)
        for step in self.steps:
            self._emit_step(step)

    def count_pixels(self, node: TensorNode) -> int:
        """Returns the number of pixels of `node` in the batch, which is also the stride of its channel blocks."""
        return self.batch_size * node.pixel_count

    def allocate_buffer_like(self, node: TensorNode, space: AddressSpace) -> BufferView:
        """Returns a new buffer in `space` with the size of `node`."""
        return allocate_buffer(space, count_channel_blocks(node) * self.count_pixels(node))

    def get_buffer(self, node: TensorNode) -> BufferView:
        """Returns the values of `node` before normalization. The first call allocates them."""
        if node not in self._buffers:
            self._buffers[node] = self.allocate_buffer_like(node, "activation")
        return self._buffers[node]

    def get_concat_aliases(self, node: TensorNode, view: BufferView) -> dict[TensorNode, BufferView]:
        """Returns the slice of `view` for each input of `node`, or {} if `node` is not a concatenation."""
        offsets = LAYOUT.compute_concat_offsets(node)
        return {source: view.add_offset(block * self.count_pixels(source)) for source, block in offsets.items()}

    def get_bn_coefficients(self, node: TensorNode) -> BufferView:
        """Returns the BatchNorm coefficients of `node`. The first call packs its weight and bias."""
        if node.norm is not None and node not in self._bn_coefficients:
            self._bn_coefficients[node] = self.packer.pack_bn_coefficients(node.norm, count_channel_blocks(node))
        return self._bn_coefficients.get(node, self.identity_bn)

    def get_grid(self, node: TensorNode, options: Options) -> tuple[int, int]:
        """Returns a grid over the tiles of `options["BLOCK_M"]` pixels and the channel blocks of `node`."""
        return cdiv(self.count_pixels(node), options["BLOCK_M"]), count_channel_blocks(node)

    def get_image_grid(self, node: TensorNode) -> tuple[int, int]:
        """Returns a grid over the images and the channel blocks of `node`."""
        return self.batch_size, count_channel_blocks(node)

    def get_coefficient_options(self, *indices: int | None) -> Options:
        """Returns the option that says whether any sum coefficient at `indices` is a per-image drop-path mask."""
        return {"PER_IMAGE": any(index is not None and index >= self.graph.mixing_count for index in indices)}

    def get_pointwise_options(self, step: PointwiseStep) -> Options:
        """Returns the options that both passes of `step` share."""
        return {
            "APPLY_BN_RELU": step.relu or step.source.norm is not None,
            "DOT_PRECISION": self.precision.dot_precision,
        }

    def get_source_fields(self, node: TensorNode) -> Fields:
        """Returns the descriptor fields with which a kernel reads and normalizes `node`."""
        return {"source": self.get_buffer(node), "source_bn": self.get_bn_coefficients(node)}

    def get_shape_fields(self, node: TensorNode) -> Fields:
        """Returns the descriptor fields for the shape of `node`."""
        return {"batch_size": self.batch_size, "height": node.height, "width": node.width}

    def get_im2col_fields(self, step: Im2colStep) -> Fields:
        """Returns the descriptor fields that both passes of `step` share."""
        sampling = {"relu": step.relu, "row_step": step.stride[0], "column_step": step.stride[1]}
        return self.get_source_fields(step.source) | self.get_shape_fields(step.source) | sampling

    def get_depthwise_fields(self, step: DepthwiseStep) -> Fields:
        """Returns the descriptor fields that both passes of `step` share."""
        weight = {"weight": self.weights[step].view}
        return self.get_source_fields(step.source) | self.get_shape_fields(step.source) | weight

    def get_gate_fields(self, step: ChannelGate) -> Fields:
        """Returns the descriptor fields that both passes of `step` share."""
        fields = {"image_pixels": step.source.pixel_count, "logits": self.get_buffer(step.logits)}
        return self.get_source_fields(step.source) | fields

    def get_pointwise_fields(self, step: PointwiseStep, first_block: int, output_blocks: int) -> Fields:
        """Returns the descriptor fields that both passes share.

        Args:
            step: The convolution.
            first_block: The first output block of the task.
            output_blocks: The number of output blocks of the task.
        """
        input_blocks, pixel_count = count_channel_blocks(step.source), self.count_pixels(step.output)
        return self.get_source_fields(step.source) | {
            "relu": step.relu,
            "weight": self.weights[step].view.add_offset(first_block * LANES * input_blocks),
            "pixel_count": pixel_count,
            "input_blocks": input_blocks,
            "output_blocks": output_blocks,
            "output": self.get_buffer(step.output).add_offset(first_block * pixel_count),
        }

    def emit_weighted_sum(
        self,
        scheduler: Scheduler,
        kernel: Any,
        operands: Sequence[descriptors.SumOperand],
        node: TensorNode,
        output: BufferView,
    ) -> None:
        """Adds a task that computes a weighted sum.

        Args:
            scheduler: The scheduler of the pass.
            kernel: `weighted_sum_kernel` or `sum_grads_kernel`.
            operands: The terms.
            node: A node with the shape of the terms.
            output: The result.
        """
        options = {
            **tiling.get_sum_options(len(operands)),
            **self.get_coefficient_options(*(operand.coefficient_index for operand in operands)),
        }
        header = descriptors.SumHeader(
            output=output, pixel_count=self.count_pixels(node), image_pixels=node.pixel_count, term_count=len(operands)
        )
        padding = descriptors.SumOperand(source=0, source_bn=self.identity_bn, coefficient_index=NULL_OFFSET)
        entries = (header, *operands, *[padding] * (-len(operands) % options["BLOCK_TERMS"]))
        fields = [field for entry in entries for field in entry]
        scheduler.add_task(kernel, options, self.get_grid(node, options), fields, [output])

    def _emit_step(self, step: Step) -> None:
        match step:
            case WeightedSum():
                self._emit_sum(step)
            case Im2colStep():
                self._emit_im2col(step)
            case DepthwiseStep():
                self._emit_depthwise(step)
            case PointwiseStep():
                self._emit_pointwise(step)
            case Pool():
                self._emit_pool(step)
            case GlobalPool():
                self._emit_global_pool(step)
            case ChannelGate():
                self._emit_gate(step)

    def _emit_sum(self, step: WeightedSum) -> None:
        operands = [
            descriptors.SumOperand(**self.get_source_fields(node), coefficient_index=encode_coefficient_index(index))
            for node, index in step.terms
        ]
        self.emit_weighted_sum(self.scheduler, weighted_sum_kernel, operands, step.output, self.get_buffer(step.output))

    def _emit_im2col(self, step: Im2colStep) -> None:
        block_count, fields = count_channel_blocks(step.source), self.get_im2col_fields(step)
        grid = self.get_grid(step.output, tiling.WINDOW_OPTIONS)[0], block_count
        for index, (row, column) in enumerate(step.taps):
            output = self.get_buffer(step.output).add_offset(index * block_count * self.count_pixels(step.output))
            task = descriptors.Im2col(**fields, output=output, tap_row=row, tap_column=column)
            self.scheduler.add_task(im2col_kernel, tiling.WINDOW_OPTIONS, grid, task, [output])

    def _emit_depthwise(self, step: DepthwiseStep) -> None:
        self.weights[step], node = self.packer.pack_depthwise_weights(step), step.output
        options = tiling.get_depthwise_options(step, backward=False)
        program_count = tiling.count_depthwise_programs(options, self.batch_size, node.height, node.width)
        task = descriptors.DepthwiseForward(**self.get_depthwise_fields(step), output=self.get_buffer(node))
        grid = program_count, count_channel_blocks(node)
        self.scheduler.add_task(depthwise_conv_forward_kernel, options, grid, task, [task.output])

    def _emit_pointwise(self, step: PointwiseStep) -> None:
        self.weights[step], output_blocks = self.packer.pack_pointwise_weights(step), count_channel_blocks(step.output)
        in_channels, out_channels = count_channel_blocks(step.source) * LANES, output_blocks * LANES
        options = tiling.get_pointwise_forward_options(in_channels, out_channels, self.precision.dtype.itemsize)
        options |= self.get_pointwise_options(step)
        grid = self.get_grid(step.output, options)[0], cdiv(out_channels, options["BLOCK_N"])
        moments = _allocate_moments(step.output, program_count=grid[0])
        task = descriptors.PointwiseForward(**self.get_pointwise_fields(step, 0, output_blocks), moments=moments)
        self.scheduler.add_task(pointwise_conv_forward_kernel, options, grid, task, [task.output, moments])
        self._emit_finalize_batch_norm(step.output, moments, options["BLOCK_M"])

    def _emit_pool(self, step: Pool) -> None:
        options = {**tiling.WINDOW_OPTIONS, "STRIDE": step.stride, "IS_MAX": step.is_max}
        grid = self.get_grid(step.output, options)
        self.argmax_buffers[step] = self.allocate_buffer_like(step.output, "activation") if step.is_max else NULL_OFFSET
        task = descriptors.PoolForward(
            **self.get_source_fields(step.source),
            **self.get_shape_fields(step.source),
            output=self.get_buffer(step.output),
            argmax=self.argmax_buffers[step],
            moments=_allocate_moments(step.output, program_count=grid[0]),
        )
        self.scheduler.add_task(pool_forward_kernel, options, grid, task, [task.output, task.argmax, task.moments])
        self._emit_finalize_batch_norm(step.output, task.moments, options["BLOCK_M"])

    def _emit_global_pool(self, step: GlobalPool) -> None:
        task = descriptors.GlobalPoolForward(
            **self.get_source_fields(step.source),
            image_pixels=step.source.pixel_count,
            output=self.get_buffer(step.output),
        )
        grid = self.get_image_grid(step.source)
        self.scheduler.add_task(global_pool_forward_kernel, tiling.SQUEEZE_EXCITE_OPTIONS, grid, task, [task.output])

    def _emit_gate(self, step: ChannelGate) -> None:
        task = descriptors.ChannelGateForward(**self.get_gate_fields(step), output=self.get_buffer(step.output))
        grid = self.get_image_grid(step.source)
        self.scheduler.add_task(channel_gate_forward_kernel, tiling.SQUEEZE_EXCITE_OPTIONS, grid, task, [task.output])

    def _emit_finalize_batch_norm(self, node: TensorNode, moments: Field, pixels_per_program: int) -> None:
        if node.norm is None or node.norm.running_stats is None:
            return
        running_mean, running_var = map(self.packer.get_state_offset, node.norm.running_stats)
        task = descriptors.BatchNormForward(
            bn=self.get_bn_coefficients(node),
            channels=node.channels,
            running_mean=running_mean,
            running_var=running_var,
            momentum_and_eps=self.packer.add_constants(node.norm.momentum, node.norm.eps),
            moments=moments,
            pixel_count=self.count_pixels(node),
            pixels_per_program=pixels_per_program,
        )
        grid = 1, count_channel_blocks(node)
        self.scheduler.add_task(finalize_batch_norm_kernel, tiling.BATCH_NORM_OPTIONS, grid, task, [task.bn])


def _allocate_moments(node: TensorNode, program_count: int) -> Field:
    if not node.uses_batch_stats:
        return NULL_OFFSET
    return allocate_buffer("workspace", count_channel_blocks(node) * program_count * 2)
