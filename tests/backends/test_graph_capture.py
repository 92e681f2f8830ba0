"""When a CUDA graph is captured and discarded. tests/gpu checks what a replay computes."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from timm_hdarts.backends import cuda
from timm_hdarts.backends.cuda import graph_capture
from timm_hdarts.backends.runtime.cuda_graph import supports_cuda_graphs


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
