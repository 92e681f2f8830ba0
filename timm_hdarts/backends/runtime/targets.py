"""The interface between the runtime and the two targets. Numba and Triton are imported on first use."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from timm_hdarts.backends import cuda
from timm_hdarts.backends.compiler.grad_analysis import RequiresGrad
from timm_hdarts.backends.compiler.ir import ChannelGate, Graph
from timm_hdarts.backends.cuda.precision import get_precision_config
from timm_hdarts.errors import InputError, UnsupportedError
from timm_hdarts.utils.garbage_collection import pause_garbage_collection

# Set this once tests/gpu/test_squeeze_excite.py passes on a GPU. Until then only Triton's interpreter runs the kernels.
SQUEEZE_EXCITE_VERIFIED_ON_GPU = False


class Executable(Protocol):
    """A graph that is compiled for one target.

    Attributes:
        grad_offsets: By tensor index, the offset of each parameter's gradient in the flat tensor from `backward`.
    """

    grad_offsets: dict[int, int]

    def forward(self, images: Tensor, coefficients: Tensor, tensors: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Returns the outputs of the graph, and the tensors to save for `backward`.

        Args:
            images: The input batch.
            coefficients: The sum coefficients, with one row for each image.
            tensors: The parameters and buffers, in the order of `Guards.list_tensors`.
        """

    def backward(
        self, saved: Sequence[Tensor], images: Tensor, grad_outputs: Sequence[Tensor]
    ) -> tuple[Tensor | None, Tensor, Tensor]:
        """Returns the gradients of the images, of the mixing weights, and of the parameters as one flat tensor.

        Args:
            saved: The tensors that `forward` saved.
            images: The input batch.
            grad_outputs: The gradient of each output.
        """


class Target(Protocol):
    """A compiler from graphs to executables."""

    def get_static_shape(self, images: Tensor) -> torch.Size:
        """Returns the dimensions of `images` that a plan is specialized for."""

    def get_cache_key(self, images: Tensor) -> Hashable:
        """Returns the other properties of `images`, and the global settings, that a plan is specialized for."""

    def compile(
        self,
        graph: Graph,
        images: Tensor,
        needs_input_grad: RequiresGrad | None,
        tensor_sizes: list[int],
        state: dict[Any, Any],
    ) -> Executable:
        """Plans the forward pass, and the backward pass if one is needed.

        Args:
            graph: The graph to compile.
            images: An example input batch.
            needs_input_grad: The inputs that require a gradient, or None for inference.
            tensor_sizes: The element count of each tensor in `Guards.list_tensors`.
            state: Storage that the target shares between all plans of one model.
        """


class CpuTarget:
    """The `Target` of the Numba kernels. One plan serves a single image, and one every other batch size."""

    def get_static_shape(self, images: Tensor) -> torch.Size:
        return images.shape[1:]

    def get_cache_key(self, images: Tensor) -> Hashable:
        return images.is_contiguous(), len(images) == 1 and torch.get_num_threads()

    def compile(
        self,
        graph: Graph,
        images: Tensor,
        needs_input_grad: RequiresGrad | None,
        tensor_sizes: list[int],
        state: dict[Any, Any],
    ) -> Executable:
        if reason := _load_cpu_kernels():
            raise UnsupportedError(reason)
        from timm_hdarts.backends.cpu.executable import CpuExecutable
        from timm_hdarts.backends.cpu.memory_pool import MemoryPool

        memory_pool = state.setdefault("memory_pool", MemoryPool())
        is_single_inference = len(images) == 1 and needs_input_grad is None and not graph.training_batch_norms
        task_workers = torch.get_num_threads() if is_single_inference else 0
        channels_last = not images.is_contiguous()
        with pause_garbage_collection():  # collections would take a third of a planner's time
            return CpuExecutable(graph, channels_last, needs_input_grad, tensor_sizes, memory_pool, task_workers)


class CudaTarget:
    """The `Target` of the Triton kernels. A plan is specialized for one batch size."""

    def get_static_shape(self, images: Tensor) -> torch.Size:
        return images.shape

    def get_cache_key(self, images: Tensor) -> Hashable:
        return images.is_contiguous(), images.device, get_precision_config(images.device.type)

    def compile(
        self,
        graph: Graph,
        images: Tensor,
        needs_input_grad: RequiresGrad | None,
        tensor_sizes: list[int],
        state: dict[Any, Any],
    ) -> Executable:
        has_gate = any(isinstance(operation, ChannelGate) for operation in graph.operations)
        if has_gate and images.is_cuda and not SQUEEZE_EXCITE_VERIFIED_ON_GPU:
            raise UnsupportedError("the CUDA kernels of squeeze-and-excitation have not been verified on a GPU")
        from timm_hdarts.backends.cuda.executable import CudaExecutable

        precision = get_precision_config(images.device.type)
        with pause_garbage_collection():
            return CudaExecutable(graph, images, precision, needs_input_grad, tensor_sizes)


def select_target(images: Tensor) -> Target:
    """Returns the target for the device of `images`. Raises UnsupportedError if there is none."""
    if images.is_cuda:
        if not cuda.supports_device(images.device):
            raise UnsupportedError("the CUDA kernels require a working Triton and an NVIDIA GPU (Ampere or later)")
        return CudaTarget()
    if not images.is_cpu:
        raise UnsupportedError(f"there are no fused kernels for the device type {images.device.type}")
    if torch.is_autocast_enabled("cpu"):
        raise UnsupportedError("CPU autocast is enabled")
    return CpuTarget()


@functools.cache
def _load_cpu_kernels() -> str | None:
    """Imports and compiles the CPU kernels. Returns the reason if that fails, and otherwise None."""
    try:
        from timm_hdarts.backends.cpu import call_table, interpreter

        call_table.compile_kernels()
        interpreter.compile_interpreter()
    except InputError:  # an invalid HDARTS_LANES
        raise
    except Exception as error:  # Numba cannot be imported, or one of its private APIs has changed
        return f"Numba cannot compile the CPU kernels ({type(error).__name__}: {error})"
    return None
