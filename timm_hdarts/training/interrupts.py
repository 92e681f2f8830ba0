"""Signals and out-of-memory errors during a run."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from timm_hdarts.errors import HdartsError


@contextmanager
def defer_signals() -> Iterator[list[int]]:
    """Collects SIGINT and SIGTERM, so that the current step can finish and be saved. A second SIGINT aborts."""
    received: list[int] = []
    if threading.current_thread() is not threading.main_thread():
        yield received
        return
    first_signal_time = 0.0

    def handle_signal(number: int, _: object) -> None:
        nonlocal first_signal_time
        if not received:
            first_signal_time = time.monotonic()
        elif number == signal.SIGINT and time.monotonic() > first_signal_time + 1:  # launchers may relay it twice
            raise KeyboardInterrupt
        received.append(number)

    previous_handlers = {number: signal.signal(number, handle_signal) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield received
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


@contextmanager
def translate_oom_errors() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "can't allocate memory" not in str(error):
            raise
        raise HdartsError(
            f"out of memory ({str(error).split('. ')[0][:200]}). Any checkpoint is intact. Resume on a larger device "
            "or on more devices, or start again with a smaller --batch-size, --img-size, --channels or --depth."
        ) from None
