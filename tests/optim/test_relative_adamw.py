import pytest
import torch
from torch import nn

from timm_hdarts.optim.relative_adamw import CLASSIFIER_SCALE, MIN_SCALE
from timm_hdarts.optim.weight_optimizer import MuonSettings, WeightOptimizer


def create_optimizer(weights, weight_decay=0.0, muon=None, classifier_weights=()):
    return WeightOptimizer(
        weights, weight_decay, muon, lambda grads: None, name="relative_adamw", classifier_weights=classifier_weights
    )


@pytest.mark.parametrize(
    ("value", "is_classifier", "scale"),
    [(4.2, False, 4), (-0.03, False, 2**-5), (0.0, False, MIN_SCALE), (0.0, True, CLASSIFIER_SCALE)],
)
@pytest.mark.parametrize("lr", [0.01, torch.tensor(0.01)], ids=["float", "tensor_as_in_a_cuda_graph"])
def test_steps_match_adamw_at_the_scaled_rate(value, is_classifier, scale, lr):
    weight = nn.Parameter(torch.full((5,), value))
    expected = nn.Parameter(weight.detach().clone())
    optimizer = create_optimizer([nn.Parameter(torch.ones(2)), weight], 0.5, None, [weight] * is_classifier)
    reference = torch.optim.Adam([expected], 0.01 * scale)
    for grad in 0.1 * torch.randn(4, 5):
        optimizer.backward_and_step(weight @ grad, lr)
        expected.data *= 1 - 0.01 * 0.5
        expected.grad = grad
        reference.step()
    torch.testing.assert_close(weight, expected)


def test_training_is_invariant_to_the_scale_of_a_normalized_layer():
    inputs = torch.randn(8, 6)
    targets = torch.randn(8, 4)
    initial = torch.randn(4, 6)
    results = []
    for scale in (1 / 16, 4):
        weight = nn.Parameter(scale * initial)
        optimizer = create_optimizer([weight])
        for _ in range(10):
            optimizer.backward_and_step((nn.functional.normalize(inputs @ weight.T) * targets).mean(), 0.02)
        results.append(weight.detach() / scale)
    torch.testing.assert_close(*results, rtol=0, atol=1e-4)
    assert (results[0] - initial).abs().mean() > 0.1


def test_muon_keeps_the_dense_convolutions():
    layer = nn.Conv2d(2, 2, 1)
    adamw, muon = create_optimizer(layer.parameters(), muon=MuonSettings(lr_scale=0.2, weight_decay=0)).optimizers
    assert [id(weight) for group in adamw.param_groups for weight in group["params"]] == [id(layer.bias)]
    assert muon.param_groups[0]["params"][0] is layer.weight
