"""The Triton kernels and CUDA graphs. They need a GPU; backends/test_triton.py checks the kernels without one."""

import copy
import gc
import random
import weakref
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import cross_entropy

from tests import runners
from tests.gpu.helpers import assert_rounding_error_is_comparable, create_batch, disable_tf32, requires_cuda
from tests.helpers import assert_same_run, read_metrics
from tests.reference.comparison import (
    compare_network,
    compare_supernet,
    compute_relative_error,
    sample_space,
)
from timm_hdarts import HdartsNet, api, use_backend
from timm_hdarts.backends.runtime.cuda_graph import CudaGraphRunner
from timm_hdarts.search.architect import SearchStep
from timm_hdarts.search.supernet import Alphas, Supernet
from timm_hdarts.training.distributed import DistributedContext
from timm_hdarts.training.recipes import RECIPES
from timm_hdarts.training.step import TrainingStep

pytestmark = [requires_cuda, pytest.mark.usefixtures("nan_filled_allocations")]
GPU = DistributedContext(torch.device("cuda", 0))


@pytest.mark.parametrize("seed", range(6))
def test_network_matches_reference(seed):
    with disable_tf32():
        compare_network(seed, "cuda")


@pytest.mark.parametrize("seed", range(2))
def test_supernet_matches_reference(seed):
    with disable_tf32():
        compare_supernet(seed, "cuda")


@pytest.mark.parametrize("seed", range(1, 4))
def test_supernet_matches_reference_on_random_space(seed):
    with disable_tf32():
        compare_supernet(seed, "cuda", space=sample_space(random.Random(seed)))


def test_pruning_frees_each_cuda_graph(images, tmp_path, monkeypatch):
    graphs, live_counts, capture = weakref.WeakSet(), [], CudaGraphRunner._capture

    def capture_and_count(runner, inputs):
        live_counts.append(len(graphs))
        graphs.add(runner)
        return capture(runner, inputs)

    monkeypatch.setattr(CudaGraphRunner, "_capture", capture_and_count)
    assert runners.run_command("prune", images, tmp_path, {"epochs": 12}, device="cuda").metrics[-1]["candidates"] == 40
    assert len(live_counts) > 5 and not any(live_counts)


@pytest.mark.parametrize(
    ("model_type", "precision"),
    [
        *(("supernet", precision) for precision in ("fp32", "tf32", "bf16")),
        *(("cifar", precision) for precision in ("fp32", "tf32", "bf16", "fp16")),  # 36, 72 and 144 channels
        ("imagenet", "bf16"),  # 48, 96 and 192 channels
    ],
)
def test_full_size_rounding_error_is_comparable_to_pytorch(model_type, precision):
    """At these sizes each program processes several tiles, which never happens for small inputs."""
    channels, image_size = (48, 128) if model_type == "imagenet" else (36, 32)
    model = (Supernet() if model_type == "supernet" else HdartsNet("darts_v2", model_type, 8, channels)).cuda()
    images, labels = create_batch(61, image_size)
    mixing = [torch.randn(5, 14, 8, device="cuda").softmax(-1)] if model_type == "supernet" else []
    assert_rounding_error_is_comparable(model, images, labels, mixing, precision)


def create_search_step(order):
    supernet, alphas = Supernet(5, 4).cuda(), Alphas().cuda()
    step = SearchStep(supernet, alphas, GPU, order=order)
    return [supernet, alphas], lambda batch_size, lr: step(create_batch(batch_size), create_batch(batch_size), lr)


def create_training_step(drop_path):
    model = HdartsNet("darts_v2", depth=5, channels=4).cuda()
    step = TrainingStep(model, replace(RECIPES["fast"], drop_path=drop_path), GPU)
    return [model], lambda batch_size, lr: step(*create_batch(batch_size), lr, drop_path * 10 * lr)


@pytest.mark.parametrize(
    ("create_step", "setting"), [(create_search_step, 1), (create_search_step, 2), (create_training_step, 0.5)]
)
def test_cuda_graph_matches_eager(create_step, setting, monkeypatch):
    def run_steps():
        torch.manual_seed(0)
        modules, step = create_step(setting)
        results = [step(batch_size, 0.01 * (index + 1)) for index, batch_size in enumerate([8, 8, 5, 8, 5, 8, 5])]
        return results, [module.state_dict() for module in modules]

    actual, call_runner = run_steps(), CudaGraphRunner.__call__

    def call_eagerly(runner, *arguments):
        runner.release_graphs()
        return call_runner(runner, *arguments)

    monkeypatch.setattr(CudaGraphRunner, "__call__", call_eagerly)
    torch.testing.assert_close(actual, run_steps(), rtol=0, atol=0)


