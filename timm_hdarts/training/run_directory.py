"""A run directory: its lock, settings, checkpoint and metrics."""

import io
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from timm_hdarts.errors import HdartsError, InputError
from timm_hdarts.training.distributed import DistributedContext
from timm_hdarts.training.migrations import CHECKPOINT_MIGRATIONS, SETTINGS_MIGRATIONS, migrate
from timm_hdarts.training.schema import RUN_FORMAT, EpochMetrics, deserialize_recipe
from timm_hdarts.utils.files import verify_zip_checksums, write_atomically

_OUTPUT_NAMES = ("checkpoint.pt", "metrics.jsonl", "report.html", "genotype.json", "alphas.json", "model")


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path, self.checkpoint_path = path, path / "checkpoint.pt"
        self._settings_path, self._lock = path / "settings.json", FileLock(path / ".lock", timeout=0)

    def acquire_lock(self) -> None:
        """Creates the directory if necessary, and excludes other processes from it."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except Timeout:
            raise InputError(
                f"another process is running in {self.path}; wait for it or choose another --out"
            ) from None
        except OSError as error:
            raise InputError(f"cannot use {self.path} as a run directory: {error.strerror}") from None

    def release_lock(self) -> None:
        self._lock.release()

    def validate_config(self, settings: Mapping[str, Any]) -> None:
        """Checks `settings` against those of the run to resume, or stores them if there is none."""
        requested = json.loads(json.dumps({"format": RUN_FORMAT, **settings}))
        stored = self.read_settings()
        if stored is None or not self.checkpoint_path.exists():
            if outputs := [name for name in _OUTPUT_NAMES if (self.path / name).exists()]:
                raise InputError(f"{self.path} holds {', '.join(outputs)} but no run to resume; choose another --out")
            write_atomically(self._settings_path, json.dumps(requested, indent=2) + "\n")  # no work was saved yet
        else:
            require_same_settings(stored, requested, self._settings_path)

    def load_resumed_settings(self, command: str, context: DistributedContext) -> dict[str, Any] | None:
        """Returns the settings of the run of `command` that has a checkpoint here, if any, in every process."""

        def encode_settings() -> bytes:
            has_checkpoint = os.path.exists(self.checkpoint_path)  # noqa: PTH110 - it never raises
            return json.dumps(self.read_settings() if has_checkpoint else None).encode()

        settings = json.loads(context.run_on_primary(encode_settings))
        return settings if settings and settings["command"] == command else None

    def read_checkpoint(self) -> bytes | None:
        return self.checkpoint_path.read_bytes() if self.checkpoint_path.exists() else None

    def decode_checkpoint(self, content: bytes) -> dict[str, Any]:
        try:
            verify_zip_checksums(io.BytesIO(content))
            checkpoint = dict(torch.load(io.BytesIO(content), map_location="cpu", weights_only=True))
        except Exception:  # a damaged archive raises many types
            raise HdartsError(
                f"{self.checkpoint_path} is damaged; restore it from a copy or choose another --out"
            ) from None
        return migrate(checkpoint, CHECKPOINT_MIGRATIONS, self.checkpoint_path)

    def save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        buffer = io.BytesIO()  # torch.save would turn a full disk into an obscure RuntimeError
        torch.save(checkpoint, buffer)
        write_atomically(self.checkpoint_path, buffer.getbuffer())

    def save_metrics(self, metrics: list[EpochMetrics]) -> None:
        write_atomically(self.path / "metrics.jsonl", "".join(json.dumps(row) + "\n" for row in metrics))

    def read_settings(self) -> dict[str, Any] | None:
        """Returns settings.json in the current format, or None if there is none."""
        if not self._settings_path.exists():
            return None
        with suppress(ValueError, RecursionError, TypeError, KeyError, AttributeError):
            stored = migrate(json.loads(self._settings_path.read_bytes()), SETTINGS_MIGRATIONS, self.path)
            if stored["command"] == "train":
                deserialize_recipe(stored)
            if stored["data"]["version"]:
                return stored
        raise InputError(f"{self._settings_path} is damaged or does not belong to a run; choose another --out")


def require_same_settings(stored: Mapping[str, Any], requested: Mapping[str, Any], file: Path) -> None:
    """Refuses to resume a run with other settings.

    Args:
        stored: The settings that the run began with.
        requested: The settings of this call.
        file: The file in the run's directory that holds `stored`.
    """
    if differences := list(_list_differences(stored, requested)):
        header = f"cannot resume from {file.parent}: the settings or data differ from {file.name}."
        raise InputError("\n  ".join([header, *differences]) + "\nRepeat the run's command, or choose another --out.")


def _list_differences(stored: Any, requested: Any, name: str = "") -> Iterator[str]:
    if isinstance(stored, dict) and isinstance(requested, dict):
        if stored.get("command") != requested.get("command"):
            stored, requested = {"command": stored.get("command")}, {"command": requested.get("command")}
        for key in stored | requested:
            yield from _list_differences(stored.get(key), requested.get(key), f"{name}.{key}".lstrip("."))
    elif stored != requested:
        yield f"{name}: stored={json.dumps(stored)[:300]}, requested={json.dumps(requested)[:300]}"
