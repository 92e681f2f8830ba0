"""The operations on a cell's edges."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_weights

from timm_hdarts.backends.compiler.tracer import ALL_CHANNELS, ChannelChunk, LazyTensor, Tracer

# Kernel size, dilation and number of (ReLU, depthwise, 1x1, BatchNorm) repetitions.
SEPARABLE_CONVS = {
    "sep_conv_3x3": (3, 1, 2),
    "sep_conv_5x5": (5, 1, 2),
    "sep_conv_7x7": (7, 1, 2),
    "dil_conv_3x3": (3, 2, 1),
    "dil_conv_5x5": (5, 2, 1),
}


class FoldableSequential(nn.Sequential):
    """A sequence of layers whose BatchNorms can be folded for inference."""

    def reparameterize(self) -> None:
        """Folds each BatchNorm into the convolution before it; timm's `reparameterize_model` calls this."""
        for index, (conv, norm) in enumerate(zip(list(self), list(self)[1:], strict=False), start=1):
            if isinstance(conv, nn.Conv2d) and _is_foldable(norm):
                _fold_batch_norm(conv, norm, slice(None))
                self[index] = nn.Identity()


class FactorizedReduce(nn.Module):
    """Halves the resolution with two 1x1 convolutions of stride 2, the second shifted one pixel down and right.

    The stride is applied by slicing, because PyTorch's CPU backward pass corrupts memory for a strided, channels-last
    1x1 convolution with few channels.

    Args:
        in_channels: The channels of the input.
        channels: The channels of each output chunk.
        affine: Whether the BatchNorm has a weight and a bias.
        chunk_count: The number of independent operations on the same input, stacked along the channels.
        factory_kwargs: The `device` and `dtype` of the layers.
    """

    def __init__(
        self, in_channels: int, channels: int, affine: bool = True, chunk_count: int = 1, **factory_kwargs: Any
    ) -> None:
        super().__init__()
        self.chunk_count = chunk_count
        self.relu = nn.ReLU()
        self.conv_1 = nn.Conv2d(in_channels, chunk_count * channels // 2, 1, bias=False, **factory_kwargs)
        self.conv_2 = nn.Conv2d(in_channels, chunk_count * channels // 2, 1, bias=False, **factory_kwargs)
        self.bn: nn.Module = nn.BatchNorm2d(chunk_count * channels, affine=affine, **factory_kwargs)

    def forward(self, x: Tensor) -> Tensor:
        return self.bn(self.apply_convs(self.relu(x)))

    def apply_convs(self, x: Tensor) -> Tensor:
        """Returns the input of the BatchNorm, given the output `x` of the ReLU."""
        padded = functional.pad(x, [0, 1, 0, 1])  # keeps both halves the same shape for an odd height or width
        halves = [self.conv_1(x[:, :, ::2, ::2]), self.conv_2(padded[:, :, 1::2, 1::2])]
        if self.chunk_count == 1:
            return torch.cat(halves, dim=1)
        chunks = [half.chunk(self.chunk_count, dim=1) for half in halves]
        return torch.cat([chunks[index % 2][index // 2] for index in range(2 * self.chunk_count)], dim=1)

    def lower(self, tracer: Tracer, x: LazyTensor, chunk: ChannelChunk = ALL_CHANNELS) -> LazyTensor:
        """Traces one `chunk` of `forward(x)` for the fused backend."""
        halves = tracer.trace_shifted_convs([self.conv_1, self.conv_2], tracer.trace_module(self.relu, x), chunk)
        return tracer.trace_module(self.bn, halves, chunk=chunk)

    def reparameterize(self) -> None:
        """Folds the BatchNorm into both convolutions."""
        if _is_foldable(self.bn):
            half = self.conv_1.out_channels
            _fold_batch_norm(self.conv_1, self.bn, slice(None, half))
            _fold_batch_norm(self.conv_2, self.bn, slice(half, None))
            self.bn = nn.Identity()


def create_conv_bn(
    in_channels: int,
    channels: int,
    kernel_size: int,
    stride: int = 1,
    relu: bool = True,
    affine: bool = True,
    **factory_kwargs: Any,
) -> FoldableSequential:
    """Returns an optional ReLU, a convolution and a BatchNorm.

    Args:
        in_channels: The channels of the input.
        channels: The channels of the output.
        kernel_size: The height and width of the filter.
        stride: The stride of the convolution.
        relu: Whether to start with a ReLU.
        affine: Whether the BatchNorm has a weight and a bias.
        factory_kwargs: The `device` and `dtype` of the layers.
    """
    return FoldableSequential(
        *([nn.ReLU()] if relu else []),
        nn.Conv2d(in_channels, channels, kernel_size, stride, padding=kernel_size // 2, bias=False, **factory_kwargs),
        nn.BatchNorm2d(channels, affine=affine, **factory_kwargs),
    )


def create_separable_conv_layers(
    name: str, channels: int, stride: int, affine: bool = True, chunk_count: int = 1, **factory_kwargs: Any
) -> list[nn.Module]:
    """Returns the layers of a separable or dilated convolution.

    Args:
        name: A key of `SEPARABLE_CONVS`.
        channels: The channels of each chunk.
        stride: The stride of the first depthwise convolution.
        affine: Whether the BatchNorms have a weight and a bias.
        chunk_count: The number of independent operations, stacked along the channels.
        factory_kwargs: The `device` and `dtype` of the layers.
    """
    kernel_size, dilation, repetition_count = SEPARABLE_CONVS[name]
    width, padding = chunk_count * channels, dilation * (kernel_size // 2)
    layers: list[nn.Module] = []
    for repetition in range(repetition_count):
        layers += [
            nn.ReLU(),
            nn.Conv2d(
                width,
                width,
                kernel_size,
                1 if repetition else stride,
                padding,
                dilation,
                width,
                bias=False,
                **factory_kwargs,
            ),
            nn.Conv2d(width, width, 1, groups=chunk_count, bias=False, **factory_kwargs),
            nn.BatchNorm2d(width, affine=affine, **factory_kwargs),
        ]
    return layers


def create_operation(name: str, channels: int, stride: int, affine: bool = True, **factory_kwargs: Any) -> nn.Module:
    """Returns the module for an edge.

    Args:
        name: The name of the operation in a genotype.
        channels: The channels of the input and of the output.
        stride: 1, or 2 to halve the resolution.
        affine: Whether the BatchNorms have a weight and a bias.
        factory_kwargs: The `device` and `dtype` of the layers.
    """
    match name:
        case "max_pool_3x3":
            return nn.MaxPool2d(3, stride, padding=1)
        case "avg_pool_3x3":
            return nn.AvgPool2d(3, stride, padding=1, count_include_pad=False)
        case "skip_connect":
            return nn.Identity() if stride == 1 else FactorizedReduce(channels, channels, affine, **factory_kwargs)
        case "conv_7x1_1x7":
            return FoldableSequential(
                nn.ReLU(),
                nn.Conv2d(channels, channels, (1, 7), (1, stride), padding=(0, 3), bias=False, **factory_kwargs),
                nn.Conv2d(channels, channels, (7, 1), (stride, 1), padding=(3, 0), bias=False, **factory_kwargs),
                nn.BatchNorm2d(channels, affine=affine, **factory_kwargs),
            )
    return FoldableSequential(*create_separable_conv_layers(name, channels, stride, affine, **factory_kwargs))


def _is_foldable(norm: nn.Module) -> bool:
    """A subclass is not foldable: timm's `BatchNormAct2d`, for example, also applies an activation."""
    return type(norm) is nn.BatchNorm2d and norm.affine and norm.track_running_stats


def _fold_batch_norm(conv: nn.Conv2d, norm: Any, channel_slice: slice) -> None:
    conv.weight, conv.bias = fuse_conv_bn_weights(
        conv.weight,
        conv.bias,
        norm.running_mean[channel_slice],
        norm.running_var[channel_slice],
        norm.eps,
        norm.weight[channel_slice],
        norm.bias[channel_slice],
    )
