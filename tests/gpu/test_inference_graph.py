"""Calls in eval mode, which replay a CUDA graph."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from timm.utils import ModelEmaV3

from tests.gpu.helpers import create_batch, requires_cuda
from timm_hdarts import HdartsNet, use_backend
from timm_hdarts.backends.cuda.graph_capture import CapturedGraph

pytestmark = requires_cuda


@pytest.fixture(autouse=True)
def replays(monkeypatch):
    """The graph of each replay."""
    graphs, replay = [], CapturedGraph.replay
    monkeypatch.setattr(CapturedGraph, "replay", lambda graph, inputs: (graphs.append(graph), replay(graph, inputs))[1])
    return graphs


def create_model():
    return HdartsNet("darts_v2", depth=5, channels=4).cuda().eval()


def compute_features(model, images):
    with torch.no_grad(), use_backend("fused", strict=True):
        return model.forward_features(images)


def assert_matches_first_call(actual, model, images):
    """The first call of a copy launches its kernels directly."""
    torch.testing.assert_close(actual, compute_features(copy.deepcopy(model), images), rtol=0, atol=0)


def scale_through_data(model):
    model.stem[0][0].weight.data.mul_(2)


def update_statistics(model):
    model.train()(create_batch(4)[0])
    model.eval()


def load_other_weights(model):
    model.load_state_dict(create_model().state_dict())


def assign_other_weights(model):
    model.load_state_dict(create_model().state_dict(), assign=True)


def transpose_at_same_address(model):
    weight = model.stem[0][0].weight
    weight.data = weight.data.transpose(2, 3)


@pytest.mark.parametrize(
    ("update_model", "graph_count"),
    [
        (scale_through_data, 1),
        (update_statistics, 1),
        (load_other_weights, 1),
        (assign_other_weights, 2),
        (transpose_at_same_address, 2),
    ],
)
def test_replay_sees_updates(update_model, graph_count, replays):
    model, images = create_model(), create_batch(4)[0]
    before = [compute_features(model, images) for _ in range(3)][-1]
    update_model(model)
    for _ in range(3):
        assert_matches_first_call(after := compute_features(model, images), model, images)
        assert not torch.equal(after, before)
    assert len(set(replays)) == graph_count


def test_replay_sees_ema_updates(replays):
    ema, images = ModelEmaV3(create_model(), decay=0.5), create_batch(4)[0]
    for _ in range(4):
        ema.update(create_model())
        assert_matches_first_call(compute_features(ema.module, images), ema.module, images)
    assert len(replays) == 3


@pytest.mark.parametrize("is_autocast", [False, True])
def test_outputs_survive_later_calls_in_either_grad_mode(is_autocast, replays):
    model, batches = create_model(), [create_batch(4)[0] for _ in range(5)]
    with torch.autocast("cuda", torch.bfloat16, enabled=is_autocast):
        with torch.inference_mode():
            outputs = [compute_features(model, images) for images in batches[:3]]
        outputs += [compute_features(model, images) for images in batches[3:]]
        for output, images in zip(outputs, batches, strict=True):
            assert_matches_first_call(output, model, images)
    assert len(replays) == 4


def test_other_threads_and_a_callers_capture_launch_directly(replays):
    model, batches = create_model(), [create_batch(4)[0] for _ in range(8)]
    expected = [compute_features(model, images) for images in batches]
    with ThreadPoolExecutor(2) as pool:
        actual = list(pool.map(lambda images: compute_features(model, images), batches))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    outer_graph = CapturedGraph(lambda images: [compute_features(model, images)], batches[:1], torch.cuda.Stream())
    assert len(replays) == len(batches) - 1
    torch.testing.assert_close(outer_graph.replay(batches[1:2]), expected[1:2], rtol=0, atol=0)
