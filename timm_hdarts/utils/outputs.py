"""The output guard: a command replaces only a file that the same kind of command wrote, and that is unchanged since.

Each output `NAME` has a record `.NAME.hdarts` beside it, whose lines hold the output's kind and SHA-256.
"""

import filecmp
import hashlib
import itertools
import mmap
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from timm_hdarts.errors import InputError
from timm_hdarts.utils.files import create_atomic_path, encode_content
from timm_hdarts.utils.logging import logger

_MAX_LISTED_NAMES = 8


@dataclass(frozen=True)
class OutputKind:
    """A type of output file.

    Attributes:
        name: The identifier that records store.
        suffixes: The permitted suffixes of the file's name. If there are none, any name is permitted.
        signature: A regular expression that matches the content. It recognizes an output that has no record, such as
            one from an earlier release, but cannot show that it is unchanged.
        keeps_backup: Whether such an output is replaced, and kept as `NAME.bak`. Otherwise only identical content
            replaces it, as suits formats that users edit.
    """

    name: str
    suffixes: tuple[str, ...]
    signature: bytes
    keeps_backup: bool


PREDICTIONS = OutputKind("predictions", (".csv",), rb"\Apath,label,probability\n", keeps_backup=False)
DERIVED_GENOTYPE = OutputKind("derived-genotype", (), rb'\A\{\n  "format": \d+,\n  "cells": \{', keeps_backup=False)
DRAWING = OutputKind("drawing", (".svg", ".png"), rb"https://matplotlib\.org/", keeps_backup=False)
EVALUATION_REPORT = OutputKind("evaluation-report", (".html",), rb"<title>hdarts eval</title>", keeps_backup=True)
ONNX_MODEL = OutputKind("onnx-model", (".onnx",), rb'(?s)preprocessing\x12.{1,2}\{"input_size": \[', keeps_backup=True)
RUN_FILE = OutputKind(
    "run-file",
    (),
    rb"<title>hdarts (search|train|fit|select)"  # report.html
    rb'|\A\{"epoch": 1, "steps": '  # metrics.jsonl
    rb'|\A\{"format": \d+, "candidates": '  # alphas.json
    rb'|\A\{\n  "data": .*\n  "data_dir": '  # data_location.json
    rb'|\A\{\n(  "format": \d+,\n)?  "(command|settings|cells)": '  # settings.json, plan.json and genotype.json
    rb"|\Arank,name,top1_mean,",  # results.csv
    keeps_backup=True,
)


def check_output_file(file: str | os.PathLike[str], kind: OutputKind) -> None:
    """Raises `InputError` unless `file` can be written without loss. A command calls it before any work.

    Args:
        file: The file that the command will write.
        kind: Its type.
    """
    path = Path(file)
    if kind.suffixes and path.suffix.lower() not in kind.suffixes:
        raise InputError(f"the output file's name must end in {' or '.join(kind.suffixes)}, unlike {path}")
    with _translate_os_errors(path):
        _require_writable_directory(path.resolve().parent)
        _verify_existing_file(path, kind)


@contextmanager
def create_output_file(file: str | os.PathLike[str], kind: OutputKind) -> Iterator[Path]:
    """Yields a temporary path, which atomically replaces `file` if `check_output_file` still permits that.

    Args:
        file: The file to write.
        kind: Its type.
    """
    path = Path(file)
    check_output_file(path, kind)
    with create_atomic_path(path) as temp_path:
        yield temp_path
        entry = _verify_existing_file(path, kind)
        if entry is None and _has_content(path) and not filecmp.cmp(path, temp_path, shallow=False):
            _back_up_unrecorded_file(path, kind)
        # The record holds both versions, because the process may be killed before the rename.
        _write_record(path, filter(None, (_compute_entry(temp_path, kind), entry)))


