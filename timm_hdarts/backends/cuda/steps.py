"""Splits the fused convolutions of a graph into steps that each have one kernel."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import isqrt

from timm_hdarts.backends.compiler.ir import (
    ChannelGate,
    ConvGroup,
    Filter,
    GlobalPool,
    Graph,
    Offset,
    ParameterSlice,
    Pool,
    TensorNode,
    WeightedSum,
)
from timm_hdarts.errors import UnsupportedError


@dataclass(eq=False)
class Im2colStep:
    """Copies the input of each tap. `output` is their concatenation."""

    source: TensorNode
    relu: bool
    stride: Offset
    taps: tuple[Offset, ...]
    output: TensorNode


@dataclass(eq=False)
class DepthwiseStep:
    """A ReLU and a square depthwise convolution."""

    source: TensorNode
    weight: ParameterSlice
    kernel_size: int
    dilation: int
    stride: int
    output: TensorNode


@dataclass(eq=False)
class PointwiseStep:
    """A matrix product. `source` is either `conv_input`, or the output of an im2col or depthwise step on it."""

    source: TensorNode
    relu: bool
    conv_input: TensorNode
    filters: list[Filter]
    output: TensorNode


Step = Im2colStep | DepthwiseStep | PointwiseStep | Pool | GlobalPool | ChannelGate | WeightedSum


def split_into_steps(graph: Graph) -> Iterator[Step]:
    """Yields the steps of `graph` in topological order."""
    for operation in graph.operations:
        if isinstance(operation, ConvGroup):
            yield from _split_conv_group(operation)
        else:
            yield operation


def _split_conv_group(group: ConvGroup) -> Iterator[Step]:
    source, relu, taps = group.source, group.relu, group.dense_taps
    output_size = group.convs[0].output.height, group.convs[0].output.width
    if taps and (taps != ((0, 0),) or group.stride != (1, 1)):
        im2col = Im2colStep(source, relu, group.stride, taps, TensorNode(source.segments * len(taps), *output_size))
        yield im2col
        source, relu = im2col.output, False
    for conv in group.convs:
        if conv.depthwise is None:
            yield PointwiseStep(source, relu, group.source, conv.dense_filters, conv.output)
        else:
            depthwise = _create_depthwise_step(group, conv.depthwise, TensorNode(source.segments, *output_size))
            yield depthwise
            yield PointwiseStep(depthwise.output, False, group.source, conv.dense_filters, conv.output)


def _create_depthwise_step(group: ConvGroup, depthwise: Filter, output: TensorNode) -> DepthwiseStep:
    kernel_size, stride = isqrt(len(depthwise.taps)), group.stride[0]
    dilation = depthwise.taps[1][1] - depthwise.taps[0][1] if kernel_size > 1 else 1
    offsets = [(index - kernel_size // 2) * dilation for index in range(kernel_size)]
    is_square = depthwise.taps == tuple((row, column) for row in offsets for column in offsets)
    if not (group.relu and is_square and kernel_size <= 7 and max(stride, dilation) <= 2):
        raise UnsupportedError("a depthwise convolution has a shape or stride without a CUDA kernel")
    return DepthwiseStep(group.source, depthwise.weight, kernel_size, dilation, stride, output)
