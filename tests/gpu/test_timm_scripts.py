import csv
import json

import pytest

from tests.gpu.helpers import requires_cuda
from tests.helpers import ROOT
from tests.interop import test_timm_scripts as scripts
from timm_hdarts import api

pytestmark = [requires_cuda, scripts.pytestmark]


@pytest.mark.parametrize("flags", [(), ("--amp", "--channels-last"), ("--amp", "--amp-dtype", "bfloat16")])
def test_train_and_validate_use_the_fused_kernels(flags, images, tmp_path):
    common = ("--data-dir", images, "--device", "cuda", "--workers", 1, *flags)
    train = ("-c", ROOT / "configs/cifar10.yaml", *scripts.SMALL, "--val-split", "test", "-b", 8, "--epochs", 12)
    training = scripts.run_script("train.py", *train, *common, "--model-ema", "--output", tmp_path, "--experiment", "a")
    rows = list(csv.DictReader((tmp_path / "a/summary.csv").open()))
    assert float(rows[-1]["train_loss"]) < float(rows[0]["train_loss"])

    api.convert(tmp_path / "a/last.pth.tar", tmp_path / "model")
    model = ("--model", f"local-dir:{tmp_path / 'model'}", "--pretrained")
    validation = scripts.run_script("validate.py", *common, *model, "--split", "test", "-b", 4)
    expected = api.evaluate(tmp_path / "model", images, options=api.RunOptions(device="cpu")).top1
    assert json.loads(validation.stdout.partition("--result")[2])["top1"] == pytest.approx(expected, abs=1e-3)
    assert "Falling back" not in training.stderr + validation.stderr
