"""Times inference beside the deployment runtimes, and on one thread against two.

Each contender has its own process, and they take turns, so that a change in the machine's load affects all of them.
"""

import functools
import multiprocessing
import statistics
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor, wait
from contextlib import ExitStack
from typing import Any, NamedTuple

import timm
import torch
from timm.utils import reparameterize_model

from benchmarks.runtimes import RUNTIMES, create_runtime_step
from timm_hdarts import use_backend

ROUND_COUNT, ROUND_SECONDS = 6, 0.3
PAUSE_SECONDS = 0.2  # lets the idle threads of the previous contender stop spinning


class Contender(NamedTuple):
    """`setting` is hdarts, a key of `RUNTIMES`, or unfolded for our model without `reparameterize_model`."""

    model_name: str
    size: int
    batch_size: int
    setting: str = "hdarts"
    thread_count: int | None = None


@functools.lru_cache(1)
def _create_step(contender: Contender) -> Callable[[], object]:
    torch.manual_seed(0)
    torch.set_num_threads(contender.thread_count or torch.get_num_threads())
    model = timm.create_model(contender.model_name).eval()
    model = model if contender.setting == "unfolded" else reparameterize_model(model)
    images = torch.randn(contender.batch_size, 3, contender.size, contender.size)
    if contender.setting in RUNTIMES:
        with warnings.catch_warnings(action="ignore"):  # the exporter's deprecation
            return create_runtime_step(contender.setting, model, images)
    return torch.inference_mode()(lambda: model(images))


def _time_turn(contender: Contender) -> list[float]:
    """Returns the seconds of each call of one turn, after a warm-up call."""
    step, times = _create_step(contender), list[float]()
    with use_backend("fused", strict=True):
        step()
        while sum(times) < ROUND_SECONDS:
            start_time = time.perf_counter()
            step()
            times.append(time.perf_counter() - start_time)
    return times


def time_in_turns(comparisons: Iterable[list[Contender]]) -> Iterator[dict[Contender, dict[str, Any]]]:
    """Yields the median seconds of a call of each contender in each comparison. The first turn is not counted."""
    with ExitStack() as stack:
        context = multiprocessing.get_context("spawn")
        executors = defaultdict[object, ProcessPoolExecutor](
            lambda: stack.enter_context(ProcessPoolExecutor(1, context))
        )

        def start_turn(contender: Contender) -> Future[list[float]]:
            return executors[contender.setting, contender.thread_count].submit(_time_turn, contender)

        for contenders in comparisons:
            wait(list(map(start_turn, contenders)))
            samples = defaultdict[Contender, list[float]](list)
            for contender in contenders * ROUND_COUNT:
                time.sleep(PAUSE_SECONDS)
                samples[contender] += start_turn(contender).result()
            yield {contender: {"seconds": statistics.median(times)} for contender, times in samples.items()}
