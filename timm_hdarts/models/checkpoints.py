"""Reads the checkpoint files of DARTS-family code and of timm's train.py."""

import argparse
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from timm.models import clean_state_dict
from torch import Tensor

from timm_hdarts.errors import InputError, WeightsError
from timm_hdarts.utils.files import verify_zip_checksums

_STATE_DICT_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "net")
_UNUSED_TENSOR_NAME = re.compile(r"^(auxiliary_head|aux_head)\.|total_(ops|params)$")  # thop adds the last two
# Training scripts often store their best accuracy as a NumPy scalar. NumPy 1 and 2 pickle it under different names.
_NUMPY_SCALAR_CONSTRUCTOR = np.float64(0).__reduce__()[0]
_SAFE_GLOBALS: list[Any] = [
    argparse.Namespace,
    np.dtype,
    *(type(np.dtype(name)) for name in ("float16", "float32", "float64", "int32", "int64", "bool")),
    *((_NUMPY_SCALAR_CONSTRUCTOR, f"numpy.{module}.multiarray.scalar") for module in ("core", "_core")),
]


def read_checkpoint(path: Path, ema: bool) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Returns the weights, and the arguments of train.py if it wrote the file."""
    content = _load_checkpoint_file(path)
    if ema and "state_dict_ema" not in content:
        raise WeightsError(f"{path} has no EMA weights")
    keys = ("state_dict_ema",) if ema else _STATE_DICT_KEYS
    weights = next((content[key] for key in keys if isinstance(content.get(key), Mapping)), content)
    tensors = clean_state_dict({str(name): value for name, value in weights.items() if isinstance(value, Tensor)})
    arguments = vars(content["args"]) if isinstance(content.get("args"), argparse.Namespace) else {}
    return {name: tensor for name, tensor in tensors.items() if not _UNUSED_TENSOR_NAME.search(name)}, arguments


def _load_checkpoint_file(path: Path) -> Mapping[Any, Any]:
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        with path.open("rb") as file:
            if file.read(2) == b"PK":
                verify_zip_checksums(file)
        with torch.serialization.safe_globals(_SAFE_GLOBALS):
            content = torch.load(path, "cpu", weights_only=True)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    except zipfile.BadZipFile as error:
        raise WeightsError(f"{path} is damaged: {error}") from None
    except Exception:  # a damaged file raises many types
        raise WeightsError(
            f"{path} is damaged, is not a checkpoint, or holds Python objects that are unsafe to load. "
            "A file from torch.save(model.state_dict(), ...) works"
        ) from None
    return content if isinstance(content, Mapping) else {}
