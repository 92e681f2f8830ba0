"""Plans a graph's backward pass. Each consumer of a node writes its own gradient buffer, so all can run at once."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
from triton import cdiv

from timm_hdarts.backends.compiler.grad_analysis import GradAnalysis, RequiresGrad
from timm_hdarts.backends.compiler.ir import ChannelGate, GlobalPool, Pool, TensorNode, WeightedSum
from timm_hdarts.backends.compiler.layout import BN_FIELD_COUNT, PackedIndices
from timm_hdarts.backends.cuda import descriptors, tiling
from timm_hdarts.backends.cuda.descriptors import GRAD_COEFFICIENT, GRAD_SUM_FIELD_COUNT, LANES, NULL_OFFSET
from timm_hdarts.backends.cuda.forward_planner import ForwardPlanner, encode_coefficient_index
from timm_hdarts.backends.cuda.kernels.batch_norm import finalize_batch_norm_backward_kernel, reduce_grad_kernel
from timm_hdarts.backends.cuda.kernels.depthwise_conv import depthwise_conv_backward_kernel
from timm_hdarts.backends.cuda.kernels.im2col import col2im_kernel
from timm_hdarts.backends.cuda.kernels.pointwise_conv import pointwise_conv_backward_kernel
from timm_hdarts.backends.cuda.kernels.pooling import pool_backward_kernel
from timm_hdarts.backends.cuda.kernels.squeeze_excite import channel_gate_backward_kernel, global_pool_backward_kernel
from timm_hdarts.backends.cuda.kernels.sums import reduce_partial_sums_kernel, sum_grads_kernel
from timm_hdarts.backends.cuda.packing import LAYOUT, count_channel_blocks
from timm_hdarts.backends.cuda.scheduler import BufferView, Scheduler, allocate_buffer
from timm_hdarts.backends.cuda.steps import DepthwiseStep, Im2colStep, PointwiseStep, Step


class _Gradient(NamedTuple):
    """The gradient of a normalized node: a sum coefficient times `view`, so that a term can alias its sum's."""

    view: BufferView
    coefficient_index: int | None = None


class _PartialSums(NamedTuple):
    """A [block][program][vector] array in the workspace."""

    view: BufferView
    block_count: int
    program_count: int
    vector_count: int


def _allocate_partial_sums(block_count: int, program_count: int, vector_count: int) -> _PartialSums:
    view = allocate_buffer("workspace", block_count * program_count * vector_count)
    return _PartialSums(view, block_count, program_count, vector_count)


