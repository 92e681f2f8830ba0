"""Translates the tensor names of DARTS-family code to those of `HdartsNet`."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from torch import Tensor

# The names are those of the DARTS authors' code, which P-DARTS and PC-DARTS keep, and XNAS's `cells_SE`.
_RENAMES = (
    (r"\._ops\.(?=\d+\.\D)", ".edges."),
    (r"\.op\.", "."),
    (r"^stem\.", "stem.0."),
    (r"^stem0\.([01])\.", r"stem.0.\1."),
    (r"^stem0\.3\.", "stem.1.1."),
    (r"^stem0\.4\.", "stem.1.2."),
    (r"^stem1\.", "stem.2."),
    (r"^cells_SE\.(\d+)\.fc\.0\.", r"cells.\1.se.fc1."),
    (r"^cells_SE\.(\d+)\.fc\.2\.", r"cells.\1.se.fc2."),
    (r"^classifier\.", "head.fc."),
    (r"^auxiliary_head\.", "aux_head."),
)
# FairDARTS names an edge by its node, its input, and its index among the edges between those two.
_FAIRDARTS_EDGE = re.compile(r"cells\.(\d+)\._ops\.(\d+)\.(\d+)\.(\d+)\.")


def rename_layers(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns `tensors` with every name that needs no genotype translated. Our own state dicts are unchanged."""
    renamed = dict(tensors)
    if "wiring" not in tensors and "stem.0.0.weight" not in tensors:
        for pattern, replacement in _RENAMES:
            renamed = {re.sub(pattern, replacement, name): tensor for name, tensor in renamed.items()}
    return renamed


def convert_state_dict(tensors: Mapping[str, Tensor], model: Any) -> dict[str, Tensor]:
    """Returns `tensors` with the names of the `HdartsNet` `model`, and with the buffers that other code lacks."""
    converted = _rename_fairdarts_edges(rename_layers(tensors), model)
    buffers = {
        name: value for name, value in model.state_dict().items() if name.endswith(("wiring", "batches_tracked"))
    }
    return buffers | converted


def _rename_fairdarts_edges(tensors: dict[str, Tensor], model: Any) -> dict[str, Tensor]:
    """Pairs the edges that have weights by their order, because a genotype renumbers the nodes around an empty one."""
    stored_edges: dict[int, set[tuple[int, ...]]] = defaultdict(set)
    for match in filter(None, map(_FAIRDARTS_EDGE.match, tensors)):
        cell_index, *edge = map(int, match.groups())
        stored_edges[cell_index].add(tuple(edge))
    prefixes = {}
    for cell_index, edges in stored_edges.items():
        model_edges = _list_weighted_edges(model.cells[cell_index]) if cell_index < len(model.cells) else []
        for (node, source, repeat), (_, model_source, index) in zip(sorted(edges), model_edges, strict=False):
            if min(source, 2) == min(model_source, 2):  # the two inputs are never renumbered
                prefixes[f"cells.{cell_index}._ops.{node}.{source}.{repeat}."] = f"cells.{cell_index}.edges.{index}."
    return {
        _FAIRDARTS_EDGE.sub(lambda match: prefixes.get(match[0], match[0]), name): tensor
        for name, tensor in tensors.items()
    }


def _list_weighted_edges(cell: Any) -> list[tuple[int, int, int]]:
    """Returns the sorted (node, source, index in `cell.edges`) of the edges that have weights."""
    return sorted(
        (sum(cell.starts_node[: index + 1]), cell.sources[index], index)
        for index, edge in enumerate(cell.edges)
        if edge.state_dict()
    )
