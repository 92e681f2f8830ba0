"""When the fused backend reuses, invalidates and skips compiled plans."""

import pytest
import torch
from torch import nn

from tests.backends.models import create_small_model
from tests.reference.comparison import compute_relative_error
from timm_hdarts import HdartsNet, use_backend

MODEL_MUTATIONS = {
    "weights edited in place": lambda model: model.cells[1].preprocess1[1].weight.data.mul_(-1),
    "a parameter replaced": lambda model: setattr(model.stem[0][0], "weight", nn.Parameter(torch.randn(12, 3, 3, 3))),
    "a layer replaced": lambda model: model.cells[4].edges[0].__setitem__(0, nn.Tanh()),
    "a larger kernel": lambda model: model.stem[0].__setitem__(0, nn.Conv2d(3, 12, 5, padding=2)),
    "a setting": lambda model: setattr(model.stem[0][1], "eps", 3.0),
    "a hook": lambda model: model.cells[3].register_forward_hook(lambda module, inputs, output: -output),
    "a patched forward": lambda model: setattr(model.cells[4].edges[1], "forward", torch.sin),
    "a parametrization": lambda model: nn.utils.parametrizations.orthogonal(model.stem[0][0]),
    "a shared layer": lambda model: model.cells[4].edges.__setitem__(1, model.cells[4].edges[0]),
    "a layer's class": lambda model: setattr(model.cells[4].edges[0][0], "__class__", nn.Tanh),
    "a cell's sources": lambda model: model.cells[4].sources.__setitem__(0, 1),
    "a cell's concat": lambda model: model.cells[3].concat.reverse(),
    "the parameter dictionary": lambda model: setattr(
        model.stem[0][0], "_parameters", {"weight": torch.randn(12, 3, 3, 3), "bias": None}
    ),
    "a bias added": lambda model: setattr(model.cells[4].preprocess1[1], "bias", nn.Parameter(torch.ones(16))),
    "a weight's strides": lambda model: setattr(weight := model.stem[0][0].weight, "data", weight.data.mT),
    "a layer appended": lambda model: model.cells[4].preprocess1.append(nn.Tanh()),
    "the hook dictionary": lambda model: setattr(model.cells[3], "_forward_hooks", {0: lambda *call: -call[-1]}),
    "another mode": lambda model: model.train(),
}


@pytest.mark.parametrize("mutation", MODEL_MUTATIONS)
def test_model_mutation_takes_effect(mutation):
    model, images = create_small_model().eval(), 10 * torch.randn(3, 3, 8, 8)
    for _ in range(3):  # the later calls take the guards' fast paths
        before = model.forward_features(images)
    MODEL_MUTATIONS[mutation](model)
    after = model.forward_features(images)
    with use_backend("portable"):
        assert compute_relative_error(after, model.forward_features(images)) < 1e-4
    assert compute_relative_error(after, before) > 1e-3


@pytest.mark.parametrize(("name", "value"), [("divisor_override", 2), ("count_include_pad", True)])
def test_changed_pooling_attribute_invalidates_the_plan(name, value):
    model, images = HdartsNet("nasnet_a", depth=5, channels=4).eval(), torch.randn(2, 3, 8, 8)
    before = model.forward_features(images)
    for layer in model.cells.modules():
        if isinstance(layer, nn.AvgPool2d):
            setattr(layer, name, value)
    with use_backend("portable"):
        expected = model.forward_features(images)
    assert (
        compute_relative_error(model.forward_features(images), expected)
        < 1e-5
        < compute_relative_error(before, expected)
    )


def test_new_shape_is_compiled_only_when_repeated(kernel_calls):
    model = create_small_model().eval()
    for size in range(4, 14):
        model(torch.randn(1, 3, size, size))
    assert len(kernel_calls) == 4
    model(torch.randn(1, 3, 13, 13))
    assert len(kernel_calls) == 5
