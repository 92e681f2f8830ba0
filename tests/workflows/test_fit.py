import json
import math
import shutil
from types import SimpleNamespace

import pytest
import torch

from tests.helpers import assert_same_run, read_metrics
from tests.training.test_distillation import write_teacher
from timm_hdarts import api
from timm_hdarts.errors import InputError
from timm_hdarts.interop import onnx
from timm_hdarts.models.io import load_model
from timm_hdarts.training import timed_classification
from timm_hdarts.workflows import fit as fit_module
from timm_hdarts.workflows import fit_timing
from timm_hdarts.workflows.fit import FitSettings, fit


def test_fit_resumes_keeps_the_budget_and_exports_later(images, tmp_path, monkeypatch, caplog):
    settings = FitSettings(max_params=6000, epochs=2)
    monkeypatch.setattr("timm_hdarts.workflows.fit_plan.MIN_SEARCH_STEPS", 2)
    assert fit(images, tmp_path, settings, api.RunOptions(stop_after=0)).result is None
    with pytest.raises(InputError, match="max_params: stored=6000, requested=7000"):
        fit(images, tmp_path, FitSettings(max_params=7000, epochs=2))
    with monkeypatch.context() as patch:
        patch.setattr(onnx, "find_spec", lambda name: None)
        outcome = fit(images, tmp_path, settings)
    assert "onnx extra" in caplog.text and not (tmp_path / "model.onnx").exists()
    model = load_model(outcome.result)
    param_count = sum(parameter.numel() for parameter in model.parameters())
    assert outcome.result == tmp_path / "model" and param_count <= 6000
    assert model.genotype == api.derive(tmp_path / "search") and outcome.metrics[-1]["val_images"] == 13
    report = (tmp_path / "report.html").read_text()
    assert f"<td>{param_count:,}</td><td>6,000</td>" in report and "<h1>hdarts fit</h1>" in report
    assert fit(images, tmp_path, settings).metrics == outcome.metrics and (tmp_path / "model.onnx").exists()

    for name in ("train", "model", "search"):  # a new model must not appear beside the old outputs
        shutil.rmtree(tmp_path / name)
        with pytest.raises(InputError, match=r"model\.onnx, report\.html but not the finished training run"):
            fit(images, tmp_path, settings)


def test_resumed_run_ends_at_the_deadline_of_a_simulated_clock(images, tmp_path, monkeypatch):
    """Each training step takes 1 s of the simulated clock, although the plan expects 0.1 s."""
    clock = SimpleNamespace(now=0.0)

    def advance_clock():
        clock.now += 1
        return clock.now

    monkeypatch.setattr(fit_module, "monotonic", lambda: clock.now)
    monkeypatch.setattr(timed_classification, "time", SimpleNamespace(monotonic=advance_clock))
    monkeypatch.setattr(fit_timing, "measure_step_seconds", lambda *_: 0.1)
    monkeypatch.setattr("timm_hdarts.workflows.fit_plan.SEARCH_FRACTION", 0)
    settings = FitSettings(max_params=6000, time=fit_module.EXPORT_SECONDS + 11)
    assert fit(images, tmp_path, settings, api.RunOptions(stop_after=0)).result is None
    clock.now += 1000  # the time between two calls does not count
    outcome = fit(images, tmp_path, settings)
    assert [row["steps"] for row in read_metrics(tmp_path / "train")] == [2, 2, 2, 2, 1]
    assert json.loads((outcome.result / "config.json").read_text())["evaluation"]["epochs"] == 5


def test_run_resumes_exactly_from_a_checkpoint_of_an_earlier_epoch(images, tmp_path, monkeypatch):
    monkeypatch.setattr(timed_classification.TimedClassificationTask, "min_checkpoint_interval", math.inf)
    monkeypatch.setattr(onnx, "find_spec", lambda name: None)
    monkeypatch.setattr("timm_hdarts.workflows.fit_plan.MAX_SEARCH_STEPS", 0)
    settings, on_epoch_end = FitSettings(max_params=6000, epochs=3), fit_module._FitTask.on_epoch_end

    def abort_after_second_epoch(task, directory, metrics):
        on_epoch_end(task, directory, metrics)
        if len(metrics) == 2:
            raise KeyboardInterrupt

    fit(images, tmp_path / "whole", settings)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(fit_module._FitTask, "on_epoch_end", abort_after_second_epoch)
        fit(images, tmp_path / "parts", settings)
    assert torch.load(tmp_path / "parts/train/checkpoint.pt", weights_only=True)["epoch"] == 1
    fit(images, tmp_path / "parts", settings)
    assert_same_run(tmp_path / "parts/train", tmp_path / "whole/train")


@pytest.fixture
def forbid_work(monkeypatch):
    def fail(*_):
        pytest.fail("the work began")

    return lambda: monkeypatch.setattr(fit_module, "Trainer", fail)


def test_changed_inputs_are_refused_before_the_search_resumes(images, tmp_path, forbid_work):
    data = shutil.copytree(images, tmp_path / "data")
    settings = FitSettings(max_params=6000, epochs=2, teacher=write_teacher(tmp_path / "teacher", ["cat", "dog"]))
    fit(data, tmp_path / "run", settings, api.RunOptions(stop_after=0))
    plan = (tmp_path / "run/plan.json").read_text()
    forbid_work()
    (data / "test/red/000.png").unlink()
    with pytest.raises(InputError, match=r"data\.validation\.images: stored=13, requested=12"):
        fit(data, tmp_path / "run", settings)
    shutil.rmtree(settings.teacher)
    write_teacher(settings.teacher, ["cat", "dog"], seed=1)
    with pytest.raises(InputError, match=r"teacher\.digest"):
        fit(images, tmp_path / "run", settings)
    assert (tmp_path / "run/plan.json").read_text() == plan  # a refused call uses none of the time budget


def test_unreadable_validation_image_is_found_before_the_search(images, tmp_path, forbid_work):
    data = shutil.copytree(images, tmp_path / "data")
    (data / "test/red/000.png").write_text("not an image")
    forbid_work()
    with pytest.raises(InputError, match=r"000\.png"):
        fit(data, tmp_path / "run", FitSettings(max_params=6000, epochs=2))
