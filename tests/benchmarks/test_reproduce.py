import json

import pytest
import torch
import typer
from safetensors.torch import load_file

from benchmarks import reproduce
from benchmarks.package_weights import package_weights
from tests.helpers import read_metrics
from timm_hdarts import api, load_genotype


def test_reproduce_resumes_and_trains_the_derived_genotype(images, tmp_path, monkeypatch):
    monkeypatch.setitem(reproduce.TINY_SCALE, "channels", 2)
    arguments = {"data": str(images), "out": tmp_path, "tiny": True, "precision": "fp32", "device": "cpu"}
    with pytest.raises(typer.Exit):
        reproduce.reproduce(**arguments, minutes=0)
    assert [path.name for path in tmp_path.iterdir()] == ["search"]
    monkeypatch.setattr(reproduce, "compute_epoch_count", lambda *_: 3)
    reproduce.reproduce(**arguments, minutes=10)
    monkeypatch.setattr(reproduce, "compute_epoch_count", lambda *_: 4)  # the stored plan takes precedence
    reproduce.reproduce(**arguments, minutes=10)

    settings = json.loads((tmp_path / "train/settings.json").read_text())
    assert (settings["recipe"], len(read_metrics(tmp_path / "train"))) == ("strong", 3)
    assert load_genotype(tmp_path / "genotype.json") == api.derive(tmp_path / "search", 600_000_000)
    assert settings["genotype"] == load_genotype(tmp_path / "genotype.json").to_dict()["cells"]


@pytest.mark.parametrize(("remaining_seconds", "expected"), [(1061, 100), (1059, 99), (40, 0)])
def test_epoch_count_fits_the_remaining_time(remaining_seconds, expected):
    assert reproduce.compute_epoch_count(remaining_seconds, epoch_seconds=10, fixed_seconds=30) == expected


def test_packaged_weights_are_fp16_and_record_their_own_accuracy(trained_run_directory, images, tmp_path):
    package_weights(trained_run_directory / "model", str(images / "test"), tmp_path / "packaged")
    actual, expected = (
        load_file(path / "model.safetensors") for path in (tmp_path / "packaged", trained_run_directory / "model")
    )
    assert (actual["stem.0.0.weight"].dtype, actual["stem.0.1.running_var"].dtype) == (torch.float16, torch.float32)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-6, check_dtype=False)
    evaluation = json.loads((tmp_path / "packaged/config.json").read_text())["evaluation"]
    assert evaluation["top1"] == api.evaluate(tmp_path / "packaged", images).top1
