"""Logs a run's metrics for TensorBoard."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from timm_hdarts.errors import InputError


def create_tensorboard_logger(directory: Path) -> Callable[[dict[str, Any]], None]:
    """Returns a function that writes the metrics of one epoch to `directory`."""
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:
        raise InputError("--tensorboard needs the tensorboard package: pip install tensorboard") from None

    def log_metrics(metrics: dict[str, Any]) -> None:
        with SummaryWriter(str(directory), purge_step=metrics["epoch"]) as writer:
            for name, value in metrics.items():
                for key, scalar in value.items() if isinstance(value, dict) else [("", value)]:
                    writer.add_scalar(f"{name}/{key}".rstrip("/"), scalar, metrics["epoch"])

    return log_metrics
