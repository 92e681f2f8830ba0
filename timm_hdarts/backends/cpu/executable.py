"""A graph that is compiled for the CPU, and runs on PyTorch tensors."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from timm_hdarts.backends.compiler.grad_analysis import RequiresGrad
from timm_hdarts.backends.compiler.ir import Graph, TensorNode
from timm_hdarts.backends.cpu.backward_planner import BackwardPlanner
from timm_hdarts.backends.cpu.calls import AddressSpace
from timm_hdarts.backends.cpu.forward_planner import ForwardPlanner
from timm_hdarts.backends.cpu.inference_planner import InferencePlanner
from timm_hdarts.backends.cpu.interpreter import execute_stages
from timm_hdarts.backends.cpu.memory_pool import MemoryPool
from timm_hdarts.backends.cpu.simd import FLOAT_BYTES
from timm_hdarts.backends.cpu.task_planner import MAX_WORKERS, TaskPlanner


class CpuExecutable:
    """Implements `runtime.targets.Executable`.

    The working memory of a call is SHARED, then ACCUMULATORS and SCRATCH for each worker, then SAVED for each image.

    Args:
        graph: The graph to compile.
        channels_last: Whether the input and output tensors are in channels-last format.
        needs_input_grad: The inputs that require a gradient, or None for inference.
        tensor_sizes: The element count of each tensor in `Guards.list_tensors`.
        memory_pool: The source of working memory.
        task_workers: For inference on one image, the number of workers that share it. Otherwise 0.
    """

    def __init__(
        self,
        graph: Graph,
        channels_last: bool,
        needs_input_grad: RequiresGrad | None,
        tensor_sizes: list[int],
        memory_pool: MemoryPool,
        task_workers: int = 0,
    ) -> None:
        self._task_workers = min(task_workers, MAX_WORKERS)
        planner: ForwardPlanner
        if needs_input_grad or graph.training_batch_norms:
            planner = ForwardPlanner(graph, channels_last)
        elif task_workers:
            planner = TaskPlanner(graph, channels_last, self._task_workers)
        else:
            planner = InferencePlanner(graph, channels_last)
        self.grad_offsets: dict[int, int] = {}
        if needs_input_grad:
            self.grad_offsets = BackwardPlanner(planner, needs_input_grad, tensor_sizes).grad_offsets
        self.program = planner.assembler.build_program()
        self._outputs, self._mixing_count = graph.outputs, graph.mixing_count
        self._noncontiguous_indices = graph.noncontiguous_indices
        self._needs_input_grad, self._memory_pool = needs_input_grad, memory_pool
        self._memory_format = torch.channels_last if channels_last else torch.contiguous_format
        self._worker_bytes = self.program.sizes[AddressSpace.ACCUMULATORS] + self.program.sizes[AddressSpace.SCRATCH]

    def forward(self, images: Tensor, coefficients: Tensor, tensors: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        sizes, batch_size, thread_count = self.program.sizes, len(images), torch.get_num_threads()
        memory = self._memory_pool.allocate(
            sizes[AddressSpace.SHARED]
            + (self._task_workers or min(batch_size, thread_count)) * self._worker_bytes
            + batch_size * sizes[AddressSpace.SAVED]
        )
        outputs = [self._allocate_output(node, images) for node in self._outputs]
        memory.numpy()[: sizes[AddressSpace.SHARED]] = 0
        batched: dict[int, Tensor] = {
            AddressSpace.INPUT: images.contiguous(memory_format=self._memory_format),
            AddressSpace.COEFFICIENTS: coefficients,
        }
        batched |= dict(enumerate(outputs, start=AddressSpace.TENSORS))
        tensors = list(tensors)
        for index in self._noncontiguous_indices:
            tensors[index] = tensors[index].contiguous()
        first_space = AddressSpace.TENSORS + len(outputs)
        self._run_stages(self.program.forward_stages, memory, thread_count, batched, first_space, tensors)
        if self._needs_input_grad is None:
            return outputs, []
        return outputs, [memory, coefficients, torch.tensor(thread_count, device="cpu")]

    def backward(
        self, saved: Sequence[Tensor], images: Tensor, grad_outputs: Sequence[Tensor]
    ) -> tuple[Tensor | None, Tensor, Tensor]:
        memory, coefficients, thread_count = *saved[:2], int(saved[2])
        grad_coefficients = torch.zeros_like(coefficients)
        batched: dict[int, Tensor] = {
            AddressSpace.COEFFICIENTS: coefficients,
            AddressSpace.GRAD_COEFFICIENTS: grad_coefficients,
        }
        if self._needs_input_grad and self._needs_input_grad.images:
            batched[AddressSpace.GRAD_INPUT] = torch.empty_like(images, memory_format=self._memory_format)
        for space, grad_output in enumerate(grad_outputs, start=AddressSpace.TENSORS):
            batched[space] = grad_output.contiguous(memory_format=self._memory_format)
        grad_parameters = images.new_zeros(self.program.sizes[AddressSpace.GRAD_PARAMETERS] // FLOAT_BYTES)
        stages = self.program.backward_stages
        self._run_stages(stages, memory, thread_count, batched, AddressSpace.GRAD_PARAMETERS, [grad_parameters])
        return batched.get(AddressSpace.GRAD_INPUT), grad_coefficients[:, : self._mixing_count].sum(0), grad_parameters

    def _allocate_output(self, node: TensorNode, images: Tensor) -> Tensor:
        shape = (len(images), node.channels, node.height, node.width)
        return torch.empty(shape, dtype=images.dtype, device=images.device, memory_format=self._memory_format)

    def _run_stages(
        self,
        stages: np.ndarray,
        memory: Tensor,
        thread_count: int,
        batched: dict[int, Tensor],
        first_space: int,
        unbatched: list[Tensor],
    ) -> None:
        """Binds the address spaces to `memory`, `batched` and, from `first_space` on, `unbatched`. Runs `stages`."""
        sizes, batch_size = self.program.sizes, len(batched[AddressSpace.COEFFICIENTS])
        worker_count, worker_bytes, image_bytes = (
            self._task_workers or min(batch_size, thread_count),
            self._worker_bytes,
            sizes[AddressSpace.SAVED],
        )
        workers_ptr = memory.data_ptr() + sizes[AddressSpace.SHARED]
        saved_ptr = workers_ptr + worker_count * worker_bytes
        spaces = np.zeros((max(max(batched) + 1, first_space + len(unbatched)), 3), np.int64)
        spaces[AddressSpace.BATCH_SIZE, 0] = batch_size
        spaces[AddressSpace.WORKER_COUNT, 0] = worker_count
        spaces[AddressSpace.WORKER_STRIDE, 0] = worker_bytes
        spaces[AddressSpace.SHARED] = memory.data_ptr(), 0, 0
        spaces[AddressSpace.ACCUMULATORS] = workers_ptr, 0, worker_bytes
        spaces[AddressSpace.SCRATCH] = workers_ptr + sizes[AddressSpace.ACCUMULATORS], 0, worker_bytes
        spaces[AddressSpace.SAVED] = saved_ptr, image_bytes, 0
        spaces[AddressSpace.NEXT_SAVED] = saved_ptr + image_bytes, image_bytes, 0
        for space, tensor in batched.items():
            spaces[space] = tensor.data_ptr(), tensor.nbytes // batch_size, 0
        spaces[first_space:][: len(unbatched), 0] = np.fromiter(map(Tensor.data_ptr, unbatched), np.int64)
        execute_stages(
            self.program.calls, stages, spaces, batch_size, thread_count, self.program.tasks, self._task_workers
        )
