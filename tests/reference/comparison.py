"""Compares our networks with the reference model, for the tests and the CUDA check."""

import functools
import random
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from tests.reference import model as reference_model
from tests.reference.ties import separate_ties
from timm_hdarts import Genotype, HdartsNet, use_backend
from timm_hdarts.backends.runtime.settings import Backend
from timm_hdarts.genotype.schema import CELL_NAMES, OPERATIONS
from timm_hdarts.search.space import PAPER_SPACE, SearchSpace
from timm_hdarts.search.supernet import Supernet

TOLERANCE = 1e-4
Tensors = dict[str, Any]


def rename_supernet_tensors(tensors: Tensors, space: SearchSpace = PAPER_SPACE) -> Tensors:
    """Returns the reference's tensors under the names of `Supernet`, with the edges that leave a state stacked."""
    stacks: dict[str, list[Tensor]] = {}
    edges = [(target, source) for target in range(2, space.node_count + 2) for source in range(target)]
    for key, tensor in tensors.items():
        if match := re.fullmatch(r"(cells\.\d+)\._ops\.(\d+)\._ops\.(\d+)\.(.*)", key):
            cell, (target, source), name, rest = (
                match[1],
                edges[int(match[2])],
                space.candidates[int(match[3])],
                match[4],
            )
            prefix = f"{cell}.fans.{source}"
            if name == "skip_connect":
                stacks.setdefault(f"{prefix}.reduce.{rest}", []).append(tensor)
            elif "pool" in name:
                if target == max(2, source + 1):  # the state's other edges hold the same statistics
                    stacks.setdefault(f"{prefix}.pool_bn.{rest[2:]}", []).append(tensor)
            else:
                layer, leaf = rest.split(".")[-2:]
                stacks.setdefault(f"{prefix}.convs.{name}.{int(layer) - 1}.{leaf}", []).append(tensor)
        else:
            stacks[key.replace(".op.", ".")] = [tensor]
    return {key: torch.cat(stack) for key, stack in stacks.items() if not key.endswith("num_batches_tracked")}


def compute_relative_error(actual: Tensor, expected: Tensor) -> float:
    return ((actual.double().cpu() - expected.double()).norm() / expected.double().norm().clamp_min(1e-30)).item()


def get_gradients(model: nn.Module) -> Tensors:
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def rename_network_tensors(tensors: Tensors) -> Tensors:
    """Returns the reference's tensors under the names of `HdartsNet`."""
    stems = {"stem.0": "stem.0.0", "stem.1": "stem.0.1", "stem0.0": "stem.0.0", "stem0.1": "stem.0.1"}
    stems |= {"stem0.3": "stem.1.1", "stem0.4": "stem.1.2", "stem1.1": "stem.2.1", "stem1.2": "stem.2.2"}
    renamed = {}
    for key, tensor in tensors.items():
        layer, leaf = key.rsplit(".", 1)
        if match := re.fullmatch(r"cells_SE\.(\d+)\.fc\.([02])", layer):
            layer = f"cells.{match[1]}.se.fc{1 if match[2] == '0' else 2}"
        layer = (stems | {"classifier": "head.fc"}).get(layer, layer.replace("_ops", "edges").replace(".op.", "."))
        renamed[f"{layer}.{leaf}"] = tensor
    return renamed


def create_reference_network(
    genotype: Genotype, depth: int, channels: int, in_chans: int, imagenet: bool, squeeze_excite: bool = False
) -> reference_model.Network:
    cells = [(cell.edges, cell.concat) for cell in genotype.cells.values()]
    network = reference_model.Network(depth, channels, 10, in_chans, cells, imagenet, squeeze_excite=squeeze_excite)
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            for tensor, low in (
                (layer.weight, 0.5),
                (layer.running_var, 0.5),
                (layer.bias, -0.5),
                (layer.running_mean, -0.5),
            ):
                torch.nn.init.uniform_(tensor, low, low + 1)
    return network


def find_mismatches(actual: Tensors, expected: Tensors) -> dict[str, float]:
    """Returns the relative errors that exceed `TOLERANCE`, by tensor name."""
    actual, expected = ({name: x for name, x in tensors.items() if x is not None} for tensors in (actual, expected))
    assert actual.keys() == expected.keys()
    # A gradient can be zero by symmetry, as for a scale before a BatchNorm. It then consists of rounding error.
    min_norm = 0.01 * max(tensor.double().norm().item() for tensor in expected.values())
    errors = {
        name: ((actual[name].cpu().double() - tensor).norm() / tensor.double().norm().clamp_min(min_norm)).item()
        for name, tensor in expected.items()
    }
    return {name: error for name, error in errors.items() if not error <= TOLERANCE}


def sample_genotype(rng: random.Random) -> Genotype:
    """Any operation, any number of nodes, and any concatenation, even one that leaves nodes unused."""
    cells = {}
    for name in CELL_NAMES:
        states = range(2, rng.randint(3, 7))
        nodes = [[[rng.choice(OPERATIONS), rng.randrange(state)] for _ in range(2)] for state in states]
        cells[name] = {"nodes": nodes, "concat": rng.sample(states, rng.randint(1, len(states)))}
    return Genotype.from_dict({"format": 1, "cells": cells})


