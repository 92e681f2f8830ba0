import itertools
import json
import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.reference.comparison import sample_space
from tests.runners import run_command
from timm_hdarts import HdartsNet, InputError, api
from timm_hdarts.models.complexity import compute_complexity, compute_genotype_complexity, parse_mult_adds
from timm_hdarts.search.alphas import save_alphas
from timm_hdarts.search.budget import Budget, compute_choice_costs
from timm_hdarts.search.derivation.argmax import compute_log_probabilities, derive_genotype
from timm_hdarts.search.derivation.budget import CandidateScores
from timm_hdarts.search.derivation.knapsack import solve_knapsack
from timm_hdarts.search.space import PAPER_SPACE, SearchSpace


def sample_network(rng):
    stem = rng.choice(["cifar", "imagenet"])
    sizes = {"depth": rng.randint(5, 9), "channels": 2 * rng.randint(1, 5), "num_classes": rng.randint(2, 20)}
    sizes |= {"stem_channels": 7, "squeeze_excite": True} if sizes["depth"] % 2 else {}
    return {"stem": stem, "img_size": rng.randint(5, 19) * (1 if stem == "cifar" else 4) + 1, **sizes}


def count_real_network(genotype, network):
    model = HdartsNet(genotype, **{name: value for name, value in network.items() if name != "img_size"})
    return compute_complexity(model, (3, network["img_size"], network["img_size"]))


@pytest.mark.parametrize("resource_count", [1, 2])
def test_knapsack_matches_brute_force(resource_count):
    rng, infeasible_count = np.random.default_rng(0), 0
    for _ in range(200):
        costs = [rng.integers(9, size=(rng.integers(1, 6), resource_count)) for _ in range(rng.integers(1, 6))]
        scores = [rng.random(len(group)).round(rng.choice([1, 9])) for group in costs]  # with and without ties
        limits = rng.integers(25, size=resource_count)

        def sum_selected(table, selection):
            return sum(group[index] for group, index in zip(table, selection, strict=True))

        selections = itertools.product(*(range(len(group)) for group in costs))
        fitting = [selection for selection in selections if (sum_selected(costs, selection) <= limits).all()]
        actual = solve_knapsack(costs, scores, limits)
        if fitting:
            assert tuple(actual) in fitting
            assert sum_selected(scores, actual) == pytest.approx(max(sum_selected(scores, x) for x in fitting))
        else:
            assert actual is None
            infeasible_count += 1
    assert 10 < infeasible_count < 150


@pytest.mark.parametrize("seed", range(6))
def test_choice_costs_add_up_to_real_network(seed):
    rng = random.Random(seed)
    space, network = sample_space(rng), sample_network(rng)
    _, fixed, costs = compute_choice_costs(space, Budget(max_mult_adds=1, max_params=1, **network))
    choices = CandidateScores(space, "level", torch.randn(space.shape).numpy()).select_choices()
    expected = count_real_network(space.build_genotype(choices), network)
    assert (fixed + sum(costs[choice] for choice in choices)).tolist() == [expected.mult_adds, expected.params]


@pytest.mark.parametrize("sharing", ["level", "shared"])
@pytest.mark.parametrize("seed", range(4))
def test_budgeted_derivation_matches_brute_force(seed, sharing):
    """The reference covers all 48^5 genotypes of a small space, cell by cell."""
    rng = random.Random(seed)
    space = SearchSpace(
        (rng.choice(["skip_connect", "avg_pool_3x3"]), "none", rng.choice(["sep_conv_3x3", "conv_7x1_1x7"])), 2
    )
    network, slices = sample_network(rng), [0, 1, 2, 3, 4] if sharing == "level" else [0, 1, 0, 1, 0]
    scores = (torch.randn(space.shape).double() + torch.tensor([0, 0, 1.5])).numpy()[slices]
    _, fixed, costs = compute_choice_costs(space, Budget(max_mult_adds=1, max_params=1, **network))
    table = np.concatenate([costs, scores[..., None]], -1)
    forms = [
        ([0, 1, *edges], list(candidates))
        for edges in itertools.combinations((2, 3, 4), 2)
        for candidates in itertools.product((0, 2), repeat=4)
    ]
    totals = np.array([[*fixed, 0.0]])
    for index in set(slices):
        cell_totals = sum(
            np.array([table[cell][form].sum(0) for form in forms]) for cell in range(5) if slices[cell] == index
        )
        totals = (totals[:, None] + cell_totals).reshape(-1, 3)
        totals = totals[np.argsort(-totals[:, 2])]
        totals = totals[np.unique(totals[:, :2], axis=0, return_index=True)[1]]  # of equal sizes, only the best counts
    unlimited, minimum = totals[totals[:, 2].argmax(), :2], totals[:, :2].min(0)
    for fractions in ((0, None), (0.4, None), (None, 0.7), (0.5, 0.5), (0.9, 0.2), (0.2, 0.9)):
        limits = [
            None if x is None else int(low + x * (high - low))
            for x, low, high in zip(fractions, minimum, unlimited, strict=True)
        ]
        budget = Budget(max_mult_adds=limits[0], max_params=limits[1], **network)
        choices = CandidateScores(space, sharing, scores).select_choices(budget)
        actual, bounds = np.array([*fixed, 0]) + sum(table[x] for x in choices), [x or np.inf for x in limits]
        assert (actual[:2] <= bounds).all()
        assert actual[2] == pytest.approx(totals[(totals[:, :2] <= bounds).all(1), 2].max())
        assert sharing == "level" or len(set(space.build_genotype(choices).cells.values())) <= 2


