"""The intermediate representation: a graph of fused convolutions, poolings, channel gates and weighted sums."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

from torch import nn

Offset = tuple[int, int]  # (row, column)


class ParameterSlice(NamedTuple):
    """A contiguous slice of a parameter or buffer.

    Attributes:
        tensor_index: The index of the tensor among the graph's tensors, which `Guards.list_tensors` lists.
        start: The index of the first element in the flattened tensor.
        shape: The shape of the slice.
        channel_offset: The first output channel that the slice contributes to.
    """

    tensor_index: int
    start: int
    shape: tuple[int, ...]
    channel_offset: int = 0

    @property
    def numel(self) -> int:
        return prod(self.shape)


@dataclass(eq=False)
class Normalization:
    """A BatchNorm, or only a bias if `running_stats` is None.

    Each consumer of a node applies it while loading, so normalized activations are never stored.
    """

    weight: list[ParameterSlice] = field(default_factory=list)
    bias: list[ParameterSlice] = field(default_factory=list)
    running_stats: tuple[ParameterSlice, ParameterSlice] | None = None  # mean and variance
    use_batch_stats: bool = False
    momentum: float = 0.0
    eps: float = 0.0


@dataclass(eq=False)
class TensorNode:
    """An activation tensor, without its batch dimension.

    Attributes:
        segments: The channel count of each concatenated input, or the node's only channel count.
        height: The number of rows.
        width: The number of columns.
        norm: The normalization that consumers apply to the stored values.
        concat_inputs: For a concatenation, its inputs. They have equal shapes and alias its buffer.
    """

    segments: tuple[int, ...]
    height: int
    width: int
    norm: Normalization | None = None
    concat_inputs: Sequence["TensorNode"] = ()

    @property
    def channels(self) -> int:
        return sum(self.segments)

    @property
    def pixel_count(self) -> int:
        return self.height * self.width

    @property
    def uses_batch_stats(self) -> bool:
        return self.norm is not None and self.norm.use_batch_stats


class Filter(NamedTuple):
    """Convolution weights, and the input offset that each tap (kernel position) reads."""

    weight: ParameterSlice
    taps: tuple[Offset, ...]


@dataclass(eq=False)
class FusedConv:
    """An optional depthwise convolution, then dense (groups=1) filters whose outputs are concatenated."""

    depthwise: Filter | None
    dense_filters: list[Filter]
    output: TensorNode


@dataclass(eq=False)
class ConvGroup:
    """Convolutions with the same input, ReLU, stride and taps, which share the preprocessing of that input."""

    source: TensorNode
    relu: bool
    stride: Offset
    dense_taps: tuple[Offset, ...] | None  # None if the convolutions start with a depthwise filter
    convs: list[FusedConv] = field(default_factory=list)


@dataclass(eq=False)
class Pool:
    """A 3x3 max or average pooling that excludes the padding."""

    source: TensorNode
    is_max: bool
    stride: int
    output: TensorNode


@dataclass(eq=False)
class GlobalPool:
    """The mean of each channel, as a node of one pixel."""

    source: TensorNode
    output: TensorNode


@dataclass(eq=False)
class ChannelGate:
    """`source * sigmoid(logits)`. `logits` has one pixel, no normalization and no other consumer."""

    source: TensorNode
    logits: TensorNode
    output: TensorNode


@dataclass(eq=False)
class WeightedSum:
    """A sum of (node, coefficient index) terms.

    The index selects one of an image's sum coefficients: the mixing weights, then the drop-path masks. None selects 1.
    """

    terms: list[tuple[TensorNode, int | None]]
    output: TensorNode


Operation = ConvGroup | Pool | GlobalPool | ChannelGate | WeightedSum


@dataclass(eq=False)
class Graph:
    """A traced model.

    Attributes:
        input: The image batch.
        mixing_count: The number of mixing weights.
        operations: The operations in topological order.
        outputs: The nodes that a call returns.
        noncontiguous_indices: The tensor indices of the parameters and buffers that are not contiguous.
        drop_paths: The module that samples each drop-path mask.
        training_batch_norms: An ordered set of the BatchNorm layers in training mode.
        frozen_stats_indices: An ordered set of the tensor indices of the running statistics that are only read.
    """

    input: TensorNode
    mixing_count: int
    operations: list[Operation] = field(default_factory=list)
    outputs: list[TensorNode] = field(default_factory=list)
    noncontiguous_indices: set[int] = field(default_factory=set)
    drop_paths: list[nn.Module] = field(default_factory=list)
    training_batch_norms: dict[Any, None] = field(default_factory=dict)
    frozen_stats_indices: dict[int, None] = field(default_factory=dict)

    def list_produced_nodes(self) -> list[TensorNode]:
        """Returns the outputs of all operations."""
        return [node for operation in self.operations for node in get_outputs(operation)]

    def list_consumed_nodes(self) -> list[TensorNode]:
        """Returns the inputs of all operations and the graph's outputs, with one entry for each use."""
        return [node for operation in self.operations for node in get_inputs(operation)] + self.outputs


def get_inputs(operation: Operation) -> list[TensorNode]:
    """Returns the nodes that `operation` reads."""
    if isinstance(operation, ChannelGate):
        return [operation.source, operation.logits]
    return [node for node, _ in operation.terms] if isinstance(operation, WeightedSum) else [operation.source]


def get_outputs(operation: Operation) -> list[TensorNode]:
    """Returns the nodes that `operation` writes."""
    return [conv.output for conv in operation.convs] if isinstance(operation, ConvGroup) else [operation.output]
