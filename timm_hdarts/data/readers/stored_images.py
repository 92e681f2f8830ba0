"""Reads the image files of a Hugging Face dataset, which are embedded, local, in an archive or remote."""

import functools
import hashlib
import os
import re
import zipfile
from pathlib import Path
from typing import Any

from timm_hdarts._compat import get_dataset_fingerprint

_LOCAL_ZIP_MEMBER = re.compile(r"zip://(?P<member>.+?)::(?P<archive>(?!.*://).+)")
_MAX_OPEN_ARCHIVES = 64
_ROWS_PER_BATCH = 1000


def read_stored_image(stored: dict[str, Any] | None) -> bytes:
    """Returns the content of an image file.

    Args:
        stored: A value of a `datasets.Image(decode=False)` column.
    """
    from datasets.utils.file_utils import xopen

    if stored is None:
        raise ValueError("its row has no image")
    if stored["bytes"] is not None:
        return stored["bytes"]
    if match := _LOCAL_ZIP_MEMBER.fullmatch(stored["path"]):  # `xopen` would parse the archive's index for each image
        archive = _open_archive(match["archive"], _describe_file(match["archive"]), os.getpid())
        return archive.read(match["member"])
    with xopen(stored["path"], "rb") as file:
        return file.read()


def compute_column_version(dataset: Any, column: str) -> bytes:
    """Returns a hash that changes whenever an image may have changed. A remote file counts by its URL alone.

    Args:
        dataset: A `datasets.Dataset`.
        column: Its column of type `datasets.Image`.
    """
    version = hashlib.sha256(f"{column} {dataset.features[column]} {get_dataset_fingerprint(dataset)}".encode())
    for cache_file in dataset.cache_files:  # they hold the embedded images
        version.update(_describe_file(cache_file["filename"]))
    for batch in dataset.select_columns([column]).with_format("arrow").iter(_ROWS_PER_BATCH):
        for stored in batch.column(0):
            if stored.is_valid and not stored["bytes"].is_valid:
                path = stored["path"].as_py() or ""
                version.update(os.fsencode(path) + _describe_file(path.rpartition("::")[2]))
    return version.digest()


def _describe_file(path: str) -> bytes:
    try:
        status = Path(path).stat()
    except OSError:  # it is remote, or decoding will report it
        return b""
    return f" {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} ".encode()


@functools.lru_cache(_MAX_OPEN_ARCHIVES)
def _open_archive(path: str, _description: bytes, _process_id: int) -> zipfile.ZipFile:
    """A changed archive is opened again. So is any in a forked worker, which would share its parent's file offset."""
    return zipfile.ZipFile(path)