class BackwardPlanner:
    """Adds the tasks of the backward pass to `scheduler`.

    Args:
        forward: The planned forward pass.
        needs_input_grad: The inputs that require a gradient.

    Attributes:
        grad_outputs: The buffer that must hold the gradient of each output before the pass.
        grad_input: The gradient of the images, if it is required.
        grad_parameters: Workspace buffers, each with the indices of the parameter gradients in it.
        grad_mixing: By coefficient index, workspace buffers with the indices of the values to sum.
    """

    def __init__(self, forward: ForwardPlanner, needs_input_grad: RequiresGrad) -> None:
        self._forward, self.analysis = forward, GradAnalysis(forward.graph, needs_input_grad)
        self.scheduler = Scheduler(
            [sum_grads_kernel],
            [reduce_grad_kernel, channel_gate_backward_kernel],
            [finalize_batch_norm_backward_kernel],
            [pointwise_conv_backward_kernel, pool_backward_kernel],
            [depthwise_conv_backward_kernel, col2im_kernel, global_pool_backward_kernel, reduce_partial_sums_kernel],
        )
        self.grad_parameters: list[tuple[BufferView, PackedIndices]] = []
        self.grad_mixing: dict[int, list[tuple[BufferView, np.ndarray]]] = defaultdict(list)
        self._grad_terms: dict[TensorNode, list[_Gradient]] = defaultdict(list)
        self._grad_sums: dict[tuple[TensorNode, _Gradient], _PartialSums] = {}
        self._deferred_reductions: list[tuple[_PartialSums, BufferView]] = []
        intermediates = {step.output for step in forward.steps if self._requires_intermediate_grad(step)}
        self._grad_nodes = self.analysis.nodes | intermediates

        self.grad_outputs = [forward.allocate_buffer_like(node, "grad") for node in forward.outputs]
        for node, view in zip(forward.outputs, self.grad_outputs, strict=True):
            self._accumulate_grad(node, _Gradient(view))
        for step in reversed(forward.steps):
            if step.output in self._grad_nodes and step.output in self._grad_terms:
                self._emit_backward(step)
        self.grad_input: BufferView | None = None
        if needs_input_grad.images:
            self.grad_input = self._sum_grads(forward.graph.input, apply_coefficient=True).view
        self._emit_deferred_reductions()

    def _requires_intermediate_grad(self, step: Step) -> bool:
        """Extends the analysis to the outputs of steps, some of which are not nodes of the graph."""
        if isinstance(step, WeightedSum):
            return any(node in self.analysis.nodes for node, _ in step.terms)
        needs_weight_grad = isinstance(step, DepthwiseStep) and self.analysis.requires_grad([step.weight])
        return needs_weight_grad or step.source in self.analysis.nodes

    def _accumulate_grad(self, node: TensorNode, grad: _Gradient) -> None:
        for source, view in (self._forward.get_concat_aliases(node, grad.view) or {node: grad.view}).items():
            self._grad_terms[source].append(_Gradient(view, grad.coefficient_index))

    def _allocate_grad_term(self, node: TensorNode) -> BufferView:
        view = self._forward.allocate_buffer_like(node, "grad")
        self._accumulate_grad(node, _Gradient(view))
        return view

    def _sum_grads(self, node: TensorNode, apply_coefficient: bool) -> _Gradient:
        """Returns the complete gradient of `node`. With `apply_coefficient`, the result has no pending coefficient."""
        forward, terms = self._forward, self._grad_terms[node]
        if len(terms) == 1 and not (apply_coefficient and terms[0].coefficient_index is not None):
            return terms[0]
        output = forward.allocate_buffer_like(node, "grad")
        operands = [
            descriptors.SumOperand(
                source=view, source_bn=forward.identity_bn, coefficient_index=encode_coefficient_index(index)
            )
            for view, index in terms
        ]
        forward.emit_weighted_sum(self.scheduler, sum_grads_kernel, operands, node, output)
        return _Gradient(output)

    def _defer_reduction(self, sums: _PartialSums, totals: BufferView | None = None) -> BufferView:
        """Returns the buffer that holds the reduction of `sums` over its programs at the end of the pass."""
        totals = totals or allocate_buffer("workspace", sums.block_count * sums.vector_count)
        self._deferred_reductions.append((sums, totals))
        return totals

    def _emit_deferred_reductions(self) -> None:
        options, min_wave = tiling.PARTIAL_SUM_OPTIONS, self.scheduler.wave_count
        for sums, totals in self._deferred_reductions:
            grid = cdiv(sums.vector_count * LANES, options["BLOCK_N"]), sums.block_count
            task = descriptors.PartialSumReduction(
                partial_sums=sums.view, program_count=sums.program_count, vector_count=sums.vector_count, totals=totals
            )
            self.scheduler.add_task(reduce_partial_sums_kernel, options, grid, task, [totals], min_wave)

    def _emit_grad_reduction(self, node: TensorNode, grad: _Gradient) -> _PartialSums:
        """Returns the partial sums over `grad`. It adds a task only if no earlier task computes them."""
        if (node, grad) not in self._grad_sums:
            forward = self._forward
            options = {**tiling.GRAD_REDUCTION_OPTIONS, **forward.get_coefficient_options(grad.coefficient_index)}
            tile_count, block_count = forward.get_grid(node, options)
            tiles_per_program = tiling.get_tiles_per_program(tile_count * block_count, minimum=2)
            program_count = cdiv(tile_count, tiles_per_program)
            sums = self._grad_sums[node, grad] = _allocate_partial_sums(
                block_count, program_count, GRAD_SUM_FIELD_COUNT
            )
            task = descriptors.GradReduction(
                **forward.get_source_fields(node),
                grad_output=grad.view,
                coefficient_index=encode_coefficient_index(grad.coefficient_index),
                pixel_count=forward.count_pixels(node),
                image_pixels=node.pixel_count,
                tiles_per_program=tiles_per_program,
                grad_sums=sums.view,
            )
            self.scheduler.add_task(reduce_grad_kernel, options, (program_count, block_count), task, [sums.view])
        return self._grad_sums[node, grad]

    def _emit_backward(self, step: Step) -> None:
        grad = self._sum_grads(step.output, apply_coefficient=not isinstance(step, PointwiseStep | Pool))
        if step.output.uses_batch_stats or self.analysis.requires_norm_grad(step.output):
            self._emit_backward_batch_norm(step.output, self._emit_grad_reduction(step.output, grad))
        match step:
            case WeightedSum():
                self._emit_backward_sum(step, grad.view)
            case Im2colStep():
                self._emit_backward_im2col(step, grad.view)
            case DepthwiseStep():
                self._emit_backward_depthwise(step, grad.view)
            case PointwiseStep():
                self._emit_backward_pointwise(step, grad)
            case Pool() if step.source in self._grad_nodes:
                self._emit_backward_pool(step, grad)
            case GlobalPool():
                self._emit_backward_global_pool(step, grad.view)
            case ChannelGate():
                self._emit_backward_gate(step, grad.view)

    def _emit_backward_batch_norm(self, node: TensorNode, sums: _PartialSums) -> None:
        assert node.norm is not None
        task = descriptors.BatchNormBackward(
            bn=self._forward.get_bn_coefficients(node),
            grad_sums=sums.view,
            program_count=sums.program_count,
            pixel_count=self._forward.count_pixels(node),
            use_batch_stats=node.uses_batch_stats,
            grad_parameters=allocate_buffer("workspace", 2 * sums.block_count),
        )
        grid, outputs = (1, sums.block_count), [task.bn, task.grad_parameters]
        self.scheduler.add_task(finalize_batch_norm_backward_kernel, tiling.BATCH_NORM_OPTIONS, grid, task, outputs)
        indices = LAYOUT.compute_norm_indices(node.norm, weight_field=0, bias_field=1, field_count=2)
        self.grad_parameters.append((task.grad_parameters, indices))

    def _emit_backward_sum(self, step: WeightedSum, grad_output: BufferView) -> None:
        for node, index in step.terms:
            self._accumulate_grad(node, _Gradient(grad_output, index))
            if index is not None and self.analysis.requires_coefficient_grad(index):
                sums = self._emit_grad_reduction(node, _Gradient(grad_output, index))
                channels = np.arange(sums.block_count * LANES)
                indices = LAYOUT.compute_blocked_indices(channels, GRAD_COEFFICIENT, GRAD_SUM_FIELD_COUNT)
                self.grad_mixing[index].append((self._defer_reduction(sums), indices))

    def _emit_backward_im2col(self, step: Im2colStep, grad_output: BufferView) -> None:
        header = descriptors.Col2im(
            **self._forward.get_im2col_fields(step),
            grad_input=self._allocate_grad_term(step.source),
            grad_output=grad_output,
            tap_count=len(step.taps),
        )
        taps = [descriptors.Tap(row=row, column=column) for row, column in step.taps]
        fields = [field for entry in (header, *taps) for field in entry]
        grid = self._forward.get_grid(step.source, tiling.WINDOW_OPTIONS)
        self.scheduler.add_task(col2im_kernel, tiling.WINDOW_OPTIONS, grid, fields, [header.grad_input])

    def _emit_backward_depthwise(self, step: DepthwiseStep, grad_output: BufferView) -> None:
        forward, source, block_count = self._forward, step.source, count_channel_blocks(step.source)
        needs_weight_grad = self.analysis.requires_grad([step.weight])
        options = tiling.get_depthwise_options(step, backward=True) | {"NEEDS_WEIGHT_GRAD": needs_weight_grad}
        tile_count = tiling.count_depthwise_programs(options, forward.batch_size, source.height, source.width)
        tiles_per_program = tiling.get_tiles_per_program(tile_count * block_count // 4)
        program_count, grad_input = cdiv(tile_count, tiles_per_program), self._allocate_grad_term(source)
        grad_sums = _allocate_partial_sums(block_count, program_count, GRAD_SUM_FIELD_COUNT)
        self._grad_sums[source, _Gradient(grad_input)] = grad_sums
        grad_weight = _allocate_partial_sums(block_count, program_count, step.kernel_size**2)
        task = descriptors.DepthwiseBackward(
            **forward.get_depthwise_fields(step),
            grad_output=grad_output,
            tiles_per_program=tiles_per_program,
            grad_input=grad_input,
            grad_sums=grad_sums.view,
            grad_weight=grad_weight.view if needs_weight_grad else NULL_OFFSET,
        )
        outputs = [grad_input, task.grad_sums, task.grad_weight]
        self.scheduler.add_task(depthwise_conv_backward_kernel, options, (program_count, block_count), task, outputs)
        if needs_weight_grad:
            self.grad_parameters.append((self._defer_reduction(grad_weight), forward.weights[step].indices))

    def _emit_backward_pointwise(self, step: PointwiseStep, grad: _Gradient) -> None:
        forward, node, precision = self._forward, step.output, self._forward.precision
        needs_weight_grad = self.analysis.requires_grad([weight for weight, _ in step.filters])
        if not needs_weight_grad and step.source not in self._grad_nodes:
            return
        in_channels, block_count = count_channel_blocks(step.source) * LANES, count_channel_blocks(node)
        options = {
            **tiling.get_pointwise_backward_options(
                in_channels, block_count * LANES, precision.dtype.itemsize, precision.dot_precision
            ),
            **forward.get_pointwise_options(step),
            **forward.get_coefficient_options(grad.coefficient_index),
            "NEEDS_WEIGHT_GRAD": needs_weight_grad,
        }
        pixel_count, blocks_per_task = forward.count_pixels(node), options["BLOCK_N"] // LANES
        pixel_tiles, channel_tiles = cdiv(pixel_count, options["BLOCK_M"]), cdiv(in_channels, options["BLOCK_K"])
        tiles_per_program = tiling.get_tiles_per_program(pixel_tiles * channel_tiles, cdiv(256, options["BLOCK_M"]))
        grid = cdiv(pixel_tiles, tiles_per_program), channel_tiles
        grad_weight = allocate_buffer("workspace", block_count * in_channels)
        for first_block in range(0, block_count, blocks_per_task):
            output_blocks = min(blocks_per_task, block_count - first_block)
            partial_sums = _allocate_partial_sums(1, grid[0], output_blocks * in_channels)
            task = descriptors.PointwiseBackward(
                **forward.get_pointwise_fields(step, first_block, output_blocks),
                output_bn=forward.get_bn_coefficients(node).add_offset(first_block * BN_FIELD_COUNT),
                grad_output=grad.view.add_offset(first_block * pixel_count),
                coefficient_index=encode_coefficient_index(grad.coefficient_index),
                image_pixels=node.pixel_count,
                tiles_per_program=tiles_per_program,
                grad_input=self._allocate_grad_term(step.source),
                grad_weight=partial_sums.view if needs_weight_grad else NULL_OFFSET,
            )
            outputs = [task.grad_input, task.grad_weight]
            self.scheduler.add_task(pointwise_conv_backward_kernel, options, grid, task, outputs)
            if needs_weight_grad:
                self._defer_reduction(partial_sums, grad_weight.add_offset(first_block * in_channels))
        if needs_weight_grad:
            self.grad_parameters.append((grad_weight, forward.weights[step].indices))

    def _emit_backward_pool(self, step: Pool, grad: _Gradient) -> None:
        forward = self._forward
        options = {
            **tiling.WINDOW_OPTIONS,
            "STRIDE": step.stride,
            "IS_MAX": step.is_max,
            "USE_BATCH_STATS": step.output.uses_batch_stats,
            **forward.get_coefficient_options(grad.coefficient_index),
        }
        task = descriptors.PoolBackward(
            output=forward.get_buffer(step.output),
            output_bn=forward.get_bn_coefficients(step.output),
            **forward.get_shape_fields(step.source),
            argmax=forward.argmax_buffers[step],
            grad_output=grad.view,
            coefficient_index=encode_coefficient_index(grad.coefficient_index),
            grad_input=self._allocate_grad_term(step.source),
        )
        grid = forward.get_grid(step.source, options)
        self.scheduler.add_task(pool_backward_kernel, options, grid, task, [task.grad_input])

    def _emit_backward_global_pool(self, step: GlobalPool, grad_output: BufferView) -> None:
        task = descriptors.GlobalPoolBackward(
            image_pixels=step.source.pixel_count,
            grad_output=grad_output,
            grad_input=self._allocate_grad_term(step.source),
        )
        grid = self._forward.get_image_grid(step.source)
        outputs = [task.grad_input]
        self.scheduler.add_task(global_pool_backward_kernel, tiling.SQUEEZE_EXCITE_OPTIONS, grid, task, outputs)

    def _emit_backward_gate(self, step: ChannelGate, grad_output: BufferView) -> None:
        task = descriptors.ChannelGateBackward(
            **self._forward.get_gate_fields(step),
            grad_output=grad_output,
            grad_logits=self._allocate_grad_term(step.logits),
            grad_input=self._allocate_grad_term(step.source),
        )
        grid = self._forward.get_image_grid(step.source)
        outputs = [task.grad_logits, task.grad_input]
        self.scheduler.add_task(channel_gate_backward_kernel, tiling.SQUEEZE_EXCITE_OPTIONS, grid, task, outputs)
