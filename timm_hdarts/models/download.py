"""Downloads a checkpoint from its authors into PyTorch's cache, and verifies it before every use."""

import hashlib
import os
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

import torch
from filelock import FileLock
from huggingface_hub import constants

from timm_hdarts.errors import WeightsError
from timm_hdarts.utils.files import write_atomically
from timm_hdarts.utils.logging import logger

MAX_DOWNLOAD_BYTES = 100_000_000  # the largest entry has 53 MB
TIMEOUT_SECONDS = 30  # without any data


def fetch_checkpoint(url: str, sha256: str, cache_directory: str | os.PathLike[str] | None = None) -> Path:
    """Returns the path of a file with the digest `sha256`, which is downloaded unless the cache has it.

    Args:
        url: The address of the file. Its last component is the name in the cache.
        sha256: The file's SHA-256 digest, in hexadecimal.
        cache_directory: timm's `cache_dir`. By default it is the checkpoint directory of `torch.hub`.
    """
    path = get_cache_path(url, cache_directory)
    try:
        if not _has_digest(path, sha256):
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{path}.lock"):
                if not _has_digest(path, sha256):  # another process may have downloaded it meanwhile
                    write_atomically(path, _download(url, sha256))
    except (OSError, HTTPException) as error:
        damage = " The file at that path has another SHA-256, so it is not used." if os.path.isfile(path) else ""  # noqa: PTH113
        raise WeightsError(
            f"cannot download {url}: {getattr(error, 'reason', None) or error}. Try again, or download it on another "
            f"machine and put it at {path}.{damage}"
        ) from None
    return path


def get_cache_path(url: str, cache_directory: str | os.PathLike[str] | None = None) -> Path:
    """Returns the path at which `fetch_checkpoint` looks for the file of `url`."""
    root = Path(cache_directory or Path(torch.hub.get_dir(), "checkpoints")).expanduser()
    return root / "timm_hdarts" / url.rpartition("/")[2]


def _has_digest(path: Path, sha256: str) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() == sha256


def _download(url: str, sha256: str) -> bytes:
    if constants.HF_HUB_OFFLINE:
        raise OSError("offline mode is on (HF_HUB_OFFLINE)")
    logger.info(f"Downloading {url}")
    with urlopen(url, timeout=TIMEOUT_SECONDS) as response:
        content: bytes = response.read(MAX_DOWNLOAD_BYTES)
    if (digest := hashlib.sha256(content).hexdigest()) != sha256:
        raise OSError(f"the {len(content):,} bytes received have the SHA-256 {digest}, not {sha256}")
    return content
