"""The package's logger, and progress output: a bar on a terminal, and log records otherwise."""

import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

LOG_INTERVAL_SECONDS = 60

logger = logging.getLogger("timm_hdarts")


class _DefaultHandler(logging.Handler):
    """Prints records to standard error, unless the application has configured handlers of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        if logger.handlers == [self] and not (logger.propagate and logging.root.handlers):
            prefix = "Warning: " if record.levelno == logging.WARNING else ""
            print(prefix + record.getMessage(), file=sys.stderr, flush=True)


def configure_logging() -> None:
    """Shows INFO records by default, from the primary process only."""
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    logger.addFilter(lambda record: is_primary_process())
    logger.addHandler(_DefaultHandler())


def is_primary_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def format_duration(seconds: float) -> str:
    minutes = round(seconds / 60)
    return f"{seconds:.0f}s" if seconds < 90 else f"{minutes}m" if minutes < 90 else f"{minutes // 60}h {minutes % 60}m"


@contextmanager
def track_progress(title: str, total: int, completed: int = 0) -> Iterator[Callable[..., None]]:
    """Yields a function to call after each of `total` units of work, of which `completed` are already done.

    The function takes a new total, if the estimate has changed.
    """
    if sys.stderr.isatty() and is_primary_process() and logger.isEnabledFor(logging.INFO):
        from rich import console, progress  # `import timm_hdarts` does not need it

        with progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(),
            "left",
            console=console.Console(stderr=True),
            transient=True,
            refresh_per_second=2,
            speed_estimate_period=600,
            redirect_stdout=False,
        ) as bar:
            task = bar.add_task(title, total=total, completed=completed)
            yield lambda total=total: bar.update(task, advance=1, total=total)
        return
    start_time = log_time = time.monotonic()
    initial_count = completed

    def advance(total: int = total) -> None:
        nonlocal completed, log_time
        completed += 1
        if (now := time.monotonic()) - log_time >= LOG_INTERVAL_SECONDS:
            log_time, remaining = now, (now - start_time) / (completed - initial_count) * (total - completed)
            logger.info(f"{title}: {completed:,} of {total:,}, about {format_duration(remaining)} left")

    yield advance
