"""Extracts a ZIP archive of a dataset into the cache, so that it is read as the directory would be."""

import hashlib
import lzma
import os
import shutil
import time
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path, PureWindowsPath

from filelock import FileLock

from timm_hdarts.data.cache import MAX_UNUSED_DAYS, get_cache_directory
from timm_hdarts.data.layout_checks import list_loose_images
from timm_hdarts.data.readers.image_folder import list_directory
from timm_hdarts.data.readers.table_rows import list_tables
from timm_hdarts.data.split_names import is_split_name
from timm_hdarts.errors import InputError
from timm_hdarts.utils.files import create_atomic_path
from timm_hdarts.utils.logging import track_progress

MAX_MEMBERS = 2_000_000
MAX_DEPTH = 32
MAX_EXPANSION = 100  # the extracted size over the archive's size, which is checked above `MIN_CHECKED_BYTES`
MIN_CHECKED_BYTES = 256 * 2**20
# zipfile raises RuntimeError for an encrypted member or an unknown compression method.
_ARCHIVE_ERRORS = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError, ValueError, OSError)


def extract_archive(path: Path) -> Path:
    """Returns the dataset's directory, below any directories that only wrap it. An earlier extraction is reused.

    Args:
        path: The .zip file.
    """
    try:
        status = path.stat()
        key = os.fsencode(f"{path.resolve()} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}")
        directory = get_cache_directory().absolute() / "archives" / hashlib.sha256(key).hexdigest()[:32]
        directory.parent.mkdir(parents=True, exist_ok=True, mode=0o700)  # it holds copies of the user's images
        with FileLock(directory.with_suffix(".lock")):
            if not directory.is_dir():
                _remove_unused_directories(directory.parent)
                _extract_members(path, directory)
            os.utime(directory)
    except InputError:  # it is a ValueError too
        raise
    except _ARCHIVE_ERRORS as error:
        raise InputError(f"cannot extract {path}: {error}. Extract it yourself, and give the directory") from None
    while len(names := list_directory(directory)[0]) == 1 and not is_split_name(names[0]):
        if list_loose_images(directory) or list_tables(directory):
            break
        directory /= names[0]
    return directory


def _extract_members(path: Path, directory: Path) -> None:
    # macOS and Info-ZIP write UTF-8 names without the flag that says so.
    with zipfile.ZipFile(path, metadata_encoding="utf-8") as archive:
        members = [member for member in archive.infolist() if not member.filename.endswith(("/", "\\"))]
        _check_members(path, members, shutil.disk_usage(directory.parent).free)
        with create_atomic_path(directory) as root, track_progress(f"Extracting {path.name}", len(members)) as advance:
            root.mkdir()
            for member in members:
                target = root.joinpath(*PureWindowsPath(member.filename).parts)
                target.parent.mkdir(parents=True, exist_ok=True)
                with archive.open(member) as source, target.open("xb") as file:  # it reads at most `file_size` bytes
                    shutil.copyfileobj(source, file)
                advance()


def _check_members(path: Path, members: list[zipfile.ZipInfo], free_bytes: int) -> None:
    size = sum(member.file_size for member in members)
    if len(members) > MAX_MEMBERS or size > max(MIN_CHECKED_BYTES, MAX_EXPANSION * path.stat().st_size):
        raise InputError(
            f"{path} holds {len(members):,} files of {size:,} bytes; the limits are {MAX_MEMBERS:,} files and "
            f"{MAX_EXPANSION} times its own size. If you trust it, extract it yourself and give the directory"
        )
    if size > free_bytes:
        raise InputError(f"{path} needs {size:,} bytes in the cache, which has {free_bytes:,} free; set HDARTS_CACHE")
    for member in members:
        name = PureWindowsPath(member.filename)  # it accepts both separators, and recognizes drives
        if name.anchor or ".." in name.parts or not 0 < len(name.parts) <= MAX_DEPTH:
            raise InputError(
                f"{path} holds the path {member.filename[:200]!r}; paths must be relative, without .., and at most "
                f"{MAX_DEPTH} levels deep"
            )


def _remove_unused_directories(parent: Path) -> None:
    for directory in parent.glob("[0-9a-f]" * 32):
        with suppress(OSError):  # another process may remove it first
            if time.time() - directory.stat().st_mtime > MAX_UNUSED_DAYS * 24 * 3600:
                # The rename keeps an interrupted removal from leaving a part of the dataset under its key.
                shutil.rmtree(directory.rename(directory.with_suffix(".removed")))
