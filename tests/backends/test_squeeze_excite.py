"""Squeeze-and-excitation as a graph output, and its fallbacks. kernel_cases.py has the layer by itself."""

import copy
import logging
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from tests.backends.models import create_small_model, run_portable
from tests.reference.comparison import find_mismatches, get_gradients
from tests.reference.ties import separate_ties
from timm_hdarts import FallbackError, HdartsNet, use_backend
from timm_hdarts.backends import dispatch
from timm_hdarts.backends.runtime import targets


@pytest.mark.parametrize("trained_layers", ["", "se.fc1", "se.fc2"], ids=["all", "fc1", "fc2"])
@pytest.mark.usefixtures("nan_filled_memory")
def test_gated_feature_maps_and_their_grads_match_float64(trained_layers):
    model = HdartsNet("darts_v2", depth=6, channels=2, squeeze_excite=True).double()
    images = torch.randn(3, 3, 7, 5, dtype=torch.float64)
    assert [model.cells[stage - 1].se is not None for stage in model.feature_stages] == [True, True, False]
    separate_ties(lambda: model(images), list(model.cells.parameters()))
    for name, parameter in model.named_parameters():
        parameter.requires_grad = trained_layers in name

    def compute_results(backend, dtype):
        model_copy = copy.deepcopy(model).to(dtype)
        with use_backend(backend, strict=True):
            features = model_copy.forward_intermediates(images.to(dtype), intermediates_only=True)
            sum(x.sin().sum() for x in features).backward()
        return get_gradients(model_copy), dict(enumerate(features))

    results = zip(compute_results("fused", torch.float32), compute_results("portable", torch.float64), strict=True)
    for actual, expected in results:
        assert not find_mismatches(actual, expected)


@pytest.mark.parametrize(
    ("name", "layer", "reason"),
    [
        ("act", nn.SiLU(), "SiLU has no fused kernel"),
        ("fc1", nn.Linear(16, 4), "a linear layer has a bias"),
        ("fc2", nn.Sequential(nn.Linear(4, 16, bias=False)), "Sequential has no fused kernel"),
        ("fc2", nn.Linear(4, 1, bias=False), "equal chunks"),
    ],
)
def test_replaced_layer_falls_back(name, layer, reason):
    model, images = create_small_model(squeeze_excite=True).eval(), torch.randn(2, 3, 8, 8)
    model(images)
    setattr(model.cells[0].se, name, layer)
    assert torch.equal(model(images), run_portable(model, images))
    with use_backend("fused", strict=True), pytest.raises(FallbackError, match=reason):
        model(images)


def test_gpu_falls_back_until_the_kernels_are_verified(monkeypatch, caplog):
    class GpuTarget(targets.CudaTarget):
        def compile(self, graph, images, *arguments):
            return super().compile(graph, SimpleNamespace(is_cuda=True), *arguments)

    monkeypatch.setattr(targets, "select_target", lambda images: GpuTarget())
    monkeypatch.setattr(targets, "SQUEEZE_EXCITE_VERIFIED_ON_GPU", False)
    model, images = create_small_model(squeeze_excite=True).eval(), torch.randn(2, 3, 8, 8)
    dispatch._log_fallback_once.cache_clear()
    with caplog.at_level(logging.INFO, "timm_hdarts"):
        assert torch.equal(model(images), run_portable(model, images))
    assert "squeeze-and-excitation have not been verified on a GPU" in caplog.text
