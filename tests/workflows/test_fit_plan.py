import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from timm_hdarts import HdartsNet, api
from timm_hdarts.errors import InputError
from timm_hdarts.models.complexity import compute_complexity
from timm_hdarts.training.distributed import DistributedContext
from timm_hdarts.workflows import fit_timing
from timm_hdarts.workflows.fit_network import NetworkShape, choose_network_shape, list_network_shapes
from timm_hdarts.workflows.fit_plan import FitSettings, create_plan, load_plan


def plan_run(images, monkeypatch, seconds, step_seconds=0.1, decoding_seconds=0.001):
    monkeypatch.setattr(fit_timing, "measure_step_seconds", lambda *_: step_seconds)
    monkeypatch.setattr(fit_timing, "measure_decoding_seconds", lambda *_: decoding_seconds)
    dataset, context = api.RunOptions().open_dataset(images), DistributedContext(torch.device("cpu"))
    return create_plan(dataset, FitSettings(time=seconds), context, lambda: seconds)


@settings(max_examples=6)
@given(
    native_size=st.sampled_from([8, 32, 80, 500]),
    max_params=st.integers(10_000, 300_000),
    max_mult_adds=st.integers(10**6, 10**8),
)
def test_chosen_network_keeps_the_budget(native_size, max_params, max_mult_adds):
    shape = list_network_shapes(native_size, 1000, 10, max_params, max_mult_adds)[0]
    actual = compute_complexity(
        HdartsNet("darts_v2", shape.stem, shape.depth, shape.channels), (3, shape.img_size, shape.img_size)
    )
    assert actual.params <= max_params and actual.mult_adds <= max_mult_adds
    assert shape.stem == ("imagenet" if native_size == 500 else "cifar") and shape.img_size <= max(16, native_size)


def test_impossible_size_budget_names_a_possible_one():
    with pytest.raises(InputError, match="no network fits") as error:
        list_network_shapes(32, 1000, 10, 100, None)
    smallest = int(str(error.value).split(" has ")[1].split()[0].replace(",", ""))
    assert list_network_shapes(32, 1000, 10, smallest, None)[0].channels == 2


def test_more_time_selects_a_larger_network():
    shapes = list_network_shapes(224, 1000, 10, 500_000, None)
    works = sorted(shape.estimate_work() for shape in shapes)
    results = [choose_network_shape(shapes, x, NetworkShape.estimate_work) for x in (0, works[-5], math.inf)]
    assert results[0][0] == NetworkShape("imagenet", 96, 5, 16) and results[2][0] == shapes[0]
    assert results[0][1] < results[1][1] <= works[-5]


def test_plan_divides_the_time(images, monkeypatch, tmp_path):
    plan = plan_run(images, monkeypatch, seconds=140)
    assert plan.uses_search and plan.search_seconds + 0.1 * 1.5 * plan.expected_epochs == pytest.approx(140, abs=1)
    plan.save(tmp_path / "plan.json")
    assert load_plan(tmp_path / "plan.json") == plan
    assert not plan_run(images, monkeypatch, seconds=10).uses_search


def test_slow_decoding_limits_the_images(images, monkeypatch):
    assert plan_run(images, monkeypatch, seconds=125, decoding_seconds=1).limit == 50 - 13


def test_impossible_time_budget_suggests_a_possible_one(images, monkeypatch):
    with pytest.raises(InputError, match=r"60s is too short.* 2\.00 s.* --time 3m"):
        plan_run(images, monkeypatch, seconds=60, step_seconds=2)
    assert plan_run(images, monkeypatch, seconds=180, step_seconds=2).expected_epochs > 50


@pytest.mark.parametrize("content", ["", "[]", '{"format": 1}', '{"format": "text"}', '{"format": 2}'])
def test_unreadable_plan_is_refused(content, tmp_path):
    (tmp_path / "plan.json").write_text(content)
    with pytest.raises(InputError, match="newer" if "2" in content else "damaged"):
        load_plan(tmp_path / "plan.json")
