"""Replaces strides by dilation, for `output_stride`.

The result is exact: subsampling the output of a dilated operation gives the output of the original one.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from timm_hdarts.layers.operations import FactorizedReduce


class DilatedPool(nn.Module):
    """A 3x3 pooling with stride 1 that excludes the padding. `nn.AvgPool2d` has no dilation.

    Args:
        is_max: Whether to take the maximum instead of the average.
        dilation: The distance between the pixels of a window.
    """

    def __init__(self, is_max: bool, dilation: int) -> None:
        super().__init__()
        self.is_max, self.dilation = is_max, dilation

    def forward(self, x: Tensor) -> Tensor:
        if self.is_max:
            padded = functional.pad(x, [self.dilation] * 4, value=float("-inf"))
            return functional.max_pool2d(padded, 3, stride=1, dilation=self.dilation)
        return self._sum_windows(x) / self._sum_windows(torch.ones_like(x[:1, :1]))

    def _sum_windows(self, x: Tensor) -> Tensor:
        step = self.dilation
        x = functional.pad(x, [step] * 4)
        x = x[:, :, : -2 * step] + x[:, :, step:-step] + x[:, :, 2 * step :]
        return x[:, :, :, : -2 * step] + x[:, :, :, step:-step] + x[:, :, :, 2 * step :]


class DilatedFactorizedReduce(nn.Module):
    """A `FactorizedReduce` with stride 1.

    Args:
        source: The module whose layers it takes over.
        dilation: The shift of the second convolution, in pixels.
    """

    def __init__(self, source: FactorizedReduce, dilation: int) -> None:
        super().__init__()
        self.relu, self.conv_1, self.conv_2, self.bn = source.relu, source.conv_1, source.conv_2, source.bn
        self.dilation = dilation

    def forward(self, x: Tensor) -> Tensor:
        x = self.relu(x)
        shifted = functional.pad(x, [0, self.dilation, 0, self.dilation])[:, :, self.dilation :, self.dilation :]
        return self.bn(torch.cat([self.conv_1(x), self.conv_2(shifted)], dim=1))

    reparameterize = FactorizedReduce.reparameterize


def dilate_operation(operation: nn.Module, dilation: int) -> nn.Module:
    """Returns `operation` with stride 1 and the same parameters. It modifies convolutions in place.

    Args:
        operation: A result of `create_operation`.
        dilation: The product of the strides that were removed before its input.
    """
    if isinstance(operation, FactorizedReduce):
        return DilatedFactorizedReduce(operation, dilation)
    if isinstance(operation, nn.MaxPool2d | nn.AvgPool2d):
        return DilatedPool(isinstance(operation, nn.MaxPool2d), dilation)
    dilations = (dilation, dilation)
    for layer in operation.modules():
        if isinstance(layer, nn.Conv2d):
            layer.dilation = _multiply_pairs(layer.dilation, dilations)
            layer.padding = _multiply_pairs(layer.padding, dilations)  # type: ignore[arg-type]
            dilations, layer.stride = _multiply_pairs(layer.stride, dilations), (1, 1)
    return operation


def _multiply_pairs(first: tuple[int, ...], second: tuple[int, ...]) -> tuple[int, int]:
    return first[0] * second[0], first[1] * second[1]
