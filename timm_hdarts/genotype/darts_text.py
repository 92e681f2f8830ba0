"""Reads and writes the `Genotype(normal=[...], ...)` text of DARTS-family code, and CDARTS's text for each level."""

import ast
import json
import reprlib
from collections.abc import Mapping
from typing import Any

from timm_hdarts.errors import GenotypeError
from timm_hdarts.genotype.literals import parse_expression, read_literal
from timm_hdarts.genotype.schema import CELL_NAMES, FORMAT, MAX_NODES, CellGenotype, Genotype, is_reduction

FIELDS = ("normal", "normal_concat", "reduce", "reduce_concat")
LEVEL_KEYS = ("0", "1", "2")


def parse_darts_call(text: str) -> Genotype:
    """Returns the genotype of the `Genotype(...)` call at the start of `text`."""
    call = parse_expression(text, "Genotype(...)")
    if not isinstance(call, ast.Call):
        raise GenotypeError("Genotype(...) is not well formed")
    names = [*FIELDS, *(f"argument {number}" for number in range(len(FIELDS) + 1, len(call.args) + 1))]
    arguments = [*zip(names, call.args, strict=False), *((str(item.arg), item.value) for item in call.keywords)]
    fields = {name: read_literal(node, name) for name, node in arguments}
    if len(fields) < len(arguments):
        raise GenotypeError("Genotype(...) repeats a field")
    return read_darts_fields(fields)


def read_darts_fields(fields: Mapping[str, Any]) -> Genotype:
    """Returns the genotype whose three levels all have the normal and the reduction cell in `fields`."""
    errors = [f"lacks {name}" for name in FIELDS if name not in fields]
    errors += [f"sets {reprlib.repr(name)}" for name in fields if name not in FIELDS and fields[name] not in (None, [])]
    if errors:
        raise GenotypeError(
            f"Genotype(...) {' and '.join(errors[:5])}; it needs exactly these fields: {', '.join(FIELDS)}. Any other "
            "must be None"
        )
    cells = {kind: _read_cell(kind, fields[kind], fields[f"{kind}_concat"]) for kind in ("normal", "reduce")}
    return Genotype.from_dict({"format": FORMAT, "cells": {name: cells[name.split("_")[1]] for name in CELL_NAMES}})


def read_levels(texts: Mapping[str, str]) -> Genotype:
    """Reads CDARTS's format. The reduction cell of a level follows its normal cells, so the last level's is unused."""
    if sorted(texts) != list(LEVEL_KEYS):
        raise GenotypeError(f"one Genotype(...) per level needs the keys 0, 1 and 2, not {reprlib.repr(list(texts))}")
    levels = []
    for key in LEVEL_KEYS:
        try:
            levels.append(parse_darts_call(texts[key].strip()))
        except GenotypeError as error:
            raise GenotypeError(f"level {key}: {error}") from None
    return Genotype({name: levels[index // 2].cells[name] for index, name in enumerate(CELL_NAMES)})


def format_darts_text(genotype: Genotype) -> str:
    """Returns `Genotype(...)` text, or CDARTS's JSON with one such text per level if the levels differ.

    Args:
        genotype: The cells. DARTS's flat list of edges is used where it can express them, and otherwise pt.darts's list
            of nodes.
    """
    cells = list(genotype.cells.values())
    if all(cell == cells[is_reduction(name)] for name, cell in genotype.cells.items()):
        return _format_call(cells[0], cells[1], is_flat=all(cell.has_two_edges_per_node for cell in cells))
    levels = zip(LEVEL_KEYS, cells[::2], [*cells[1::2], cells[-2]], strict=True)
    return json.dumps({key: _format_call(normal, reduce, is_flat=False) for key, normal, reduce in levels}, indent=2)


def _format_call(normal: CellGenotype, reduce: CellGenotype, is_flat: bool) -> str:
    values: list[object] = []
    for cell in (normal, reduce):
        nodes = [[tuple(edge) for edge in node] for node in cell.nodes]
        values += [[edge for node in nodes for edge in node] if is_flat else nodes, list(cell.concat)]
    return f"Genotype({', '.join(f'{name}={value}' for name, value in zip(FIELDS, values, strict=True))})"


def _read_cell(kind: str, edges: Any, concat: Any) -> dict[str, Any]:
    """Returns a cell in the JSON format. Malformed values pass through, for `Genotype.from_dict` to report."""
    concat = list(concat[: MAX_NODES + 1]) if isinstance(concat, range) else concat
    match edges:
        case [[str(), int(), int()], *_]:
            return _read_triples(kind, edges, concat)
        case [[str(), *_], *_]:
            if len(edges) % 2:
                raise GenotypeError(f"{kind} is a flat list of {len(edges)} edges; it needs two edges for each node")
            edges = [edges[index : index + 2] for index in range(0, len(edges), 2)]
    return {"nodes": list(map(_read_node, edges)) if isinstance(edges, list | tuple) else edges, "concat": concat}


def _read_node(node: Any) -> Any:
    """Removes the `none` edges, which add zero, unless there is no other. It also removes AutoDL's edge weights."""
    if not isinstance(node, list | tuple):
        return node
    edges = []
    for edge in node:
        match edge:
            case ["none", *_]:
                pass
            case [operation, source, float()]:
                edges.append([operation, source])
            case _:
                edges.append(edge)
    return edges or node


def _read_triples(kind: str, triples: Any, concat: Any) -> dict[str, Any]:
    """Reads FairDARTS's edges. As in its networks, a node without edges is removed, with the edges that leave it."""
    edges_by_target: dict[int, list[tuple[str, int]]] = {}
    for triple in triples:
        match triple:
            case [str(operation), int(target), int(source)] if 0 <= source < target and 2 <= target < MAX_NODES + 2:
                edges_by_target.setdefault(target, []).append((operation, source))
            case _:
                raise GenotypeError(
                    f"{kind} has the edge {reprlib.repr(triple)}; each must be (operation, node, input), with node "
                    f"from 2 to {MAX_NODES + 1} and input below node"
                )
    nodes, new_states = [], {0: 0, 1: 1}
    for target, edges in sorted(edges_by_target.items()):
        if node := [(operation, new_states[source]) for operation, source in edges if source in new_states]:
            nodes.append(_read_node(node))
            new_states[target] = len(new_states)
    if isinstance(concat, list | tuple) and all(isinstance(state, int) for state in concat):
        concat = [new_states[state] for state in concat if state in new_states]
    return {"nodes": nodes, "concat": concat}