def test_default_budget_applies_to_imagenet_network(tmp_path):
    alphas = torch.randn(5, 14, 8) + torch.tensor([0, 0, 0, 1, 2, 2, 1, 1])
    save_alphas(tmp_path, alphas, CandidateScores(PAPER_SPACE, "level", compute_log_probabilities(alphas)), {})
    unlimited = compute_genotype_complexity(derive_genotype(alphas), "imagenet").mult_adds
    assert api.derive(tmp_path, unlimited) == api.derive(tmp_path) == derive_genotype(alphas)
    for limit in (unlimited - 1, 450_000_000):
        assert 0.9 * limit < compute_genotype_complexity(api.derive(tmp_path, limit), "imagenet").mult_adds <= limit


@pytest.mark.parametrize("name", ["mult_adds", "params"])
def test_impossible_budget_names_minimum(name):
    space, network = SearchSpace(("sep_conv_5x5", "dil_conv_3x3"), 3), sample_network(random.Random(0))
    cheapest = space.build_genotype(
        CandidateScores(space, "level", np.zeros(space.shape) + np.arange(2)).select_choices()
    )
    minimum, scores = (
        getattr(count_real_network(cheapest, network), name),
        CandidateScores(space, "level", torch.randn(space.shape).numpy()),
    )
    with pytest.raises(InputError, match=f"minimum is {minimum:,} .*{network['depth']} cells"):
        scores.select_choices(Budget(**{f"max_{name}": minimum - 1}, **network))
    assert {candidate for *_, candidate in scores.select_choices(Budget(**{f"max_{name}": minimum}, **network))} == {1}


@pytest.mark.parametrize(
    ("network", "data_class_count", "expected_count"),
    [
        ({"stem": "cifar"}, 100, 100),
        ({"depth": 8}, 3, 3),
        ({"num_classes": 7}, 100, 7),
        ({}, 10, 1000),
        ({}, 2000, 2000),
    ],
)
def test_derived_budget_counts_classes_of_searched_data(network, data_class_count, expected_count, tmp_path):
    alphas = torch.randn(5, 14, 8)
    scores = CandidateScores(PAPER_SPACE, "level", compute_log_probabilities(alphas))
    save_alphas(tmp_path, alphas, scores, {"data": {"classes": data_class_count}})
    genotype = api.derive(tmp_path, budget=Budget(max_params=10**9, **network))
    assert genotype.provenance["budget"]["num_classes"] == expected_count


def test_search_budget_counts_classes_of_data_and_resumes_with_stored_count(images, tmp_path):
    def run_search(directory, max_params=10**6, **fields):
        budget = Budget(max_params=max_params, stem="cifar", depth=5, channels=4, **fields)
        settings = {"budget": budget, "nodes": 2, "ops": "skip_connect,max_pool_3x3", "img_size": 6}
        run_command("search", images, directory, settings, stop_after=0)
        return json.loads((directory / "settings.json").read_text())["budget"]

    assert run_search(tmp_path / "new")["num_classes"] == 3
    assert run_search(tmp_path / "old", num_classes=10) == run_search(tmp_path / "old")
    with pytest.raises(InputError, match=r"no genotype fits.* 3 classes"):
        run_search(tmp_path / "impossible", max_params=1)
    assert not (tmp_path / "impossible").exists()


def test_removed_candidates_return_only_if_nothing_else_fits():
    space = SearchSpace(("max_pool_3x3", "sep_conv_3x3"), 2)
    scores = CandidateScores(space, "level", np.zeros(space.shape) + [0, -1], np.zeros(space.shape) + [1, 0])  # noqa: RUF005
    budget = Budget(max_params=10**9)
    size = budget.compute_complexity(space.build_genotype(scores.select_choices(budget))).params
    assert {x[2] for x in scores.select_choices(replace(budget, max_params=size))} == {1}
    assert {x[2] for x in scores.select_choices(replace(budget, max_params=size - 1))} == {0}


@pytest.mark.parametrize("text", ["450M", "450 m", "0.45G", "4.5e8", "450,000,000", "450_000_000", "450000k"])
def test_budget_notations(text):
    assert parse_mult_adds(text) == 450_000_000


@pytest.mark.parametrize("text", ["", "-5M", "0,45G", "nan", "1e999"])
def test_ambiguous_budget_is_refused(text):
    with pytest.raises(InputError, match="such as 450M"):
        parse_mult_adds(text)


def test_derivation_never_casts_to_float64_during_a_device_copy():
    """From MPS, such a copy fails or gives zeros."""

    class MpsTensor(torch.Tensor):
        def to(self, *args, **kwargs):
            assert torch.float64 not in (*args, *kwargs.values())
            return super().to(*args, **kwargs)

    alphas = torch.randn(5, 14, 8)
    assert derive_genotype(alphas.as_subclass(MpsTensor)) == derive_genotype(alphas)
