"""The configuration of each cell in a network, and the cell that a genotype describes.

As in DARTS, a cell's inputs are `s0`, the output of the cell before the previous one, and `s1`, that of the previous.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from timm.layers import DropPath
from torch import Tensor, nn

from timm_hdarts.backends.compiler.tracer import LazyTensor, SumTerm, Tracer
from timm_hdarts.errors import InputError, require_range
from timm_hdarts.genotype.schema import CELL_NAMES, CellGenotype, is_reduction
from timm_hdarts.layers.dilation import dilate_operation
from timm_hdarts.layers.operations import FactorizedReduce, create_conv_bn, create_operation
from timm_hdarts.layers.squeeze_excite import SqueezeExcite

MIN_DEPTH = len(CELL_NAMES)
MAX_DEPTH = 200
MAX_CHANNELS = 2048
# The ratio of a cell's output channels to the hidden channels of its squeeze-and-excitation, as in XNAS.
SE_RATIOS = {"low_normal": 4, "low_reduce": 8, "mid_normal": 8, "mid_reduce": 8}


@dataclass(frozen=True)
class CellConfig:
    """The type and the channel counts of one cell in a network.

    Attributes:
        name: The cell type, one of `CELL_NAMES`.
        s0_channels: The channels of the input `s0`.
        s1_channels: The channels of the input `s1`.
        channels: The channels of each node.
        out_channels: The channels of the concatenated output.
        reduction_prev: Whether `s0` has twice the resolution of `s1`.
        se_channels: The hidden channels of the squeeze-and-excitation on the output, or 0 for none.
    """

    name: str
    s0_channels: int
    s1_channels: int
    channels: int
    out_channels: int
    reduction_prev: bool
    se_channels: int = 0

    def get_stride(self, source: int) -> int:
        """Returns the stride of the edges from the state at index `source`."""
        return 2 if is_reduction(self.name) and source < 2 else 1

    def create_preprocessors(self, affine: bool = True, **factory_kwargs: Any) -> tuple[nn.Module, nn.Module]:
        """Returns the layers that convert `s0` and `s1` to `channels` channels at the resolution of `s1`.

        Args:
            affine: Whether the BatchNorm layers have a weight and a bias.
            factory_kwargs: The `device` and `dtype` of the layers.
        """
        preprocess0 = (
            FactorizedReduce(self.s0_channels, self.channels, affine, **factory_kwargs)
            if self.reduction_prev
            else create_conv_bn(self.s0_channels, self.channels, 1, affine=affine, **factory_kwargs)
        )
        return preprocess0, create_conv_bn(self.s1_channels, self.channels, 1, affine=affine, **factory_kwargs)


def check_network_size(depth: int, channels: int) -> None:
    """Raises InputError if `depth` or `channels` is out of range, or if `channels` is odd."""
    require_range("depth", depth, MIN_DEPTH, MAX_DEPTH)
    require_range("channels", channels, 2, MAX_CHANNELS)
    if channels % 2:
        raise InputError(f"channels must be even, not {channels}")


def build_cell_configs(
    depth: int,
    channels: int,
    stem_channels: int,
    stem_reduces: bool,
    concat_counts: Mapping[str, int],
    squeeze_excite: bool = False,
) -> Iterator[CellConfig]:
    """Yields the configuration of each cell. Two reduction cells split the network into three levels.

    Args:
        depth: The number of cells.
        channels: The channels of a node in the first level. Each reduction cell doubles them.
        stem_channels: The channels of both inputs of the first cell.
        stem_reduces: Whether the first cell's `s0` has twice the resolution of its `s1`.
        concat_counts: The number of nodes that each cell type concatenates.
        squeeze_excite: Whether the cell types in `SE_RATIOS` end with squeeze-and-excitation.
    """
    reduction_indices = (depth // 3, 2 * depth // 3)
    s0_channels, s1_channels, reduction_prev = stem_channels, stem_channels, stem_reduces
    for index in range(depth):
        level = sum(index > reduction_index for reduction_index in reduction_indices)
        name = CELL_NAMES[2 * level + (index in reduction_indices)]
        channels *= 2 if is_reduction(name) else 1
        out_channels = concat_counts[name] * channels
        se_channels = max(1, out_channels // SE_RATIOS[name]) if squeeze_excite and name in SE_RATIOS else 0
        config = CellConfig(name, s0_channels, s1_channels, channels, out_channels, reduction_prev, se_channels)
        yield config
        s0_channels, s1_channels, reduction_prev = s1_channels, config.out_channels, is_reduction(name)


class Cell(nn.Module):
    """A cell in which each node is the sum of its edges.

    Args:
        genotype: The edges, and the nodes to concatenate.
        config: The cell type and channel counts.
        drop_path_rate: The probability of dropping an edge that is not an identity.
        factory_kwargs: The `device` and `dtype` of the layers.
    """

    def __init__(
        self, genotype: CellGenotype, config: CellConfig, drop_path_rate: float, **factory_kwargs: Any
    ) -> None:
        super().__init__()
        self.preprocess0, self.preprocess1 = config.create_preprocessors(**factory_kwargs)
        self.edges = nn.ModuleList(
            create_operation(operation, config.channels, config.get_stride(source), **factory_kwargs)
            for operation, source in genotype.edges
        )
        self.se = (
            SqueezeExcite(config.out_channels, config.se_channels, **factory_kwargs) if config.se_channels else None
        )
        self.drop_path = DropPath(drop_path_rate)
        self.sources = [edge.source for edge in genotype.edges]
        self.starts_node = [index == 0 for node in genotype.nodes for index in range(len(node))]
        self.droppable = [not isinstance(edge, nn.Identity) for edge in self.edges]
        self.concat = list(genotype.concat)

    def forward(self, s0: Tensor, s1: Tensor) -> Tensor:
        states = [self.preprocess0(s0), self.preprocess1(s1)]
        for index, edge in enumerate(self.edges):
            term = edge(states[self.sources[index]])
            if self.droppable[index]:
                term = self.drop_path(term)
            states.append(term if self.starts_node[index] else states.pop() + term)
        output = torch.cat([states[state] for state in self.concat], dim=1)
        return output if self.se is None else self.se(output)

    def dilate(self, s0_dilation: int, s1_dilation: int, output_dilation: int) -> None:
        """Replaces the strides of the cell by dilation.

        Args:
            s0_dilation: The product of the strides that were removed before `s0`.
            s1_dilation: The same for `s1`.
            output_dilation: The same for the nodes, which includes the stride of this cell.
        """
        if s0_dilation < s1_dilation:
            self.preprocess0 = dilate_operation(self.preprocess0, s0_dilation)
        for index, source in enumerate(self.sources):
            self.edges[index] = dilate_operation(self.edges[index], s1_dilation if source < 2 else output_dilation)

    def lower(self, tracer: Tracer, s0: LazyTensor, s1: LazyTensor) -> LazyTensor:
        """Traces `forward(s0, s1)` for the fused backend."""
        states = [tracer.trace_module(self.preprocess0, s0), tracer.trace_module(self.preprocess1, s1)]
        terms, ends_node = [], [*self.starts_node[1:], True]
        for edge, source, droppable, is_last in zip(self.edges, self.sources, self.droppable, ends_node, strict=True):
            output = tracer.trace_module(edge, states[source])
            terms.append(SumTerm(output, tracer.trace_drop_path(self.drop_path) if droppable else None))
            if is_last:
                states.append(tracer.add_sum(terms))
                terms = []
        output = tracer.add_concat([states[state] for state in self.concat])
        return output if self.se is None else tracer.trace_module(self.se, output)
