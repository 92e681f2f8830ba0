"""Measures the latency of a model."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

WARMUP_CALLS = 3
MIN_TIMED_CALLS = 5
MIN_TIMED_SECONDS = 0.5


@dataclass(frozen=True)
class Latency:
    """The wall-clock time of a call on one image. The fields are keys of `hdarts inspect --json`."""

    median_ms: float
    call_count: int
    device: str
    thread_count: int
    runtime: str

    def __str__(self) -> str:
        threads = f" with {self.thread_count} thread{'s' * (self.thread_count > 1)}" if self.device == "cpu" else ""
        conditions = f"in {self.runtime} on {self.device}{threads}"
        return f"{self.median_ms:.2f} ms for one image {conditions} (median of {self.call_count} calls)"


def measure_latency(
    forward: Callable[[Tensor], Tensor], input_size: tuple[int, ...], device: torch.device, runtime: str
) -> Latency:
    """Times `forward` on one float32 image, after warm-up calls.

    Args:
        forward: A classifier in eval mode, or an export of one.
        input_size: The (channels, height, width) of the image.
        device: The device of its input.
        runtime: The name of the runtime that executes it.
    """
    image = torch.randn(1, *input_size, generator=torch.Generator().manual_seed(0)).to(device)

    def time_call() -> float:
        start = time.perf_counter()
        forward(image).cpu()  # the copy waits for the device
        return time.perf_counter() - start

    durations: list[float] = []
    with torch.no_grad():
        for _ in range(WARMUP_CALLS):
            time_call()
        deadline = time.perf_counter() + MIN_TIMED_SECONDS
        while len(durations) < MIN_TIMED_CALLS or time.perf_counter() < deadline:
            durations.append(time_call())
    return Latency(1000 * statistics.median(durations), len(durations), str(device), torch.get_num_threads(), runtime)
