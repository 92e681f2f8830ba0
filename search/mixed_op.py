"""The supernet's cell. It computes `sum_o p_o * o(x)` on every edge, batched over the edges of each source state."""

import copy
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from timm_hdarts.backends.compiler.tracer import ChannelChunk, LazyTensor, SumTerm, Tracer
from timm_hdarts.layers.operations import FactorizedReduce, create_operation, create_separable_conv_layers
from timm_hdarts.models.cell import CellConfig
from timm_hdarts.search.space import SearchSpace

# By edge and candidate, the index of the mixing weight. None omits that candidate.
MixingIndices = Sequence[Sequence[int | None]]
# By range of consecutive edges and by candidate, the mixing weights, repeated for each channel.
RangeScales = dict[range, dict[str, Tensor]]


class BatchedMixedOp(nn.Module):
    """The mixed operations of all outgoing edges of one state.

    The edges share the ReLU and the poolings, whose BatchNorm has no parameters. Their convolutions are stacked along
    the channels, with one chunk for each edge.

    Args:
        candidates: The operations on each edge.
        channels: The channels of the state.
        stride: The stride of the edges.
        edge_count: The number of edges.
    """

    def __init__(self, candidates: Sequence[str], channels: int, stride: int, edge_count: int) -> None:
        super().__init__()
        self.candidates, self.edge_count = candidates, edge_count
        self.pool_names = [name for name in candidates if "pool" in name]
        self.relu = nn.ReLU()
        self.pools = nn.ModuleList(create_operation(name, channels, stride) for name in self.pool_names)
        if self.pool_names:
            self.pool_bn = nn.BatchNorm2d(len(self.pool_names) * channels, affine=False)
        has_reduce = stride > 1 and "skip_connect" in candidates
        self.reduce = FactorizedReduce(channels, channels, affine=False, chunk_count=edge_count) if has_reduce else None
        self.convs = nn.ModuleDict(
            {name: _create_stacked_convs(name, channels, stride, edge_count) for name in candidates if "conv" in name}
        )

    def forward(self, x: Tensor, weights: Tensor, mixing_indices: MixingIndices) -> list[list[Tensor]]:
        """Returns the terms whose sum is the output of each edge.

        Args:
            x: The source state.
            weights: The mixing weights, with the dimensions (candidate, edge and channel).
            mixing_indices: One row for each outgoing edge of the state.
        """
        channels, all_scales = x.shape[1], weights.unbind()
        stacked_scales: RangeScales = defaultdict(dict)
        shared_scales: RangeScales = defaultdict(dict)
        for candidate, name, edges in self._iterate_edge_ranges(mixing_indices):
            scale = all_scales[candidate]
            if len(edges) < self.edge_count:
                scale = scale[edges.start * channels : edges.stop * channels]
            is_stacked = name in self.convs or (name == "skip_connect" and self.reduce)
            (stacked_scales if is_stacked else shared_scales)[edges][name] = scale
        outputs = dict(self._apply_stacked(x, stacked_scales))
        for edges, output in self._apply_shared(x, shared_scales):
            outputs[edges] = outputs[edges] + output if edges in outputs else output
        terms: list[list[Tensor]] = [[] for _ in mixing_indices]
        for edges, output in outputs.items():
            for edge, term in zip(edges, output.unbind(1), strict=True):
                terms[edge].append(term)
        return terms

    def lower_edges(self, tracer: Tracer, x: LazyTensor, mixing_indices: MixingIndices) -> list[list[SumTerm]]:
        """Traces the candidates for the fused backend, and returns the terms of each edge.

        Args:
            tracer: The active tracer.
            x: The source state.
            mixing_indices: One row for each outgoing edge of the state.
        """
        terms: list[list[SumTerm]] = [[] for _ in mixing_indices]
        pooled: dict[str, LazyTensor] = {}
        for candidate, name, edges in self._iterate_edge_ranges(mixing_indices):
            for edge in edges:
                chunk = ChannelChunk(edge, self.edge_count)
                if name in self.pool_names:
                    output = pooled[name] = pooled.get(name) or self._lower_pool(tracer, x, name)
                elif name in self.convs:
                    output = tracer.trace_module(self.convs[name], tracer.trace_module(self.relu, x), chunk=chunk)
                else:
                    output = tracer.track_module(self.reduce).lower(tracer, x, chunk) if self.reduce else x
                terms[edge].append(SumTerm(output, mixing_indices[edge][candidate]))
        return terms

    def _iterate_edge_ranges(self, mixing_indices: MixingIndices) -> Iterator[tuple[int, str, range]]:
        """Yields each candidate's index and name, once for each range of consecutive edges that compute it."""
        for candidate, name in enumerate(self.candidates):
            start = 0
            for is_omitted, group in groupby(row[candidate] is None for row in mixing_indices):
                stop = start + len(list(group))
                if not is_omitted and name != "none":
                    yield candidate, name, range(start, stop)
                start = stop

    def _apply_stacked(self, x: Tensor, scales: RangeScales) -> Iterator[tuple[range, Tensor]]:
        """Yields the weighted sum for each range of edges, with the dimensions (image, edge, channel, row, column)."""
        activated = self.relu(x) if scales else x
        repeat_activated = functools.cache(functools.partial(_repeat_channels, activated))
        for edges, scale_by_name in scales.items():
            outputs = []
            for name, scale in scale_by_name.items():
                if name in self.convs:
                    hidden = repeat_activated(len(edges))
                    *layers, norm = (_narrow_layer(y, edges, self.edge_count) for y in self.convs[name].children())
                    for layer in layers:
                        hidden = layer(hidden)
                else:
                    assert self.reduce is not None
                    reduce = _narrow_layer(self.reduce, edges, self.edge_count)
                    hidden, norm = reduce.apply_convs(activated), reduce.bn
                outputs.append(_apply_scaled_batch_norm(norm, hidden, scale))
            yield edges, _add_tensors(outputs).unflatten(1, (len(edges), -1))

    def _apply_shared(self, x: Tensor, scales: RangeScales) -> Iterator[tuple[range, Tensor]]:
        """Like `_apply_stacked`, for the poolings and the identity, each of which is computed once for all edges."""
        names = [name for name in (*self.pool_names, "skip_connect") if any(name in y for y in scales.values())]
        outputs = [x] * ("skip_connect" in names)
        if pools := [index for index, name in enumerate(self.pool_names) if name in names]:
            norm = _narrow_layer(self.pool_bn, range(pools[0], pools[-1] + 1), len(self.pool_names))
            outputs.insert(0, _apply_scaled_batch_norm(norm, torch.cat([self.pools[y](x) for y in pools], 1), None))
        if not outputs:
            return
        stack = (torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]).unflatten(1, (-1, 1, x.shape[1]))
        for edges, scale_by_name in scales.items():
            used = [index for index, name in enumerate(names) if name in scale_by_name]
            shared = stack if len(used) == len(names) else torch.stack([stack[:, index] for index in used], 1)
            weights = torch.cat([scale_by_name[names[index]] for index in used]).view(len(used), len(edges), -1, 1, 1)
            yield edges, (shared * weights.to(shared.dtype)).sum(1, dtype=shared.dtype)

    def _lower_pool(self, tracer: Tracer, x: LazyTensor, name: str) -> LazyTensor:
        index = self.pool_names.index(name)
        pooled = tracer.trace_module(self.pools[index], x)
        return tracer.trace_module(self.pool_bn, pooled, chunk=ChannelChunk(index, len(self.pool_names)))


