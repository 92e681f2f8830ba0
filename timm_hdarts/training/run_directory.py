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
from timm_hdarts.models.io import TRAINING_RECORD_NAME
from timm_hdarts.training.distributed import DistributedContext
from timm_hdarts.training.migrations import CHECKPOINT_MIGRATIONS, SETTINGS_MIGRATIONS, migrate
from timm_hdarts.training.schema import RUN_FORMAT, EpochMetrics, deserialize_recipe
from timm_hdarts.utils.files import verify_zip_checksums, write_atomically
from timm_hdarts.utils.outputs import RUN_FILE, check_output_directory, check_output_file, write_output_file

_RESULT_NAMES = {"train": "model", "search": "genotype.json", "derive": "alphas.json"}  # by command
_REWRITTEN_NAMES = ("metrics.jsonl", "report.html", "alphas.json", "data_location.json")  # after each epoch
# A new run would overwrite these entries, or they would pass for its outputs.
_RESERVED_PATTERNS = (
    *("checkpoint.pt", *_REWRITTEN_NAMES, "genotype.json", "model", "tensorboard", TRAINING_RECORD_NAME),
    *("model.onnx", "perturbation-*", "plan.json", "trials"),
)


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
        if stored := self._check_outputs(settings["command"]):
            require_same_settings(stored, settings, self._settings_path)
        else:  # no work was saved yet
            content = json.dumps({"format": RUN_FORMAT, **settings}, indent=2) + "\n"
            write_output_file(self._settings_path, content, RUN_FILE)

    def load_resumed_settings(self, command: str, context: DistributedContext) -> dict[str, Any] | None:
        """Checks that `command` may run here, and returns the settings of the run that it resumes, if any.

        A run calls it before it reads any input. Every process gets the result.
        """

        def encode_settings() -> bytes:
            if os.path.exists(self._lock.lock_file):  # noqa: PTH110 - it never raises
                self.acquire_lock()
                self.release_lock()
            return json.dumps(self._check_outputs(command)).encode()

        return json.loads(context.run_on_primary(encode_settings))

    def _check_outputs(self, command: str) -> dict[str, Any] | None:
        """Returns the stored settings if there is a checkpoint to resume from."""
        check_output_directory(self.path, ())
        stored = self.read_settings()
        if stored is None or not self.checkpoint_path.exists():
            check_output_directory(self.path, _RESERVED_PATTERNS, " but no run to resume")
            check_output_file(self._settings_path, RUN_FILE)
            return None
        require_same_settings({"command": stored["command"]}, {"command": command}, self._settings_path)
        if not (self.path / _RESULT_NAMES[command]).exists():  # a finished run writes nothing
            for name in _REWRITTEN_NAMES:
                check_output_file(self.path / name, RUN_FILE)
        return stored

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
        write_output_file(self.path / "metrics.jsonl", "".join(json.dumps(row) + "\n" for row in metrics), RUN_FILE)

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
    requested = json.loads(json.dumps({"format": stored.get("format"), **requested}))
    stored_loss = stored.get("architecture_loss")
    if stored_loss and "values" not in stored_loss and requested["architecture_loss"]:
        del requested["architecture_loss"]["values"]  # the release that began the run did not record them
    if differences := list(_list_differences(stored, requested)):
        header = f"cannot resume from {file.parent}: the settings or data differ from {file.name}."
        raise InputError("\n  ".join([header, *differences]) + "\nRepeat the run's command, or choose another --out.")


def _list_differences(stored: Any, requested: Any, name: str = "") -> Iterator[str]:
    if isinstance(stored, dict) and isinstance(requested, dict):
        for key in stored | requested:
            yield from _list_differences(stored.get(key), requested.get(key), f"{name}.{key}".lstrip("."))
    elif stored != requested:
        yield f"{name}: stored={json.dumps(stored)[:300]}, requested={json.dumps(requested)[:300]}"
