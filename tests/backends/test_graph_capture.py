"""When a CUDA graph is captured and discarded. tests/gpu checks what a replay computes."""

import gc
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from timm_hdarts.backends import cuda
from timm_hdarts.backends.cuda import graph_capture
from timm_hdarts.backends.runtime.cuda_graph import CudaGraphRunner, release_cuda_graphs, supports_cuda_graphs
from timm_hdarts.utils.garbage_collection import pause_garbage_collection


@pytest.fixture
def run_forward(monkeypatch):
    """Returns a function that runs one `InferenceGraph` on parameters, and lists what that call did."""
    graph, events = graph_capture.InferenceGraph(), []

    def capture_graph(*_):
        events.append("capture")
        return SimpleNamespace(replay=lambda inputs: events.append("replay"))

    def run(*parameters):
        events.clear()
        graph.run(lambda images: events.append("launch"), [torch.ones(1)], parameters)
        return events.copy()

    monkeypatch.setattr(graph_capture, "CapturedGraph", capture_graph)
    for name in ("Stream", "current_stream", "is_current_stream_capturing"):
        monkeypatch.setattr(torch.cuda, name, lambda: None)
    return run


def test_graph_survives_updates_in_place_but_not_a_new_address_or_stride(run_forward):
    weight = torch.ones(2, 2)
    for parameter in (weight, weight.T, weight.T.clone()):
        assert [run_forward(parameter) for _ in range(2)] == [["launch"], ["capture", "replay"]]
        assert run_forward(parameter.mul_(2)) == ["replay"]


def test_alternating_parameters_are_never_captured(run_forward):
    assert [run_forward(parameter) for parameter in [torch.ones(1), torch.ones(1)] * 2] == [["launch"]] * 4


def test_only_the_main_thread_replays(run_forward):
    weight = torch.ones(1)
    assert [run_forward(weight) for _ in range(3)][-1] == ["replay"]
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(run_forward, weight).result() == ["launch"]


@pytest.mark.parametrize(("value", "expected"), [("1", True), ("0", False)])
def test_graphs_of_several_processes_are_opt_in(value, expected, monkeypatch):
    monkeypatch.setattr(cuda, "supports_device", lambda device: True)
    monkeypatch.setenv("HDARTS_DISTRIBUTED_GRAPHS", value)
    assert supports_cuda_graphs(torch.device("cuda", 0), world_size=2) is expected


@pytest.fixture
def fake_cuda(monkeypatch):
    """Replaces PyTorch's capture API. `destructions` lists, for each destroyed graph, whether a capture was open."""
    state = SimpleNamespace(is_capturing=False, destructions=[])

    class FakeGraph:
        def replay(self):
            pass

        def __del__(self):
            state.destructions.append(state.is_capturing)

    @contextmanager
    def capture_graph(*_, **__):
        state.is_capturing = True
        try:
            yield
        finally:
            state.is_capturing = False

    monkeypatch.setattr(torch.cuda, "CUDAGraph", FakeGraph)
    monkeypatch.setattr(torch.cuda, "graph", capture_graph)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: state.is_capturing)
    monkeypatch.setattr(CudaGraphRunner, "_warm_up", lambda *_: None)
    for name in ("Stream", "current_stream", "graph_pool_handle"):
        monkeypatch.setattr(torch.cuda, name, lambda *_: None)
    return state


def capture_step(function):
    runner = CudaGraphRunner(lambda x: function() or x, [], torch.device("cpu"))
    for _ in range(2):
        runner(torch.ones(1))
    return runner


def capture_inference(function):
    graph = graph_capture.InferenceGraph()
    for _ in range(2):
        graph.run(lambda x: [(torch.cuda.is_current_stream_capturing() and function()) or x], [torch.ones(1)], [])
    return graph


@pytest.mark.parametrize("capture", [capture_step, capture_inference])
def test_automatic_collection_destroys_no_graph_during_a_capture(capture, fake_cuda):
    def create_garbage():
        cycle = [torch.cuda.CUDAGraph()]
        cycle.append(cycle)
        del cycle
        assert [[] for _ in range(2 * gc.get_threshold()[0])]  # enough allocations to start a collection

    owner = capture(create_garbage)
    assert gc.isenabled() and fake_cuda.destructions == []
    gc.collect(1)
    del owner
    assert fake_cuda.destructions == [False, False]


@pytest.mark.parametrize("capture", [capture_step, capture_inference])
def test_graph_that_is_released_during_a_capture_is_destroyed_after_it(capture, fake_cuda):
    finished_runs = [capture(lambda: None), capture(lambda: None)]
    finished_runs[0] = capture(lambda: finished_runs.__delitem__(1))
    assert fake_cuda.destructions == [False] * 2
    with torch.cuda.graph():  # a capture by other code
        finished_runs.clear()
    release_cuda_graphs()
    assert fake_cuda.destructions == [False] * 3


def test_collection_resumes_only_after_the_last_of_overlapping_pauses():
    first, second = pause_garbage_collection(), pause_garbage_collection()
    with pytest.raises(KeyError), second:
        first.__enter__()
        raise KeyError
    is_enabled_between = gc.isenabled()
    first.__exit__(None, None, None)
    assert (is_enabled_between, gc.isenabled()) == (False, True)