@pytest.mark.parametrize(("create_step", "setting"), [(create_search_step, 2), (create_training_step, 0.5)])
def test_step_does_not_synchronize(create_step, setting):
    _, step = create_step(setting)
    for _ in range(2):  # the first step compiles, and the second captures
        step(8, 0.01)
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = step(8, 0.01)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert result.isfinite().all()


def test_collection_during_a_capture_does_not_invalidate_it():
    def collect_finished_run(x):
        if torch.cuda.is_current_stream_capturing():
            finished_run.clear()
            gc.collect()
        return 2 * x

    finished_run = [create_training_step(0.0)[1]]
    for _ in range(2):
        finished_run[0](8, 0.01)
    runner = CudaGraphRunner(collect_finished_run, [], GPU.device)
    assert [runner(value).item() for value in (1.0, 2.0, 3.0)] == [2, 4, 6]


def test_grad_scaler_skips_overflowing_fp16_steps_and_then_trains():
    model, (images, labels) = HdartsNet("darts_v2", depth=5, channels=4).cuda(), create_batch(16)
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.05, 0.9), torch.amp.GradScaler(init_scale=2.0**30)
    losses = []
    for _ in range(80):
        optimizer.zero_grad()
        with use_backend("fused", strict=True), torch.autocast("cuda", torch.float16):
            loss = cross_entropy(model(images), labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.item())
    assert losses[1] == losses[0] and 1 < scaler.get_scale() < 2.0**30
    assert losses[-1] < losses[0] / 2


def test_gpu_step_matches_cpu_step():
    """On a GPU the learning rate is a tensor, and Muon and SGD use different kernels."""
    model, batches = HdartsNet("darts_v2", depth=5, channels=4), [create_batch(16) for _ in range(3)]
    initial_parameters, updates = torch.nn.utils.parameters_to_vector(model.parameters()), []
    for context in (GPU, DistributedContext(torch.device("cpu"))):
        model_copy = copy.deepcopy(model).to(context.device)
        step = TrainingStep(model_copy, RECIPES["fast"], context)
        with disable_tf32():
            for tensors, lr in zip(batches, (1e-4, 2e-4, 1e-2), strict=True):
                step(*(tensor.to(context.device) for tensor in tensors), lr)
        updates.append(torch.nn.utils.parameters_to_vector(model_copy.parameters()).cpu() - initial_parameters)
    assert compute_relative_error(*updates) < 0.05


@pytest.mark.parametrize(
    ("command", "settings"), [("search", {}), ("prune", {"epochs": 6}), ("train", {"recipe": "fast", "epochs": 10})]
)
def test_resumed_run_matches_uninterrupted_run(command, settings, images, tmp_path):
    runners.run_command(command, images, tmp_path / "uninterrupted", settings, device="cuda")
    for _ in range(2):
        assert (
            runners.run_command(command, images, tmp_path / "resumed", settings, device="cuda", stop_after=0).result
            is None
        )
    runners.run_command(command, images, tmp_path / "resumed", settings, device="cuda")
    assert_same_run(tmp_path / "resumed", tmp_path / "uninterrupted")
    if command == "train":
        cpu_result = api.evaluate(tmp_path / "uninterrupted", images, options=api.RunOptions(device="cpu"))
        assert cpu_result.top1 == read_metrics(tmp_path / "uninterrupted")[-1]["val_top1"] == 100


def test_fit_gives_a_model_with_the_same_accuracy_on_a_cpu(images, tmp_path, monkeypatch):
    monkeypatch.setattr("timm_hdarts.workflows.fit_plan.MIN_SEARCH_STEPS", 20)
    outcome = api.fit(images, tmp_path, api.FitSettings(max_params=6000, epochs=10), api.RunOptions(device="cuda"))
    cpu_result = api.evaluate(outcome.result, images, options=api.RunOptions(device="cpu"))
    assert cpu_result.top1 == outcome.metrics[-1]["val_top1"] > 50
