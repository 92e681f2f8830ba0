"""Counts mult-adds with fvcore, as a check that is independent of `complexity.py`."""

import warnings

import torch
from torch import nn

from timm_hdarts.backends.dispatch import use_backend

# fvcore's total also has normalization, pooling and interpolation, which the mobile budget leaves out.
_PRODUCT_OPERATORS = ("conv", "linear", "addmm", "bmm", "matmul", "einsum")


def count_mult_adds_with_fvcore(module: nn.Module, input_size: tuple[int, ...]) -> int:
    """Returns the mult-adds of the convolutions and matrix products that reach the output, for one image.

    Args:
        module: A module on the CPU, which is left in eval mode. fvcore does not count fused attention.
        input_size: The (channels, height, width) of the image.
    """
    with warnings.catch_warnings(action="ignore"), torch.no_grad(), use_backend("portable"):
        from fvcore.nn import FlopCountAnalysis

        analysis = FlopCountAnalysis(module.eval(), torch.zeros(1, *input_size))
        counts = analysis.unsupported_ops_warnings(False).uncalled_modules_warnings(False).by_operator()
    return int(sum(counts[name] for name in _PRODUCT_OPERATORS))
