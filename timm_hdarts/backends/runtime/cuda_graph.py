"""Runs a training step as one CUDA graph, because launching its kernels from Python takes longer than running them."""

import os
from collections.abc import Callable, Hashable, Sequence
from weakref import WeakSet

import torch
from torch import Tensor

from timm_hdarts.backends import cuda
from timm_hdarts.backends.cuda.graph_capture import CapturedGraph, destroy_retired_graphs
from timm_hdarts.backends.runtime.settings import get_backend

StepFunction = Callable[..., Tensor]

_runners: WeakSet["CudaGraphRunner"] = WeakSet()


def supports_cuda_graphs(device: torch.device, world_size: int) -> bool:
    """Returns whether to capture steps as CUDA graphs. The portable backend never does, so that it stays plain PyTorch.

    Args:
        device: The device of the model.
        world_size: The number of processes in the run. Above 1, it requires HDARTS_DISTRIBUTED_GRAPHS=1.
    """
    is_enabled = world_size == 1 or os.environ.get("HDARTS_DISTRIBUTED_GRAPHS") == "1"
    return is_enabled and device.type == "cuda" and get_backend() == "fused" and cuda.supports_device(device)


def release_cuda_graphs() -> None:
    """Frees the graphs of all steps. NCCL cannot destroy a communicator while a graph holds one of its collectives."""
    for runner in _runners:
        runner.release_graphs()
    destroy_retired_graphs()


class CudaGraphRunner:
    """Wraps a step function. For each set of argument shapes, the first call is eager and later calls replay a graph.

    Args:
        step_fn: The step. It receives scalar arguments as tensors. Any other state that varies between steps must be
            a tensor that is updated in place.
        optimizers: The optimizers that `step_fn` uses.
        device: The CUDA device.
    """

    def __init__(
        self, step_fn: StepFunction, optimizers: Sequence[torch.optim.Optimizer], device: torch.device
    ) -> None:
        self._step_fn, self._optimizers, self._device = step_fn, optimizers, device
        self._stream, self._memory_pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()
        self._graphs: dict[Hashable, CapturedGraph | None] = {}  # by argument shapes; None until the second call
        _runners.add(self)

    def __call__(self, *arguments: Tensor | float) -> Tensor:
        inputs = [x if isinstance(x, Tensor) else torch.full((), x, device=self._device) for x in arguments]
        shapes = tuple(tensor.shape for tensor in inputs)
        if shapes not in self._graphs:
            self._graphs[shapes] = None
            return self._warm_up([tensor.clone() for tensor in inputs])  # with the strides of the static inputs
        graph = self._graphs[shapes] = self._graphs[shapes] or self._capture(inputs)
        return graph.replay(inputs)[0]

    def release_graphs(self) -> None:
        """Frees the graphs. Later calls warm up and capture again."""
        self._graphs.clear()
        self._memory_pool = torch.cuda.graph_pool_handle()  # a pool cannot be reused after its last graph is freed

    def _warm_up(self, inputs: list[Tensor]) -> Tensor:
        """Runs an eager step on the capture stream, which creates kernels, optimizer state and communicators."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            output = self._step_fn(*inputs)
        torch.cuda.current_stream().wait_stream(self._stream)
        return output

    def _capture(self, inputs: list[Tensor]) -> CapturedGraph:
        # Fused Adam supports capture in either mode, but raises unless `capturable` is set during capture, and warns if
        # it is set outside capture.
        groups = [group for optimizer in self._optimizers for group in optimizer.param_groups if "capturable" in group]
        for group in groups:
            group["capturable"] = True
        graph = CapturedGraph(lambda *tensors: [self._step_fn(*tensors)], inputs, self._stream, self._memory_pool)
        for group in groups:
            group["capturable"] = False
        return graph
