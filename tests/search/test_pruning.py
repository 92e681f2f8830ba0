import copy
import gc
import itertools
import json
import math
import random
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.utils.flop_counter import FlopCounterMode

from tests import runners
from tests.helpers import assert_same_run
from tests.reference import model as reference_model
from tests.reference.comparison import (
    create_supernet_from_reference,
    find_mismatches,
    get_gradients,
    rename_supernet_tensors,
    sample_space,
)
from tests.reference.ties import separate_ties
from timm_hdarts import HdartsNet, api, load_genotype, use_backend
from timm_hdarts.backends.cpu.executable import CpuExecutable
from timm_hdarts.models.complexity import compute_complexity
from timm_hdarts.search.architect import SearchStep
from timm_hdarts.search.budget import compute_choice_costs
from timm_hdarts.search.pruning import CUT_COUNT, PrunedAlphas, Pruner
from timm_hdarts.search.space import PAPER_CANDIDATES, SearchSpace
from timm_hdarts.search.supernet import Supernet
from timm_hdarts.training.distributed import DistributedContext

CPU = DistributedContext(torch.device("cpu"))
SMALL_SPACE = {"nodes": 2, "ops": "dil_conv_3x3, none, skip_connect,max_pool_3x3"}
TARGET = {"stem": "cifar", "depth": 6, "channels": 8, "img_size": 12, "num_classes": 3}


def create_pruner(space, sharing="level", budget=None, supernet=None):
    space = replace(space, candidates=tuple(name for name in space.candidates if name != "none"))
    alphas = PrunedAlphas(sharing, space)
    torch.nn.init.normal_(alphas.values)
    return Pruner(SearchStep(supernet or Supernet(5, 2, space=space), alphas, CPU), alphas, 100, budget)


def iterate_stages(pruner):
    for cut in range(CUT_COUNT + 1):
        pruner.remove_candidates(cut / CUT_COUNT, cut + 1)
        yield pruner.alphas.get_remaining_choices()


@pytest.mark.parametrize("seed", range(4))
def test_mixing_and_entropy_match_enumeration_of_node_forms(seed):
    pruner = create_pruner(sample_space(random.Random(seed)), "shared" if seed == 0 else "level")
    alphas, space = pruner.alphas, pruner.alphas.space
    for remaining in iterate_stages(pruner):
        values, expected, entropies = alphas().tolist(), np.zeros(space.shape), []
        for cell, target in itertools.product(range(5), range(2, space.node_count + 2)):
            choices = [x for x in remaining if x[0] == cell and space.edges[x[1]][0] == target]
            forms = [pair for pair in itertools.combinations(choices, 2) if pair[0][1] != pair[1][1]]
            masses = np.exp([sum(values[cell][edge][candidate] for _, edge, candidate in form) for form in forms])
            for form, probability in zip(forms, masses / masses.sum(), strict=True):
                expected[tuple(np.array(form).T)] += probability
            entropies.append(-(masses / masses.sum()) @ np.log(masses / masses.sum()))
        np.testing.assert_allclose(alphas.compute_mixing(alphas()).detach(), expected, rtol=1e-4, atol=0)
        entropy = alphas.compute_entropy(alphas())
        assert entropy.item() == pytest.approx(np.mean(entropies), abs=1e-5)
        assert torch.autograd.grad(entropy, alphas.values)[0].isfinite().all()
    assert (
        alphas.compute_mixing(alphas()).unique().tolist() in ([0, 1], [1]) and len(remaining) == 10 * space.node_count
    )


@pytest.mark.parametrize(
    "space",
    [
        SearchSpace(("conv_7x1_1x7", "avg_pool_3x3", "skip_connect", "sep_conv_3x3", "max_pool_3x3"), 2),
        SearchSpace(("skip_connect", "dil_conv_5x5"), 3),
    ],
)
def test_backends_match_reference_at_every_stage(space):
    reference = reference_model.Network(5, 4, candidates=space.candidates, node_count=space.node_count).double()
    pruner, labels = create_pruner(space), torch.arange(3)
    images = torch.randn(3, 3, 9, 11, dtype=torch.float64, requires_grad=True)
    for remaining in iterate_stages(pruner):
        mixing = pruner.alphas.compute_mixing(pruner.alphas()).detach().double().requires_grad_()
        separate_ties(lambda: reference(images, mixing=mixing), [images, *reference.parameters()])  # noqa: B023
        supernet = create_supernet_from_reference(reference, 5, 4, space)
        reference.zero_grad()
        mixing.grad, logits = None, reference(images, mixing=mixing)
        cross_entropy(logits, labels).backward()
        expected = rename_supernet_tensors(get_gradients(reference), space)
        expected |= {"logits": logits, "mixing": mixing.grad * (mixing > 0)}
        statistics = []
        for backend in ("fused", "portable"):
            model, leaf = copy.deepcopy(supernet), mixing.detach().float().requires_grad_()
            with use_backend(backend, strict=True):
                logits = model(images.detach().float(), leaf, remaining)
            cross_entropy(logits, labels).backward()
            grads = {name: torch.zeros_like(x) if x.grad is None else x.grad for name, x in model.named_parameters()}
            assert not find_mismatches(grads | {"logits": logits, "mixing": leaf.grad}, expected)
            statistics.append({name: x for name, x in model.named_buffers() if "running" in name})
        assert not find_mismatches(*statistics)


