"""The supernet and its architecture parameters."""

from typing import Literal

import torch
from torch import Tensor, nn

from timm_hdarts.backends.compiler.tracer import LazyTensor, Tracer
from timm_hdarts.backends.dispatch import try_fused
from timm_hdarts.genotype.schema import CELL_NAMES, is_reduction
from timm_hdarts.models.cell import build_cell_configs, check_network_size
from timm_hdarts.models.network import CIFAR_STEM_MULTIPLIER, create_stem
from timm_hdarts.search.mixed_op import MixedCell, MixingIndices
from timm_hdarts.search.objective import compute_entropy
from timm_hdarts.search.space import PAPER_SPACE, Choice, SearchSpace

Sharing = Literal["level", "shared"]


def get_slice_indices(sharing: Sharing) -> list[int]:
    """Returns the slice of the alphas that each cell type uses. The first cell types use their own index."""
    return [index if sharing == "level" else int(is_reduction(name)) for index, name in enumerate(CELL_NAMES)]


class Alphas(nn.Module):
    """The architecture parameters. The paper's first idea is that the cells of each level have their own.

    Args:
        sharing: "level" for one slice of alphas per cell type. "shared" for one slice for all normal cells and one for
            all reduction cells, as in DARTS.
        space: The candidates and the nodes.
    """

    def __init__(self, sharing: Sharing = "level", space: SearchSpace = PAPER_SPACE) -> None:
        super().__init__()
        self.sharing, self.space, indices = sharing, space, get_slice_indices(sharing)
        self.values = nn.Parameter(1e-3 * torch.randn(max(indices) + 1, *space.shape[1:]))
        self.slice_indices: Tensor
        self.register_buffer("slice_indices", torch.tensor(indices), persistent=False)

    def forward(self) -> Tensor:
        """Returns the alphas, with the dimensions (cell type, edge, candidate)."""
        return self.values.index_select(0, self.slice_indices)

    def compute_mixing(self, alphas: Tensor) -> Tensor:
        """Returns the mixing weights for the output `alphas` of `forward`."""
        return alphas.softmax(-1)

    def compute_entropy(self, alphas: Tensor) -> Tensor:
        return compute_entropy(alphas)


class Supernet(nn.Module):
    """A network with every candidate on every edge. It excludes the alphas, so its optimizer cannot update them.

    Args:
        depth: The number of cells.
        channels: The channels of a node in the first level.
        num_classes: The number of logits.
        in_chans: The channels of an image.
        space: The candidates and the nodes.
    """

    def __init__(
        self,
        depth: int = 8,
        channels: int = 16,
        num_classes: int = 10,
        in_chans: int = 3,
        space: SearchSpace = PAPER_SPACE,
    ) -> None:
        super().__init__()
        check_network_size(depth, channels)
        self.stem = create_stem("cifar", in_chans, CIFAR_STEM_MULTIPLIER * channels)[0]
        self.mixing_shape, concat_counts = space.shape, dict.fromkeys(CELL_NAMES, space.node_count)
        configs = list(build_cell_configs(depth, channels, 3 * channels, False, concat_counts))
        self.cells = nn.ModuleList(MixedCell(space, config) for config in configs)
        self.classifier = nn.Linear(configs[-1].out_channels, num_classes)
        self.cell_type_indices = [CELL_NAMES.index(config.name) for config in configs]

    def forward(self, images: Tensor, mixing: Tensor, nonzero: frozenset[Choice] | None = None) -> Tensor:
        """Returns the logits.

        Args:
            images: The input batch.
            mixing: The mixing weights, usually softmax(alpha), with the dimensions (cell type, edge, candidate).
            nonzero: The indices of the nonzero mixing weights, if known. The other candidates are skipped.
        """
        fused = try_fused(self, [self.stem, self.cells], type(self)._lower, images, nonzero, mixing)
        features = self._compute_features(images, mixing, nonzero) if fused is None else fused[0]
        return self.classifier(features.mean((2, 3)))

    def _compute_features(self, images: Tensor, mixing: Tensor, nonzero: frozenset[Choice] | None) -> Tensor:
        s0 = s1 = self.stem(images)
        weights, mixing_indices = mixing.unbind(), self._list_mixing_indices(nonzero)
        for cell, cell_type in zip(self.cells, self.cell_type_indices, strict=True):
            s0, s1 = s1, cell(s0, s1, weights[cell_type], mixing_indices[cell_type])
        return s1

    def _lower(self, tracer: Tracer, images: LazyTensor, nonzero: frozenset[Choice] | None) -> list[LazyTensor]:
        s0 = s1 = tracer.trace_module(self.stem, images)
        mixing_indices = self._list_mixing_indices(nonzero)
        for cell, cell_type in zip(self.cells, self.cell_type_indices, strict=True):
            s0, s1 = s1, tracer.track_module(cell).lower_cell(tracer, s0, s1, mixing_indices[cell_type])
        return [s1]

    def _list_mixing_indices(self, nonzero: frozenset[Choice] | None) -> list[MixingIndices]:
        cell_count, edge_count, candidate_count = self.mixing_shape
        return [
            [
                [
                    (cell * edge_count + edge) * candidate_count + candidate
                    if nonzero is None or (cell, edge, candidate) in nonzero
                    else None
                    for candidate in range(candidate_count)
                ]
                for edge in range(edge_count)
            ]
            for cell in range(cell_count)
        ]
