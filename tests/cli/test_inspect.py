import json
import re
import shutil
import sys
from types import SimpleNamespace

import pytest
import timm
import torch

from tests.cli.test_cli import hdarts  # noqa: F401 - a fixture
from tests.genotype.test_genotype import DARTS, TEXT
from tests.helpers import PUBLISHED
from timm_hdarts import load_genotype
from timm_hdarts.backends.dispatch import get_backend
from timm_hdarts.genotype.loading import load_builtin_genotypes
from timm_hdarts.models import latency
from timm_hdarts.models.io import save_model
from timm_hdarts.workflows import inspection
from timm_hdarts.workflows.inspection import inspect

# ruff: noqa: F811 - the tests take the imported fixture


@pytest.fixture(autouse=True)
def _minimize_timed_calls(monkeypatch):
    monkeypatch.setattr(latency, "MIN_TIMED_SECONDS", 0)


@pytest.mark.parametrize("name", ["darts_v2", "hdarts_quick", "nasnet_a"])
def test_darts_output_loads_back(name, hdarts):
    code, output, _ = hdarts("inspect", name, "--darts")
    assert code == 0 and load_genotype(output) == load_genotype(name)


def test_selector_and_node_with_one_edge(hdarts, tmp_path):
    sparse_text = TEXT.replace("sep_conv_3x3", "none", 1)
    (tmp_path / "resnet18.py").write_text(f"SPARSE = {sparse_text}\nDENSE = {TEXT}")
    code, output, _ = hdarts("inspect", "resnet18.py:SPARSE")
    assert code == 0 and "  2 = sep_conv_3x3(1)\n" in output


def test_run_directory_reports_its_own_model(hdarts, tmp_path):
    model = timm.create_model("hdarts_cifar", genotype=DARTS, depth=5, channels=4, num_classes=3)
    save_model(model, tmp_path / "run/model", {"input_size": (3, 12, 12)})
    (tmp_path / "run/genotype.json").write_text(DARTS.to_json())
    code, output, _ = hdarts("inspect", "run", "--json", "--device", "cpu")
    result = json.loads(output)
    assert code == 0 and result["input_size"] == [3, 12, 12] and load_genotype(result["genotype"]) == DARTS
    assert result["params"] == sum(parameter.numel() for parameter in model.parameters())
    assert result["latency"]["median_ms"] > 0
    assert (result["latency"]["device"], result["latency"]["runtime"]) == ("cpu", "ONNX Runtime")
    shutil.rmtree(tmp_path / "run/model")
    assert inspect(tmp_path / "run") == inspect("darts_v2")


def test_timm_model_matches_published_counts(hdarts):
    code, output, _ = hdarts("inspect", "mobilenetv3_small_100")
    assert code == 0 and "3 x 224 x 224" in output and "2.54M parameters, 56.5M mult-adds" in output
    assert " ms for one image in ONNX Runtime" in output


def test_latency_without_onnx_runtime_is_not_that_of_fused_kernels(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    monkeypatch.setattr(inspection, "measure_latency", lambda *arguments: (arguments[-1], get_backend()))
    assert inspect("test_resnet", 32, "cpu").latency == ("eager PyTorch", "portable")


@pytest.mark.parametrize("name", [f"{name}_imagenet" for name in load_builtin_genotypes()])
def test_check_of_builtin_mobile_models(name, hdarts):
    code, output, _ = hdarts("inspect", name, "--check", "--json")
    assert code == (1 if name == "nasnet_a_imagenet" else 0)  # NASNet-A's cells have 604.0M in DARTS's network
    if published := PUBLISHED.get(name.removesuffix("_imagenet")):
        assert json.loads(output)["mult_adds"] == published["imagenet"]["mult_adds"]


def test_check_counts_attention_and_a_genotypes_imagenet_network(hdarts):
    code, output, _ = hdarts("inspect", "test_vit", "--check", "--img-size", "32")
    assert code == 0 and f"{inspect('test_vit', 32, latency=False).complexity.mult_adds:,} mult-adds, within" in output
    assert hdarts("inspect", "nasnet_a", "--check")[:2] == (
        1,
        "fvcore counts 604,031,616 mult-adds, over the 600M budget\n",
    )


def test_img_size_rebuilds_fixed_size_model():
    default, small = (inspect("test_vit", img_size, latency=False) for img_size in (None, 32))
    assert small.input_size == (3, 32, 32) and small.complexity.mult_adds < default.complexity.mult_adds / 10


def test_latency_is_median_without_warmup(monkeypatch):
    clock = SimpleNamespace(seconds=0.0, perf_counter=lambda: clock.seconds)
    durations = iter([9, 9, 9, 0.004, 0.001, 0.5, 0.002, 0.003])
    monkeypatch.setattr(latency, "time", clock)
    model = torch.nn.Identity()
    model.register_forward_hook(lambda *_: setattr(clock, "seconds", clock.seconds + next(durations)))
    assert latency.measure_latency(model, (1, 1, 1), torch.device("cpu"), "test").median_ms == pytest.approx(3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("resnet81", "nor a timm model.*nor a genotype file.*darts_v2"),
        (".", "Has the run finished"),
        ("test_resnet --darts", "has no genotype"),
        ("darts_v2 --img-size 32", "not to a genotype"),
        ("darts_v2 --darts --json", "only one"),
        ("test_resnet --img-size 0", "img_size must be"),
        ("test_vit --img-size 3", "cannot run on an input of size"),
    ],
)
def test_invalid_arguments(arguments, message, hdarts):
    code, _, error = hdarts("inspect", *arguments.split())
    assert code == 2 and re.search(message, error)