def write_output_file(file: str | os.PathLike[str], content: str | bytes, kind: OutputKind) -> None:
    """Writes `content` through `create_output_file`.

    Args:
        file: The file to write.
        content: Its bytes, or text to encode as UTF-8.
        kind: Its type.
    """
    with create_output_file(file, kind) as temp_path:
        temp_path.write_bytes(encode_content(content))


def record_output_file(path: Path, kind: OutputKind) -> None:
    """Permits replacing a file that the caller has read, and whose content it will write back.

    Args:
        path: The file.
        kind: Its type.
    """
    _write_record(path, [_compute_entry(path, kind)])


def check_output_directory(path: Path, reserved_patterns: Iterable[str] = ("*",), reason: str = "") -> None:
    """Raises `InputError` unless `path` is a writable directory without reserved names, or can be created.

    Args:
        path: The directory that the command will write.
        reserved_patterns: The glob patterns of the entries that must not exist. By default it must be empty.
        reason: A clause that follows the list of those entries in the message.
    """
    with _translate_os_errors(path):
        _require_writable_directory(path)
        names = [str(match.relative_to(path)) for pattern in reserved_patterns for match in sorted(path.glob(pattern))]
    if names:
        listing = ", ".join(names[:_MAX_LISTED_NAMES]) + (", ..." if len(names) > _MAX_LISTED_NAMES else "")
        raise InputError(f"{path} already exists and holds {listing}{reason}; move that, or choose another --out")


@contextmanager
def _translate_os_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:  # Path.resolve raises RuntimeError for a symlink loop
        raise InputError(f"cannot write {path}: {getattr(error, 'strerror', None) or error}") from None


def _require_writable_directory(path: Path) -> None:
    """Checks the nearest existing ancestor if `path` does not exist."""
    existing = next(candidate for candidate in (path, *path.absolute().parents) if candidate.exists())
    if not existing.is_dir():
        raise OSError(f"{existing} is not a directory")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise OSError(f"there is no permission to write in {existing}")


def _has_content(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


def _verify_existing_file(path: Path, kind: OutputKind) -> str | None:
    """Returns the record's line for `path`, or None if `path` is absent, empty or matches only `kind.signature`."""
    if path.exists() and not path.is_file():
        raise OSError("it is not a regular file")
    if not _has_content(path):
        return None
    record_path = _get_record_path(path)
    if not record_path.exists():
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            if re.search(kind.signature, content):
                return None
        raise _create_overwrite_error(path, "was not written by this command")
    record = record_path.read_text(errors="replace")
    if not record.startswith(f"{kind.name} "):
        raise _create_overwrite_error(path, "is the output of another command")
    entry = _compute_entry(path, kind)
    if entry not in record.splitlines():
        raise _create_overwrite_error(path, "was changed after hdarts wrote it")
    return entry


def _back_up_unrecorded_file(path: Path, kind: OutputKind) -> None:
    if not kind.keeps_backup:
        raise _create_overwrite_error(path, "differs from the new output, and no record shows that it is unedited")
    target = path.resolve()
    candidates = (target.with_name(f"{target.name}.bak{index or ''}") for index in itertools.count())
    backup_path = next(candidate for candidate in candidates if not os.path.lexists(candidate))
    target.rename(backup_path)
    logger.info(f"Kept the previous {path} as {backup_path.name}, because no record shows that it is unedited.")


def _create_overwrite_error(path: Path, reason: str) -> InputError:
    return InputError(f"{path} {reason}, so it is not overwritten; move or delete it, or choose another output path")


def _get_record_path(path: Path) -> Path:
    target = path.resolve()
    return target.with_name(f".{target.name}.hdarts")


def _compute_entry(path: Path, kind: OutputKind) -> str:
    with path.open("rb") as file:
        return f"{kind.name} {hashlib.file_digest(file, 'sha256').hexdigest()}"


def _write_record(path: Path, entries: Iterable[str]) -> None:
    with create_atomic_path(_get_record_path(path)) as temp_path:
        temp_path.write_text("".join(f"{entry}\n" for entry in entries))
