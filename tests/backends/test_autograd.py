"""The fused backend under the less common uses of autograd."""

import copy
import gc
import weakref

import pytest
import torch
from torch.func import functional_call
from torch.nn.functional import cross_entropy, interpolate

from tests.backends.models import create_small_model
from tests.reference.comparison import compute_relative_error
from tests.reference.ties import separate_ties
from timm_hdarts import HdartsNet, use_backend

LABELS = torch.arange(4)


def compute_flat_grad(loss, tensors, create_graph=False):
    return torch.cat([grad.flatten() for grad in torch.autograd.grad(loss, list(tensors), create_graph=create_graph)])


def compute_meta_grad(model, images):
    weights = dict(model.named_parameters())
    for _ in range(2):
        loss = cross_entropy(functional_call(model, weights, images), LABELS)
        grads = torch.autograd.grad(loss, list(weights.values()), create_graph=True)
        weights = {name: weight - 0.05 * grad for (name, weight), grad in zip(weights.items(), grads, strict=True)}
    return compute_flat_grad(
        cross_entropy(functional_call(model, weights, images), LABELS), model.parameters(), create_graph=True
    )


def compute_grad_after_mode_change(model, images):
    loss = cross_entropy(model.eval()(images), LABELS)
    model.train()
    return compute_flat_grad(loss, [images], create_graph=True)


def compute_chained_grad(model, images):
    attention = model.forward_features(images).mean(1, keepdim=True).sigmoid()
    loss = cross_entropy(model(images * interpolate(attention, size=8)), LABELS)
    return compute_flat_grad(loss, model.parameters(), create_graph=True)


def compute_grad_with_tied_weights(model, images):
    model.cells[0].preprocess1[1].weight = model.cells[0].preprocess0[1].weight
    return compute_flat_grad(cross_entropy(model(images), LABELS), model.parameters(), create_graph=True)


def compute_gradient_penalty_grad(model, images):
    penalty = compute_flat_grad(cross_entropy(model(images), LABELS), [images], create_graph=True).square().sum()
    return compute_flat_grad(penalty, model.stem.parameters())


def compute_vectorized_jacobian(model, images):
    return torch.autograd.functional.jacobian(lambda x: model(x)[0, :3], images, vectorize=True)


def compute_vmapped_grad(model, images):
    logits = model(images)[0]
    return torch.vmap(lambda row: torch.autograd.grad(logits, images, row)[0])(torch.eye(10)[:3].to(logits))


@pytest.mark.parametrize(
    "compute_grad",
    [
        compute_meta_grad,
        compute_grad_after_mode_change,
        compute_chained_grad,
        compute_grad_with_tied_weights,
        compute_gradient_penalty_grad,
        compute_vectorized_jacobian,
        compute_vmapped_grad,
    ],
)
def test_grad_matches_portable_backend_in_float64(compute_grad):
    model = HdartsNet("darts_v2", depth=5, channels=2).double()
    images = torch.randn(4, 3, 8, 8, dtype=torch.float64, requires_grad=True)
    separate_ties(lambda: compute_grad(copy.deepcopy(model), images), [images])
    model_fp32 = copy.deepcopy(model).float()
    actual = compute_grad(model_fp32, images.detach().float().requires_grad_())
    assert compute_relative_error(actual, compute_grad(model, images)) < 1e-4
    torch.testing.assert_close(model_fp32.state_dict(), model.state_dict(), rtol=1e-4, atol=1e-5, check_dtype=False)


def test_create_graph_uses_the_masks_and_statistics_of_its_forward_pass():
    model = HdartsNet("darts_v2", depth=5, channels=4, drop_path_rate=0.3)
    images = torch.randn(4, 3, 8, 8, requires_grad=True)
    model.stem.eval()
    loss = cross_entropy(model(images), LABELS)
    (expected,) = torch.autograd.grad(loss, images, retain_graph=True)
    model.train()(10 * images + 5)
    assert compute_relative_error(compute_flat_grad(loss, [images], create_graph=True), expected.flatten()) < 1e-4


def test_backward_releases_the_input_batch():
    images = torch.randn(2, 3, 8, 8)
    with use_backend("fused", strict=True):
        loss = HdartsNet("darts_v2", depth=5, channels=2)(images).sum()
    loss.backward()
    reference = weakref.ref(images)
    del images
    assert reference() is None and loss.grad_fn is not None


def test_plan_cache_does_not_keep_a_model_alive():
    model = HdartsNet("darts_v2", depth=5, channels=2)
    model(torch.randn(2, 3, 8, 8)).sum().backward()
    references = weakref.ref(model), weakref.ref(model.stem[0][0].weight)
    del model
    for _ in range(2):  # the first pass collects the model, and the second its cache entry
        gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_interleaved_retained_graphs_give_identical_grads():
    model, batches = create_small_model(), torch.randn(2, 4, 3, 8, 8)
    expected = [torch.autograd.grad(model(images).square().sum(), model.parameters()) for images in batches]
    losses = [model(images).square().sum() for images in batches]
    for index in (0, 1, 0):
        actual = torch.autograd.grad(losses[index], model.parameters(), retain_graph=True)
        torch.testing.assert_close(actual, expected[index], rtol=0, atol=0)
