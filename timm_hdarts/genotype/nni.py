"""Reads the architectures that NNI exports for its DARTS search spaces."""

import re
import reprlib
from collections.abc import Mapping
from typing import Any

from timm_hdarts.errors import GenotypeError
from timm_hdarts.genotype.darts_text import read_darts_fields
from timm_hdarts.genotype.schema import OPERATIONS, Genotype

# The candidates of NNI's DARTS example, in its order, which is that of `OPERATIONS`.
_CANDIDATES = ("maxpool", "avgpool", "skipconnect", "sepconv3x3", "sepconv5x5", "dilconv3x3", "dilconv5x5")
_EXAMPLE_KEY = re.compile(r"(normal|reduce)_n(\d\d?)_(?:p\d\d?|switch)")
_HUB_KEY = re.compile(r"(normal|reduce)/(?:op|input)_(\d\d?)_(\d\d?)")
_HUB_NODE_COUNT = 4


def is_nni_export(data: Mapping[str, Any]) -> bool:
    return any(_EXAMPLE_KEY.fullmatch(str(key)) or _HUB_KEY.fullmatch(str(key)) for key in data)


def read_nni_export(data: Mapping[str, Any]) -> Genotype:
    """Reads the export of NNI's DARTS example or of its model space hub. Both concatenate all nodes."""
    is_hub_export = any(_HUB_KEY.fullmatch(str(key)) for key in data)
    key_pattern, read_node = (_HUB_KEY, _read_hub_node) if is_hub_export else (_EXAMPLE_KEY, _read_example_node)
    matches = [match for key in data if (match := key_pattern.fullmatch(str(key)))]
    fields: dict[str, Any] = {}
    for kind in ("normal", "reduce"):
        states = range(2, max((int(match[2]) for match in matches if match[1] == kind), default=2) + 1)
        if is_hub_export and len(states) > _HUB_NODE_COUNT:
            raise GenotypeError(
                f"the NNI export has {len(states)} nodes per cell, so it is not from the DARTS space, and it does not "
                "record which nodes are concatenated; write it as Genotype(...) text"
            )
        fields |= {kind: [read_node(data, kind, state) for state in states], f"{kind}_concat": list(states)}
    return read_darts_fields(fields)


def _read_example_node(data: Mapping[str, Any], kind: str, state: int) -> list[tuple[str, int]]:
    edge_keys = tuple(f"{kind}_n{state}_p{source}" for source in range(state))
    edges = []
    for source in _read_choices(data, f"{kind}_n{state}_switch", edge_keys):
        if _get_value(data, edge_keys[source]) != "none":
            edges += [(OPERATIONS[index], source) for index in _read_choices(data, edge_keys[source], _CANDIDATES)]
    return edges


def _read_choices(data: Mapping[str, Any], key: str, candidates: tuple[str, ...]) -> list[int]:
    """Returns indices into `candidates`. NNI's releases store a choice as names, as indices or as a boolean mask."""
    value = _get_value(data, key)
    choices = value if isinstance(value, list | tuple) else [value]
    if len(choices) == len(candidates) and all(isinstance(choice, bool) for choice in choices):
        choices = [index for index, is_chosen in enumerate(choices) if is_chosen]
    indices = [candidates.index(choice) if choice in candidates else choice for choice in choices]
    if not indices or not all(type(index) is int and 0 <= index < len(candidates) for index in indices):
        raise GenotypeError(f"{key} is {reprlib.repr(value)}; choose from {', '.join(candidates)}")
    return indices


def _read_hub_node(data: Mapping[str, Any], kind: str, state: int) -> list[tuple[Any, Any]]:
    edges: list[tuple[Any, Any]] = []
    while not edges or any(f"{kind}/{field}_{state}_{len(edges)}" in data for field in ("op", "input")):
        operation, source = (_get_value(data, f"{kind}/{field}_{state}_{len(edges)}") for field in ("op", "input"))
        edges.append((operation, source[0] if isinstance(source, list) and len(source) == 1 else source))
    return edges


def _get_value(data: Mapping[str, Any], key: str) -> Any:
    if key not in data:
        raise GenotypeError(f"the NNI export lacks the key {key}")
    return data[key]
