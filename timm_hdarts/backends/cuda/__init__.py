"""The CUDA target: compiles a graph to launches of Triton kernels."""

import functools

import torch

_MIN_CAPABILITY = (8, 0)  # for bf16 and TF32 matrix products


@functools.cache
def supports_device(device: torch.device) -> bool:
    """Returns whether the kernels can run on `device`, which must be a CUDA device."""
    if torch.version.hip or torch.cuda.get_device_capability(device) < _MIN_CAPABILITY:
        return False
    try:
        from triton.runtime import driver

        driver.active.get_current_target()
    except Exception:  # Triton is missing, or the C compiler or Python headers that it needs to build its driver
        return False
    return True