def _create_stacked_convs(name: str, channels: int, stride: int, edge_count: int) -> nn.Sequential:
    """Returns the layers of a convolutional operation after its first ReLU, with one chunk for each edge."""
    if name != "conv_7x1_1x7":
        return nn.Sequential(*create_separable_conv_layers(name, channels, stride, False, edge_count)[1:])
    width = edge_count * channels
    return nn.Sequential(
        nn.Conv2d(width, width, (1, 7), (1, stride), (0, 3), groups=edge_count, bias=False),
        nn.Conv2d(width, width, (7, 1), (stride, 1), (3, 0), groups=edge_count, bias=False),
        nn.BatchNorm2d(width, affine=False),
    )


def _narrow_layer(layer: nn.Module, chunks: range, chunk_count: int) -> Any:
    """Returns a shallow copy of a stacked layer that computes only `chunks`, on views of the layer's tensors."""
    if len(chunks) == chunk_count:
        return layer
    narrowed = copy.copy(layer)
    attributes = vars(narrowed)  # they take precedence over the parameters, buffers and submodules
    for name, tensor in chain(layer.named_parameters(recurse=False), layer.named_buffers(recurse=False)):
        if tensor.ndim:
            chunk_size = len(tensor) // chunk_count
            attributes[name] = tensor[chunks.start * chunk_size : chunks.stop * chunk_size]
    for name, child in layer.named_children():
        attributes[name] = _narrow_layer(child, chunks, chunk_count)
    for name in ("groups", "chunk_count"):
        if attributes.get(name, 1) > 1:
            attributes[name] = attributes[name] // chunk_count * len(chunks)
    return narrowed


