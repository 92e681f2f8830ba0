"""A forked process runs a model, whatever the threads of its parent have done or are doing."""

import multiprocessing
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader

from tests.backends.models import create_small_model
from timm_hdarts import use_backend
from timm_hdarts.backends.cpu import call_table, interpreter
from timm_hdarts.backends.runtime import targets

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="it requires the fork start method"),
    pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning"),
]
TIMEOUT_SECONDS = 60


def assert_child_succeeds(function):
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    child.join(TIMEOUT_SECONDS)
    exit_code = child.exitcode
    child.kill()
    assert exit_code == 0


@torch.no_grad()
def compute_features(model, images):
    with use_backend("fused", strict=True):
        return model.forward_features(images)


@pytest.mark.parametrize("batch_size", [1, 3], ids=["tasks", "batch"])
@pytest.mark.parametrize("thread_count", [1, 2])
def test_child_matches_its_parent(thread_count, batch_size):
    def check_features():
        torch.set_num_threads(thread_count)
        assert torch.equal(compute_features(model, images), expected)

    model, images = create_small_model().eval(), torch.randn(batch_size, 3, 8, 8)
    torch.set_num_threads(thread_count)
    expected = compute_features(model, images)
    assert_child_succeeds(check_features)


def test_child_runs_the_backward_pass_of_several_workers():
    def compute_grads():
        return torch.autograd.grad(loss, list(model.stem.parameters()), retain_graph=True)

    def check_grads():
        torch.testing.assert_close(compute_grads(), expected, rtol=0, atol=0)

    model = create_small_model()
    torch.set_num_threads(3)
    with use_backend("fused", strict=True):
        loss = model.forward_features(torch.randn(4, 3, 8, 8)).square().sum()
    expected = compute_grads()
    assert_child_succeeds(check_grads)


def test_parallel_pytorch_operator_finishes_in_a_child():
    def check_sum():
        assert torch.ones(2**20).sum() == 2**20

    torch.set_num_threads(2)
    compute_features(create_small_model().eval(), torch.randn(2, 3, 8, 8))
    assert_child_succeeds(check_sum)
    assert torch.get_num_threads() == 2


def test_data_loader_worker_runs_the_model():
    model, images = create_small_model().eval(), torch.randn(3, 3, 8, 8)
    torch.set_num_threads(2)
    expected = compute_features(model, images)
    loader = DataLoader(
        images,
        batch_size=2,
        num_workers=1,
        collate_fn=lambda batch: compute_features(model, torch.stack(batch)),
        timeout=TIMEOUT_SECONDS,
        multiprocessing_context="fork",
    )
    assert torch.equal(torch.cat(list(loader)), expected)


@pytest.mark.parametrize("module", [interpreter, call_table], ids=["running", "compiling"])
def test_child_inherits_no_lock_from_another_thread(module, monkeypatch):
    def hold_lock():
        with compiler_lock:
            is_holding.set()
            has_forked.wait(0.2)  # it times out if the fork waits for this thread
        return compile_kernels()

    def check_features():
        assert not compiler_lock.locked()
        monkeypatch.undo()
        assert torch.equal(compute_features(model, images), expected)

    model, images = create_small_model().eval(), torch.randn(2, 3, 8, 8)
    expected = compute_features(model, images)
    compile_kernels, compiler_lock = call_table.compile_kernels, threading.Lock()
    is_holding, has_forked = threading.Event(), threading.Event()
    monkeypatch.setattr(module, "compile_kernels", hold_lock)
    targets._load_cpu_kernels.cache_clear()
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(compute_features, model, images[:1])
        assert is_holding.wait(TIMEOUT_SECONDS)
        assert_child_succeeds(check_features)
        has_forked.set()
    assert torch.equal(future.result(), expected[:1])
