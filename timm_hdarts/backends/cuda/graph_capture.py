"""Captures a function of tensors as a CUDA graph, and replays it on new inputs."""

import os
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from timm_hdarts.utils.garbage_collection import pause_garbage_collection

TensorFunction = Callable[..., Sequence[Tensor]]

# Destroying a graph invalidates a capture in progress, so a graph that loses its owner during one waits here.
_retired_graphs: list[torch.cuda.CUDAGraph] = []


def destroy_retired_graphs() -> None:
    """Destroys the graphs that no longer have an owner, unless the current stream is capturing."""
    if _retired_graphs and not torch.cuda.is_current_stream_capturing():
        _retired_graphs.clear()


def _retire_graph(graph: torch.cuda.CUDAGraph) -> None:
    _retired_graphs.append(graph)
    destroy_retired_graphs()


class CapturedGraph:
    """Captures `function(*inputs)` without running it. The kernels of `function` must be compiled already.

    Args:
        function: The function. The graph reads any tensor other than `inputs` at its current address.
        inputs: Tensors with the shapes and strides of every later input.
        stream: The stream to capture on.
        memory_pool: A pool to share with graphs that never run concurrently, or None for a private one.
    """

    def __init__(
        self, function: TensorFunction, inputs: Sequence[Tensor], stream: torch.cuda.Stream, memory_pool: Any = None
    ) -> None:
        self._static_inputs, self._graph = [tensor.clone() for tensor in inputs], torch.cuda.CUDAGraph()
        weakref.finalize(self, _retire_graph, self._graph).atexit = False
        # The mode is thread-local because a data loader's thread may pin memory during the capture.
        capture = torch.cuda.graph(self._graph, memory_pool, stream, capture_error_mode="thread_local")
        with pause_garbage_collection(), capture:  # a collection could destroy a graph that other code has captured
            self._static_outputs = function(*self._static_inputs)
        destroy_retired_graphs()

    def replay(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Runs the graph on `inputs`, and returns copies of its outputs, which the next replay does not overwrite."""
        for static_input, tensor in zip(self._static_inputs, inputs, strict=True):
            static_input.copy_(tensor)
        self._graph.replay()
        return [output.clone() for output in self._static_outputs]


class InferenceGraph:
    """The CUDA graph of a forward pass that has no backward pass.

    The graph packs the parameters at each replay, so it sees in-place updates. If a parameter moves, it is discarded.
    It is captured at the second consecutive call with the same addresses, so parameters that move at every call cost
    no captures.
    """

    def __init__(self) -> None:
        self._key: object = None
        self._graph: CapturedGraph | None = None

    def run(self, function: TensorFunction, inputs: Sequence[Tensor], tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """Returns `function(*inputs)`, from a replay where possible.

        Args:
            function: The forward pass.
            inputs: The tensors that may be at another address in each call.
            tensors: All other tensors that `function` reads.
        """
        # Only the main thread replays, so that concurrent calls never share the static buffers.
        is_enabled = os.environ.get("HDARTS_INFERENCE_GRAPHS") != "0"
        if not is_enabled or threading.current_thread() is not threading.main_thread():
            return function(*inputs)
        with torch.cuda.device_of(inputs[0]):
            if torch.cuda.is_current_stream_capturing():
                return function(*inputs)
            key = torch.cuda.current_stream(), [*map(Tensor.data_ptr, tensors), *map(Tensor.stride, tensors)]
            if key != self._key:
                self._key, self._graph = key, None
                return function(*inputs)
            if self._graph is None:
                # Later calls outside inference mode could not write to tensors that were created inside it.
                with torch.inference_mode(False), torch.no_grad():
                    self._graph = CapturedGraph(function, inputs, torch.cuda.Stream())
            return self._graph.replay(inputs)
