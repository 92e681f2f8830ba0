"""Compiles the kernels of a pass and launches them."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor
from triton import AsyncCompileMode

from timm_hdarts.backends.cuda.scheduler import Launch

Spaces = Mapping[str, Tensor]  # the memory of each `AddressSpace`
SIDE_STREAM_COUNT = 3


class Launcher:
    """Runs a pass when it is called with the memory of the address spaces. The first call compiles the kernels.

    Args:
        waves: The launches of each wave. Those of one wave are independent of each other.
        device: The device to copy the descriptors to.
    """

    def __init__(self, waves: list[list[Launch]], device: torch.device) -> None:
        tables = [launch.descriptors.ravel() for wave in waves for launch in wave]
        concatenated = torch.tensor(np.concatenate([np.empty(0, np.int32), *tables]), device=device)
        device_tables = iter(concatenated.split([len(table) for table in tables]))
        self._waves = [[_KernelLaunch(launch, next(device_tables)) for launch in wave] for wave in waves]
        self._is_compiled = False

    def __call__(self, spaces: Spaces) -> None:
        device = spaces["activation"].device
        if device.type == "cuda" and not self._is_compiled:
            self._compile_kernels(spaces)
        # Switching streams costs more than it saves, except in a CUDA graph, whose replays do not repeat that cost.
        is_capturing = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        for wave in self._waves:
            calls = [functools.partial(launch, spaces) for launch in wave]
            _run_concurrently(calls, _get_side_streams(device)[: len(calls) - 1] if is_capturing else [])

    def _compile_kernels(self, spaces: Spaces) -> None:
        launches = [launch for wave in self._waves for launch in wave]
        specializations = {(launch.kernel, *launch.options.items()): launch for launch in launches}
        with ThreadPoolExecutor(os.cpu_count()) as pool, AsyncCompileMode(pool):
            for launch in specializations.values():
                launch.compile_kernel(spaces)
        for launch in launches:
            launch.bind_kernel(spaces)
        self._is_compiled = True


class _KernelLaunch:
    """Passes a kernel its descriptors and their stride, an address space for each `<space>_ptr`, and its options."""

    def __init__(self, launch: Launch, descriptors: Tensor) -> None:
        self.kernel, self.options, self.grid = launch.kernel, launch.options, launch.grid
        self._descriptor_arguments = descriptors, launch.descriptors.shape[1]
        self._space_names = [
            name.removesuffix("_ptr") for name in self.kernel.arg_names[2:] if name not in self.options
        ]
        self._launch_fn = functools.partial(self.kernel[self.grid], **self.options)
        self._constexprs: list[Any] = []

    def __call__(self, spaces: Spaces) -> None:
        self._launch_fn(*self._descriptor_arguments, *[spaces[name] for name in self._space_names], *self._constexprs)

    def compile_kernel(self, spaces: Spaces) -> Any:
        pointers = [spaces[name] for name in self._space_names]
        return self.kernel.warmup(*self._descriptor_arguments, *pointers, grid=self.grid, **self.options)

    def bind_kernel(self, spaces: Spaces) -> None:
        """Calls the compiled kernel directly from now on, which skips Triton's cache lookup at each launch."""
        self._launch_fn = self.compile_kernel(spaces)[self.grid]
        self._constexprs = [self.options[name] for name in self.kernel.arg_names if name in self.options]


@functools.cache
def _get_side_streams(device: torch.device) -> list[torch.cuda.Stream]:
    return [torch.cuda.Stream(device) for _ in range(SIDE_STREAM_COUNT)]


def _run_concurrently(calls: Sequence[Callable[[], None]], side_streams: Sequence[torch.cuda.Stream]) -> None:
    """Distributes `calls` round-robin over the current stream and `side_streams`, and then joins the streams."""
    stream_count = len(side_streams) + 1
    for index, stream in enumerate(side_streams, start=1):
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for call in calls[index::stream_count]:
                call()
    for call in calls[::stream_count]:
        call()
    for stream in side_streams:
        torch.cuda.current_stream().wait_stream(stream)
