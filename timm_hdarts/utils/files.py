"""Atomic writes of files and directories, and checksum verification."""

import os
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from timm_hdarts.errors import HdartsError


@contextmanager
def create_atomic_path(path: Path) -> Iterator[Path]:
    """Yields a temporary path for a file or directory, which is synced and renamed to `path` on success."""
    path = path.resolve()
    temp_path = path.with_name(f".{path.name}.partial")
    try:
        if path.exists() and not (path.is_file() or path.is_dir()):  # a rename would destroy a device or a pipe
            raise OSError("it is not a regular file")
        path.parent.mkdir(parents=True, exist_ok=True)
        _remove_path(temp_path)
        yield temp_path
        for file_path in filter(Path.is_file, temp_path.iterdir() if temp_path.is_dir() else [temp_path]):
            with file_path.open("rb+") as file:
                os.fsync(file.fileno())
        temp_path.replace(path)
    except OSError as error:
        raise HdartsError(f"cannot write {path}: {error.strerror or error}") from None
    finally:
        _remove_path(temp_path)


def write_atomically(path: Path, content: str | bytes | memoryview) -> None:
    with create_atomic_path(path) as temp_path:
        temp_path.write_bytes(encode_content(content))


def encode_content(content: str | bytes | memoryview) -> bytes | memoryview:
    return content.encode(errors="replace") if isinstance(content, str) else content


def verify_zip_checksums(file: Path | IO[bytes]) -> None:
    """Raises `zipfile.BadZipFile` if a member fails its CRC-32, which `torch.load` does not check."""
    with zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            if member.CRC:  # torch.serialization.set_crc32_options(False) writes zero
                with archive.open(member) as stream:
                    while stream.read(1 << 20):
                        pass


def _remove_path(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    elif path.exists():
        path.unlink()
