"""A graph that is compiled for a GPU and one batch size, and runs on PyTorch tensors."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from timm_hdarts._compat import flatten_dense_tensors, foreach_copy_, unflatten_dense_tensors
from timm_hdarts.backends.compiler.grad_analysis import RequiresGrad
from timm_hdarts.backends.compiler.ir import Graph, TensorNode
from timm_hdarts.backends.compiler.layout import round_up
from timm_hdarts.backends.cuda.backward_planner import BackwardPlanner
from timm_hdarts.backends.cuda.descriptors import LANES
from timm_hdarts.backends.cuda.forward_planner import ForwardPlanner
from timm_hdarts.backends.cuda.graph_capture import InferenceGraph
from timm_hdarts.backends.cuda.launcher import Launcher
from timm_hdarts.backends.cuda.packing import count_channel_blocks
from timm_hdarts.backends.cuda.precision import PrecisionConfig
from timm_hdarts.backends.cuda.scheduler import AddressSpace, BufferView, allocate_buffer
from timm_hdarts.errors import UnsupportedError

MAX_OUT_CHANNELS = 1024  # wider convolutions are compute-bound matrix products, for which cuDNN is faster
_MAX_INDEX = 2**31 - 2**24  # the kernels use 32-bit indices, and their last tiles overrun the tensor
_SAVED_SPACES = ("activation", "param", "weight", "coefficient")


class CudaExecutable:
    """Implements `runtime.targets.Executable`.

    Args:
        graph: The graph to compile.
        images: An input batch with the size, device and memory format to compile for.
        precision: The numeric formats.
        needs_input_grad: The inputs that require a gradient, or None for inference.
        tensor_sizes: The element count of each tensor in `Guards.list_tensors`.
    """

    def __init__(
        self,
        graph: Graph,
        images: Tensor,
        precision: PrecisionConfig,
        needs_input_grad: RequiresGrad | None,
        tensor_sizes: list[int],
    ) -> None:
        self._graph, self._device, self._dtype = graph, images.device, precision.dtype
        self._memory_format = torch.contiguous_format if images.is_contiguous() else torch.channels_last
        self._forward_plan = forward = ForwardPlanner(graph, len(images), precision, tensor_sizes)
        self._backward_plan = backward = BackwardPlanner(forward, needs_input_grad) if needs_input_grad else None
        nodes = [graph.input, *forward.outputs, *(step.output for step in forward.steps)]
        if any(node.norm and node.channels > MAX_OUT_CHANNELS for node in nodes):
            raise UnsupportedError(f"a convolution has more than {MAX_OUT_CHANNELS} output channels")

        self._zeros = allocate_buffer("workspace", 1)  # the gradient of every value that affects no output
        self._forward_sizes = self._plan_forward_memory()
        self._backward_sizes = self._plan_backward_memory(backward) if backward else {}
        max_buffer_numel = max(buffer.size for buffer in forward.scheduler.lifetimes) * LANES
        if max(max_buffer_numel, *self._forward_sizes.values(), *self._backward_sizes.values()) > _MAX_INDEX:
            raise UnsupportedError("the batch is too large for the 32-bit indices of the CUDA kernels")
        self._launch_forward = Launcher(forward.scheduler.build_launches(), self._device)
        self._param_indices = self._create_index_tensor(np.concatenate(forward.packer.gather_indices))
        self._constants = torch.tensor(forward.packer.constants, dtype=torch.float32, device=self._device)
        self.grad_offsets: dict[int, int] = {}
        # Training mode without gradients recalibrates BatchNorm, for too few batches to repay a capture.
        is_inference = images.is_cuda and not backward and not graph.training_batch_norms
        self._inference_graph = InferenceGraph() if is_inference else None
        if backward:
            self._launch_backward = Launcher(backward.scheduler.build_launches(), self._device)
            self._grad_parameter_indices = self._create_index_tensor(
                self._compute_grad_parameter_indices(backward, tensor_sizes)
            )
            self._grad_mixing_indices = self._create_index_tensor(self._compute_grad_mixing_indices(backward))

    def forward(self, images: Tensor, coefficients: Tensor, tensors: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        if self._inference_graph is None:
            return self._run_forward(images, coefficients, tensors)
        outputs = self._inference_graph.run(
            lambda *inputs: self._run_forward(inputs[0], inputs[1], tensors)[0], [images, coefficients], tensors
        )
        return list(outputs), []

    def _run_forward(
        self, images: Tensor, coefficients: Tensor, tensors: list[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        plan, packer = self._forward_plan, self._forward_plan.packer
        state = flatten_dense_tensors([*(tensors[index] for index in packer.tensor_order), self._constants]).detach()
        param = state.index_select(0, self._param_indices)
        spaces = {
            "state": state,
            "param": param,
            "weight": param.to(self._dtype),
            "coefficient": coefficients.T.contiguous(),
        }
        spaces |= self._allocate_spaces(self._forward_sizes)
        activations = spaces["activation"]
        self._write_tensor(activations, plan.get_buffer(self._graph.input), self._graph.input, images.detach())
        with torch.cuda.device_of(images):
            self._launch_forward(spaces)
        # `.data` keeps the version counters unchanged, as PyTorch's BatchNorm does.
        if running_stats := [tensors[index].data for index in packer.updated_tensors]:
            foreach_copy_(running_stats, unflatten_dense_tensors(state, running_stats))
        outputs = [self._read_tensor(activations, plan.get_buffer(node), node, self._dtype) for node in plan.outputs]
        return outputs, [spaces[name] for name in _SAVED_SPACES]

    def backward(
        self, saved: Sequence[Tensor], images: Tensor, grad_outputs: Sequence[Tensor]
    ) -> tuple[Tensor | None, Tensor, Tensor]:
        plan = self._backward_plan
        assert plan is not None
        spaces = dict(zip(_SAVED_SPACES, saved, strict=True)) | self._allocate_spaces(self._backward_sizes)
        for node, view, grad_output in zip(self._forward_plan.outputs, plan.grad_outputs, grad_outputs, strict=True):
            self._write_tensor(spaces["grad"], view, node, grad_output)
        workspace = spaces["workspace"]
        workspace[self._zeros.absolute_offset * LANES].zero_()
        with torch.cuda.device_of(images):
            self._launch_backward(spaces)
        grad_input = None
        if plan.grad_input:
            grad_input = self._read_tensor(spaces["grad"], plan.grad_input, self._graph.input, images.dtype)
        grad_mixing = workspace[self._grad_mixing_indices].sum(1)
        return grad_input, grad_mixing, workspace.index_select(0, self._grad_parameter_indices)

    def _plan_forward_memory(self) -> dict[str, int]:
        plan = self._forward_plan
        live_out = [plan.get_buffer(node).buffer for node in plan.outputs]
        if self._backward_plan:
            live_out += self._backward_plan.scheduler.lifetimes
        return {
            "activation": plan.scheduler.plan_space("activation", live_out),
            "workspace": plan.scheduler.plan_space("workspace"),
        }

    def _plan_backward_memory(self, plan: BackwardPlanner) -> dict[str, int]:
        views = [self._zeros, *plan.grad_outputs]
        views += [view for terms in plan.grad_mixing.values() for view, _ in terms]
        views += [view for view, _ in plan.grad_parameters]
        if plan.grad_input:
            views.append(plan.grad_input)
        spaces: tuple[AddressSpace, ...] = ("grad", "workspace")
        return {space: plan.scheduler.plan_space(space, [view.buffer for view in views]) for space in spaces}

    def _compute_grad_parameter_indices(self, plan: BackwardPlanner, tensor_sizes: list[int]) -> np.ndarray:
        """Sets `grad_offsets`, and returns the workspace index of each element of the flat parameter gradient."""
        slices = [
            (parameter, view.absolute_offset * LANES + indices)
            for view, packed_indices in plan.grad_parameters
            for parameter, indices in packed_indices
            if plan.analysis.requires_grad([parameter])
        ]
        numel = 0
        for tensor_index in sorted({parameter.tensor_index for parameter, _ in slices}):
            self.grad_offsets[tensor_index] = numel
            numel += round_up(tensor_sizes[tensor_index], LANES)  # aligned for the optimizer's vectorized kernels
        gather_indices = np.full(numel, self._zeros.absolute_offset * LANES)
        for parameter, indices in slices:
            gather_indices[self.grad_offsets[parameter.tensor_index] + parameter.start :][: parameter.numel] = indices
        return gather_indices

    def _compute_grad_mixing_indices(self, plan: BackwardPlanner) -> np.ndarray:
        """Returns one row for each mixing weight, with the workspace indices of the values that sum to its gradient."""
        rows = {
            coefficient_index: np.concatenate([view.absolute_offset * LANES + indices for view, indices in terms])
            for coefficient_index, terms in plan.grad_mixing.items()
        }
        shape = self._graph.mixing_count, max(map(len, rows.values()), default=0)
        gather_indices = np.full(shape, self._zeros.absolute_offset * LANES)
        for coefficient_index, indices in rows.items():
            gather_indices[coefficient_index, : len(indices)] = indices
        return gather_indices

    def _create_index_tensor(self, indices: np.ndarray) -> Tensor:
        dtype = np.int32 if indices.max(initial=0) < _MAX_INDEX else np.int64
        return torch.tensor(indices.astype(dtype), device=self._device)

    def _allocate_spaces(self, sizes: dict[str, int]) -> dict[str, Tensor]:
        return {
            space: torch.empty(
                size * LANES, dtype=torch.float32 if space == "workspace" else self._dtype, device=self._device
            )
            for space, size in sizes.items()
        }

    def _view_blocks(self, space: Tensor, view: BufferView, node: TensorNode) -> Tensor:
        """Returns the buffer of `node` with the dimensions (image, row, column, block, lane)."""
        shape = (count_channel_blocks(node), self._forward_plan.batch_size, node.height, node.width, LANES)
        return space[view.absolute_offset * LANES :][: np.prod(shape)].view(shape).permute(1, 2, 3, 0, 4)

    def _write_tensor(self, space: Tensor, view: BufferView, node: TensorNode, tensor: Tensor) -> None:
        segments = tensor.permute(0, 2, 3, 1).unflatten(3, (len(node.segments), -1))
        if padding := -node.segments[0] % LANES:
            segments = torch.nn.functional.pad(segments, (0, padding))
        self._view_blocks(space, view, node).copy_(segments.flatten(3).unflatten(3, (-1, LANES)))

    def _read_tensor(self, space: Tensor, view: BufferView, node: TensorNode, dtype: torch.dtype) -> Tensor:
        shape = (self._forward_plan.batch_size, node.channels, node.height, node.width)
        tensor = torch.empty(shape, dtype=dtype, device=self._device, memory_format=self._memory_format)
        segments = self._view_blocks(space, view, node).flatten(3).unflatten(3, (len(node.segments), -1))
        tensor.permute(0, 2, 3, 1).unflatten(3, (len(node.segments), -1)).copy_(segments[..., : node.segments[0]])
        return tensor