def sample_space(rng: random.Random, node_count: int | None = None) -> SearchSpace:
    """Any subset of the operations in any order, with or without `none`."""
    candidates = rng.sample(OPERATIONS, 2 if node_count else rng.randint(1, 6)) + ["none"] * rng.randint(0, 1)
    return SearchSpace(tuple(rng.sample(candidates, len(candidates))), node_count or rng.randint(2, 5))


def create_supernet_from_reference(
    reference: reference_model.Network, depth: int, channels: int, space: SearchSpace = PAPER_SPACE
) -> Supernet:
    supernet = Supernet(depth, channels, space=space)
    supernet.load_state_dict(rename_supernet_tensors(reference.state_dict(), space))
    return supernet


def compare_supernet(
    seed: int,
    device: str = "cpu",
    threads: int = 1,
    backend: Backend | list[Backend] = "fused",
    space: SearchSpace = PAPER_SPACE,
) -> None:
    """Compares logits, BN statistics and every gradient, with other alphas at each level and a random shape."""
    rng = _seed_generators(seed)
    depth, channels = rng.randint(5, 6), 2 * rng.randint(1, 10)
    shape = (rng.randint(3, 5), 3, 2 * rng.randint(2, 5) + 1, rng.randint(5, 11))
    reference = reference_model.Network(depth, channels, candidates=space.candidates, node_count=space.node_count)
    inputs = _prepare_inputs(reference, {"images": torch.randn(shape), "alphas": torch.randn(space.shape)})
    rename_tensors = functools.partial(rename_supernet_tensors, space=space)
    for name in [backend] if isinstance(backend, str) else backend:
        supernet = create_supernet_from_reference(reference, depth, channels, space).to(device)
        _compare_models(supernet, reference, inputs, rename_tensors, threads, name)
        reference.zero_grad()


def compare_network(
    seed: int, device: str = "cpu", threads: int = 1, backend: Backend = "fused", squeeze_excite: bool = False
) -> None:
    """Like `compare_supernet`, for the network of a random genotype, in either mode and memory format."""
    rng = _seed_generators(seed)
    genotype, imagenet, training = sample_genotype(rng), seed % 3 == 0, seed % 4 != 1
    depth, channels, in_chans = rng.randint(5, 7), 2 * rng.randint(1, 13), rng.randint(1, 4)
    shape = (rng.randint(3, 5), in_chans, *(rng.randint(33, 60) if imagenet else rng.randint(5, 19) for _ in "hw"))
    memory_format = rng.choice([torch.contiguous_format, torch.channels_last])
    reference = create_reference_network(genotype, depth, channels, in_chans, imagenet, squeeze_excite).train(training)
    inputs = _prepare_inputs(reference, {"images": torch.randn(shape)})
    inputs["images"] = inputs["images"].contiguous(memory_format=memory_format)
    model = HdartsNet(
        genotype, "imagenet" if imagenet else "cifar", depth, channels, in_chans=in_chans, squeeze_excite=squeeze_excite
    )
    model.train(training).load_state_dict(rename_network_tensors(reference.state_dict()) | {"wiring": model.wiring})
    _compare_models(model.to(device), reference, inputs, rename_network_tensors, threads, backend)


def _seed_generators(seed: int) -> random.Random:
    torch.manual_seed(seed)
    return random.Random(seed)


def _prepare_inputs(reference: nn.Module, inputs: Tensors) -> Tensors:
    """Converts `reference` and `inputs` to float64, and adjusts both until they are clear of ties."""
    inputs = {name: tensor.double().requires_grad_() for name, tensor in inputs.items()}
    separate_ties(lambda: reference(*inputs.values()), [inputs["images"], *reference.double().parameters()])
    return {name: tensor.detach() for name, tensor in inputs.items()}


def _compare_models(
    model: nn.Module,
    reference: nn.Module,
    inputs: Tensors,
    rename_tensors: Callable[[Tensors], Tensors],
    threads: int,
    backend: Backend,
) -> None:
    labels = torch.randint(10, (len(inputs["images"]),))

    def compute_results(network: nn.Module) -> Tensors:
        parameter = next(network.parameters())
        memory_format = torch.preserve_format if network is model else torch.contiguous_format
        leaves = {
            name: x.to(parameter, copy=True, memory_format=memory_format).requires_grad_() for name, x in inputs.items()
        }
        images, *alphas = leaves.values()
        logits = network(images, *(values.softmax(-1) if network is model else values for values in alphas))
        cross_entropy(logits, labels.to(parameter.device)).backward()
        rename = dict if network is model else rename_tensors
        return {
            "grads": rename(get_gradients(network)) | {name: x.grad for name, x in leaves.items()},
            "statistics": rename({name: x for name, x in network.named_buffers() if "running" in name}),
            "logits": {"logits": logits},
        }

    previous_threads = torch.get_num_threads()
    torch.set_num_threads(threads)
    with use_backend(backend, strict=True):
        actual = compute_results(model)
    torch.set_num_threads(previous_threads)
    for group, expected in compute_results(reference).items():
        mismatches = find_mismatches(actual[group], expected)
        assert not mismatches, dict(list(mismatches.items())[:10])
