import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from tests import runners
from tests.helpers import assert_same_run
from timm_hdarts import HdartsNet
from timm_hdarts.optim.muon import Muon, orthogonalize
from timm_hdarts.optim.weight_optimizer import WeightOptimizer
from timm_hdarts.training.recipes import RECIPES

FAST = RECIPES["fast"]


def test_step_matches_pytorch_muon():
    shapes = [(8, 24, 1, 1), (48, 3, 2, 2), (8, 24, 1, 1), (6, 6, 1, 7)]
    actual = [nn.Parameter(torch.randn(shape)) for shape in shapes]
    expected = [nn.Parameter(weight.detach().flatten(1).clone()) for weight in actual]
    optimizer, reference = Muon(actual, 0.1, 0.9, 0.3), torch.optim.Muon(expected, 0.1, 0.3, 0.9)
    for _ in range(4):
        for weight, reference_weight in zip(actual, expected, strict=True):
            reference_weight.data.copy_(weight.data.flatten(1))
            weight.grad = torch.randn_like(weight)
            reference_weight.grad = weight.grad.flatten(1).clone()
        optimizer.step()
        reference.step()
        for weight, reference_weight in zip(actual, expected, strict=True):
            # PyTorch iterates in bf16. A step moves a row by about 0.1.
            assert (weight.flatten(1) - reference_weight).norm(dim=1).max() < 0.006


@given(st.integers(1, 12), st.integers(1, 12), st.floats(-8, 8), st.integers(0, 2**16))
def test_orthogonalize_keeps_singular_vectors(rows, columns, exponent, seed):
    torch.manual_seed(seed)
    left, _, right = torch.linalg.svd(torch.randn(3, rows, columns), full_matrices=False)
    values = 10 ** (exponent - 1.5 * torch.rand(3, min(rows, columns)))
    inner = left.mT @ orthogonalize(left @ values.diag_embed() @ right) @ right.mT
    singular_values = inner.diagonal(dim1=1, dim2=2)
    torch.testing.assert_close(inner, singular_values.diag_embed(), rtol=0, atol=1e-3)
    assert singular_values.min() > 0.6 and singular_values.max() < 1.25


@pytest.mark.parametrize("gradient", [None, torch.zeros(4, 4, 1, 1)])
def test_weight_without_gradient_is_unchanged(gradient):
    weight = nn.Parameter(torch.ones(4, 4, 1, 1))
    weight.grad = gradient
    Muon([weight], 0.1, 0.9, 0).step()
    assert (weight == 1).all()


def test_fast_recipe_uses_muon_for_dense_convolutions():
    model = HdartsNet("nasnet_a", depth=5, channels=4)
    optimizer = WeightOptimizer(model.parameters(), FAST.weight_decay, FAST.muon, lambda grads: None)
    sgd, muon = ({w for group in part.param_groups for w in group["params"]} for part in optimizer.optimizers)
    assert muon == {layer.weight for layer in model.modules() if isinstance(layer, nn.Conv2d) and layer.groups == 1}
    assert sgd == set(model.parameters()) - muon


def test_step_clears_gradients_and_applies_lr():
    dense, depthwise = nn.Parameter(torch.zeros(1, 4, 1, 1)), nn.Parameter(torch.zeros(4, 1, 1, 1))
    optimizer = WeightOptimizer([dense, depthwise], FAST.weight_decay, FAST.muon, lambda grads: None)
    for lr in (0, 0.5):
        optimizer.backward_and_step(dense.sum() + depthwise.sum(), lr)
    assert (dense.grad == 1).all() and (depthwise.grad == 1).all()
    torch.testing.assert_close(depthwise.data, torch.full_like(depthwise, -0.5 * 1.9))
    torch.testing.assert_close(dense.data.view(1, 1, 4), -0.5 * 0.2 * orthogonalize(torch.ones(1, 1, 4)))


def test_fast_run_learns_and_resumes_exactly(images, tmp_path):
    settings = {"recipe": "fast", "epochs": 6}
    assert runners.run_command("train", images, tmp_path / "uninterrupted", settings).metrics[-1]["val_top1"] == 100
    for stop_after in (0, 0, None):
        runners.run_command("train", images, tmp_path / "resumed", settings, stop_after=stop_after)
    assert_same_run(tmp_path / "resumed", tmp_path / "uninterrupted")
    assert len(torch.load(tmp_path / "resumed/checkpoint.pt", weights_only=True)["optimizers"]) == 2