def test_removed_candidates_cost_nothing_and_their_plans_are_freed(monkeypatch):
    plans, create_plan = weakref.WeakSet(), CpuExecutable.__init__
    monkeypatch.setattr(CpuExecutable, "__init__", lambda self, *x: (create_plan(self, *x), plans.add(self))[0])
    pruner, batch = create_pruner(SearchSpace(PAPER_CANDIDATES, 2)), (torch.randn(2, 3, 8, 8), torch.arange(2))
    alphas, supernet, call_counts = pruner.alphas, pruner.step.supernet, []
    _, fixed, costs = compute_choice_costs(
        alphas.space, api.Budget(max_mult_adds=0, stem="cifar", depth=5, channels=2, img_size=8)
    )
    for step in (10, *pruner.cut_steps[1::3]):
        pruner.prepare_step(step)
        pruner.step(batch, batch, 0.01)
        gc.collect()
        assert len(plans) == 1 + pruner.step.updates_alphas
        call_counts.append(min(len(plan.program.calls) for plan in plans))
        remaining = alphas.get_remaining_choices()
        with use_backend("portable"), torch.no_grad(), FlopCounterMode(display=False) as counter:
            supernet(batch[0], alphas.compute_mixing(alphas()), remaining)
        assert counter.get_total_flops() == 4 * (fixed + sum(costs[choice] for choice in remaining)).item()
    assert call_counts == sorted(set(call_counts), reverse=True) and call_counts[-1] < call_counts[0] / 3


@pytest.mark.parametrize("seed", range(4))
def test_pruning_ends_within_budget(seed):
    rng, probe = random.Random(seed), api.Budget(max_params=0, max_mult_adds=0, **TARGET)
    space = SearchSpace(("sep_conv_5x5", "skip_connect", "dil_conv_3x3", "avg_pool_3x3"), rng.randint(2, 8))
    fixed = compute_choice_costs(space, probe).fixed
    budget = replace(probe, max_mult_adds=int(fixed[0] * rng.uniform(1.1, 1.2)), max_params=int(fixed[1] * 1.15))
    pruner = create_pruner(space, "shared" if seed % 2 else "level", budget)
    for remaining in iterate_stages(pruner):  # noqa: B007
        pruner.alphas.values.data += torch.randn_like(pruner.alphas.values) + torch.tensor([2, 0, 0, 0])
    genotype = space.build_genotype(sorted(remaining))
    complexity = compute_complexity(HdartsNet(genotype, "cifar", 6, 8, 3), (3, 12, 12))
    assert fixed[1] < complexity.params <= budget.max_params and complexity.mult_adds <= budget.max_mult_adds
    assert {len(node) for cell in genotype.cells.values() for node in cell.nodes} == {2}


def test_budget_penalty_moves_weight_to_candidates_that_fit():
    space, batch = SearchSpace(("sep_conv_5x5", "avg_pool_3x3"), 2), (torch.randn(2, 3, 4, 4), torch.arange(2))
    fixed = compute_choice_costs(space, api.Budget(max_params=0, **TARGET)).fixed.item()
    pruner = create_pruner(space, budget=api.Budget(max_params=fixed, **TARGET))
    alphas, penalized = pruner.alphas, pruner.step.compute_first_order_grad(batch)
    pruner.step.compute_penalty = None
    difference = (penalized - pruner.step.compute_first_order_grad(batch))[:, :2]
    assert (difference[..., 0] > 0).all() and (difference[..., 1] < 0).all()
    assert (
        create_pruner(space, budget=api.Budget(max_params=10 * fixed, **TARGET)).compute_budget_penalty(alphas()) == 0
    )


@pytest.mark.parametrize("order", [1, 2])
def test_run_resumes_exactly_and_reports_removals(order, images, tmp_path):
    budget = api.Budget(max_params=15_000, **TARGET)
    settings = SMALL_SPACE | {"epochs": 3, "order": order, "budget": budget, "img_size": 6}
    outcome = runners.run_command("prune", images, tmp_path / "whole", settings)
    for _ in range(9 if order == 1 else 4):  # one step each
        runners.run_command("prune", images, tmp_path / "parts", settings, stop_after=0)
    runners.run_command("prune", images, tmp_path / "parts", settings)
    assert_same_run(tmp_path / "parts", tmp_path / "whole")

    last, genotype = outcome.metrics[-1], load_genotype(outcome.result)
    assert (last["candidates"], last["entropy"], last["val_top1"]) == (20, 0, last["derived_top1"])
    assert budget.compute_complexity(genotype).params <= 15_000 and api.derive(tmp_path / "whole") == genotype
    stored = json.loads((tmp_path / "whole/alphas.json").read_text())
    assert (stored["candidates"], stored["nodes"]) == (["dil_conv_3x3", "skip_connect", "max_pool_3x3"], 2)
    for name, cell in genotype.cells.items():
        kept = [
            (stored["candidates"][x], [0, 1, 0, 1, 2][edge])
            for edge, x in np.argwhere(np.array(stored["removal_steps"][name]) == 0)
        ]
        assert sorted(kept) == sorted(cell.edges)
    report = (tmp_path / "whole/report.html").read_text()
    assert report.count("<td>kept</td>") == 20 and report.index("<h2>Cells</h2>") < report.index("<td>kept</td>")
    assert (
        report.count("<td>0.33</td>")
        == sum(row.count(2) for cell in stored["removal_steps"].values() for row in cell)
        > 0
    )


def test_entropy_weight_ramps_while_alphas_train():
    pruner, schedule = create_pruner(SearchSpace(("skip_connect",), 2)), {}
    for step in (0, 9, 10, 21, 64, 65, 99):
        pruner.prepare_step(step)
        schedule[step] = (round(float(pruner.step.gamma), 2), pruner.step.updates_alphas)
    assert list(schedule.values()) == [
        (0, False),
        (0, False),
        (0, True),
        (0.2, True),
        (0.98, True),
        (1, False),
        (1, False),
    ]
    assert math.isclose(pruner.alphas.compute_mixing(pruner.alphas()).sum().item(), 20)
