"""The numeric formats of the CUDA kernels."""

from typing import NamedTuple

import torch


class PrecisionConfig(NamedTuple):
    """The storage type of activations, and the precision of float32 matrix products: "tf32" or "ieee"."""

    dtype: torch.dtype
    dot_precision: str


def get_precision_config(device_type: str) -> PrecisionConfig:
    """Returns the formats that PyTorch's own convolutions currently use on `device_type`."""
    if torch.is_autocast_enabled(device_type):
        return PrecisionConfig(torch.get_autocast_dtype(device_type), "ieee")
    precision = torch.backends.cudnn.conv.fp32_precision  # type: ignore[attr-defined]
    return PrecisionConfig(torch.float32, "tf32" if precision == "tf32" else "ieee")