def _repeat_channels(x: Tensor, count: int) -> Tensor:
    """Returns `count` copies of `x` along the channels, in channels-last format."""
    return x.permute(0, 2, 3, 1).repeat(1, 1, 1, count).permute(0, 3, 1, 2)


def _add_tensors(tensors: list[Tensor]) -> Tensor:
    return sum(tensors[1:], tensors[0])


def _apply_scaled_batch_norm(norm: Any, x: Tensor, scale: Tensor | None) -> Tensor:
    """Passes the mixing weight `scale` as the BatchNorm weight, which saves one pass over the activations."""
    return functional.batch_norm(
        x, norm.running_mean, norm.running_var, scale, None, norm.training, norm.momentum, norm.eps
    )


class MixedCell(nn.Module):
    """A cell with every candidate operation on every edge.

    Args:
        space: The candidates and the nodes.
        config: The cell type and channel counts.
    """

    def __init__(self, space: SearchSpace, config: CellConfig) -> None:
        super().__init__()
        self.name = config.name
        self.preprocess0, self.preprocess1 = config.create_preprocessors(affine=False)
        self.outgoing_edges = [
            [edge for edge, (_, source) in enumerate(space.edges) if source == state]
            for state in range(space.node_count + 1)
        ]
        self.targets = [target for target, _ in space.edges]
        # One mixed operation for each source state. The attribute name is part of the checkpoint format.
        self.fans = nn.ModuleList(
            BatchedMixedOp(space.candidates, config.channels, config.get_stride(state), len(edges))
            for state, edges in enumerate(self.outgoing_edges)
        )
        # A buffer, so that sorting the weights by source state needs no host-to-device copy.
        self.edge_order: Tensor
        self.register_buffer("edge_order", torch.tensor(list(chain(*self.outgoing_edges))), persistent=False)

    def forward(self, s0: Tensor, s1: Tensor, weights: Tensor, mixing_indices: MixingIndices) -> Tensor:
        """Returns the concatenated nodes.

        Args:
            s0: The output of the cell before the previous one.
            s1: The output of the previous cell.
            weights: The mixing weights, with the dimensions (edge, candidate).
            mixing_indices: One row for each edge of the cell.
        """
        states = [self.preprocess0(s0), self.preprocess1(s1)]
        channels = states[0].shape[1]
        sorted_weights = weights.T.index_select(1, self.edge_order)[:, :, None].repeat(1, 1, channels).flatten(1)
        state_weights = sorted_weights.split([len(edges) * channels for edges in self.outgoing_edges], dim=1)
        nodes = self._iterate_nodes(
            lambda source, indices: self.fans[source](states[source], state_weights[source], indices), mixing_indices
        )
        for terms in nodes:
            states.append(_add_tensors(terms))
        return torch.cat(states[2:], dim=1)

    def lower_cell(self, tracer: Tracer, s0: LazyTensor, s1: LazyTensor, mixing_indices: MixingIndices) -> LazyTensor:
        """Traces `forward` for the fused backend.

        Args:
            tracer: The active tracer.
            s0: The output of the cell before the previous one.
            s1: The output of the previous cell.
            mixing_indices: One row for each edge of the cell.
        """
        states = [tracer.trace_module(self.preprocess0, s0), tracer.trace_module(self.preprocess1, s1)]
        nodes = self._iterate_nodes(
            lambda source, indices: tracer.track_module(self.fans[source]).lower_edges(tracer, states[source], indices),
            mixing_indices,
        )
        for terms in nodes:
            states.append(tracer.add_sum(terms))
        return tracer.add_concat(states[2:])

    def _iterate_nodes(
        self, compute_terms: Callable[[int, MixingIndices], list[list[Any]]], mixing_indices: MixingIndices
    ) -> Iterator[list[Any]]:
        """Yields the terms of each node in turn. `compute_terms` returns those of a state's outgoing edges."""
        node_terms: dict[int, list[Any]] = {target: [] for target in self.targets}
        for source, edges in enumerate(self.outgoing_edges):
            for edge, terms in zip(edges, compute_terms(source, [mixing_indices[x] for x in edges]), strict=True):
                node_terms[self.targets[edge]] += terms
            if source + 1 in node_terms:
                yield node_terms.pop(source + 1)
