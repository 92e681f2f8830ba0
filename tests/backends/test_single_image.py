"""Inference on one image, which the CPU's workers share as tasks."""

import random

import numpy as np
import pytest
import torch
from timm.utils import reparameterize_model

from tests.backends.models import create_small_model, run_portable
from tests.reference.comparison import (
    compute_relative_error,
    create_reference_network,
    rename_network_tensors,
    sample_genotype,
)
from timm_hdarts import HdartsNet, use_backend
from timm_hdarts.backends.cpu import executable


def create_random_network(seed):
    """Returns a network, and two images that are large enough for several bands of rows."""
    rng, imagenet = random.Random(seed), seed % 3 == 0
    genotype, channels = sample_genotype(rng), 2 * rng.randint(2, 25)
    squeeze_excite = seed >= 5
    model = HdartsNet(genotype, "imagenet" if imagenet else "cifar", 5, channels, squeeze_excite=squeeze_excite).eval()
    reference = create_reference_network(genotype, 5, channels, 3, imagenet, squeeze_excite)
    model.load_state_dict(rename_network_tensors(reference.state_dict()) | {"wiring": model.wiring})
    images = torch.randn(2, 3, *(rng.randint(20, 90) * (3 if imagenet else 1) + rng.randint(0, 1) for _ in "hw"))
    memory_format = rng.choice([torch.contiguous_format, torch.channels_last])
    return reparameterize_model(model) if seed % 2 else model, images.contiguous(memory_format=memory_format)


def sample_order(tasks, rng):
    """Returns the task table in a random order that respects its dependencies, with the indices renumbered."""
    pending, order = {index: set(row[3:]) - {-1} for index, row in enumerate(tasks.tolist())}, []
    while pending:
        ready = [index for index, predecessors in pending.items() if predecessors.isdisjoint(pending)]
        order.append(max(ready) if rng.random() < 0.8 else rng.choice(ready))
        del pending[order[-1]]
    reordered, positions = tasks[order], np.append(np.argsort(order), -1)
    reordered[:, 3:] = positions[reordered[:, 3:]]
    return reordered


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.usefixtures("nan_filled_memory")
@torch.no_grad()
def test_tasks_match_batch_plan_in_any_order(seed, monkeypatch):
    (model, images), rng = create_random_network(seed), random.Random(seed)
    execute_stages, task_counts = executable.execute_stages, []

    def compute_features(batch):
        with use_backend("fused", strict=True):
            return [x[:1] for x in model.forward_intermediates(batch, intermediates_only=True)]

    def execute_reordered(*arguments):
        task_counts.append(len(arguments[-2]))
        execute_stages(*arguments[:-2], sample_order(arguments[-2], rng), 1)

    expected = compute_features(images)
    with use_backend("portable"):
        portable = model.forward_intermediates(images[:1], intermediates_only=True)
    assert max(map(compute_relative_error, expected, portable)) < 1e-4
    torch.set_num_threads(2 + seed % 3)
    for _ in range(3):
        torch.testing.assert_close(compute_features(images[:1]), expected, rtol=0, atol=0)
    monkeypatch.setattr(executable, "execute_stages", execute_reordered)
    torch.testing.assert_close(compute_features(images[:1]), expected, rtol=0, atol=0)
    assert task_counts[0] > 30


@torch.no_grad()
def test_every_kind_of_weight_update_is_seen():
    model, other, image = create_small_model().eval(), create_small_model(), torch.randn(1, 3, 8, 8)
    updates = [
        lambda: model.load_state_dict(other.state_dict()),
        lambda: [x.mul_(1.1) for x in model.parameters()],
        lambda: [x.data.mul_(0.8) for x in model.parameters()],  # this changes no version counter
        lambda: model.train()(torch.randn(4, 3, 8, 8)),
    ]
    for update in updates:
        before = model(image)
        update()
        torch.testing.assert_close(model.eval()(image), run_portable(model, image))
        assert not torch.allclose(model(image), before)
