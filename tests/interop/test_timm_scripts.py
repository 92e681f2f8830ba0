import csv
import json
import os
from pathlib import Path

import pytest

from tests.helpers import ROOT, run_python
from timm_hdarts import api

SCRIPTS = Path(os.environ.get("TIMM_SCRIPTS", "")).resolve()
pytestmark = pytest.mark.skipif(
    "TIMM_SCRIPTS" not in os.environ, reason="TIMM_SCRIPTS does not name a checkout of timm"
)
SMALL = ("--model-kwargs", "genotype=darts_v2", "depth=5", "channels=4", "--num-classes", 3, "--img-size", 32)


def run_script(script, *arguments, **options):
    return run_python("-m", "timm_hdarts", "run", SCRIPTS / script, *arguments, **options)


@pytest.mark.parametrize("config", ["cifar10", "imagenet"])
def test_train_resume_average_convert_and_validate(config, images, tmp_path):
    data = ("--data-dir", images, "--device", "cpu", "--workers", 1)
    train = ("-c", ROOT / f"configs/{config}.yaml", *data, *SMALL, "--val-split", "test", "-b", 8, "--lr", 0.02)
    train += ("--model-ema", "--output", tmp_path, "--experiment", "run")
    run_python(SCRIPTS / "train.py", *train, "--epochs", 3)
    run_script("train.py", *train, "--epochs", 8, "--resume", tmp_path / "run/last.pth.tar")
    rows = [row for row in csv.DictReader((tmp_path / "run/summary.csv").open()) if row["epoch"] != "epoch"]
    assert len(rows) == 8 and float(rows[-1]["train_loss"]) < float(rows[0]["train_loss"])

    run_script("avg_checkpoints.py", "--input", tmp_path / "run", "--output", tmp_path / "mean.pth", "--no-sort")
    assert api.convert(tmp_path / "mean.pth", tmp_path / "mean").depth == 5
    api.convert(tmp_path / "run/last.pth.tar", tmp_path / "model")
    output = run_script(
        "validate.py", *data, "--split", "test", "--model", f"local-dir:{tmp_path / 'model'}", "--pretrained"
    ).stdout
    assert json.loads(output.partition("--result")[2])["top1"] == pytest.approx(
        api.evaluate(tmp_path / "model", images).top1, abs=1e-3
    )
