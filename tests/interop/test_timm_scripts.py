"""The commands of docs/timm.md, on timm's unmodified scripts."""

import csv
import json
import logging
import os
import shutil
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from tests.helpers import ROOT, run_python
from timm_hdarts import api
from timm_hdarts_cli import app

SCRIPTS = Path(os.environ.get("TIMM_SCRIPTS", "")).resolve()
pytestmark = pytest.mark.skipif(
    "TIMM_SCRIPTS" not in os.environ, reason="TIMM_SCRIPTS does not name a checkout of timm"
)
SMALL = ("--model-kwargs", "genotype=darts_v2", "depth=5", "channels=4", "--num-classes", 3, "--img-size", 32)
CPU = ("--device", "cpu", "--workers", 0)


def run_script(script, *arguments):
    """For tests/gpu, whose runs change the process's CUDA settings."""
    return run_python("-m", "timm_hdarts", "run", SCRIPTS / script, *arguments)


@pytest.fixture
def run_in_process(monkeypatch):
    """Calls `hdarts run` in this process, which saves importing PyTorch, and restores the state that it changes."""
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setattr(sys, "path", list(sys.path))
    level = logging.root.level

    def call(script, *arguments):
        with monkeypatch.context() as patch:
            patch.setattr(logging.root, "handlers", [])
            result = CliRunner().invoke(app, ["run", *map(str, (SCRIPTS / script, *arguments))], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    yield call
    logging.root.setLevel(level)


def create_training_arguments(config, images, directory):
    """The held-out splits are unreadable, so the run fails if a config lets train.py validate on one."""
    shutil.copytree(images / "train", directory / "data/train")
    for split in ("test", "val"):
        (directory / "data" / split / "red").mkdir(parents=True)
        (directory / "data" / split / "red/000.png").write_text("not an image")
    data = ("-c", ROOT / f"configs/{config}.yaml", "--data-dir", directory / "data", *CPU)
    return (*data, *SMALL, "-b", 8, "--lr", 0.02, "--model-ema", "--output", directory, "--experiment", "run")


def read_training_losses(directory):
    rows = csv.DictReader((directory / "summary.csv").read_text().splitlines())
    return [float(row["train_loss"]) for row in rows if row["epoch"] != "epoch"]


def test_train_finds_the_models_through_the_config(images, tmp_path):
    arguments = create_training_arguments("imagenet", images, tmp_path)
    run_python(SCRIPTS / "train.py", *arguments, "--epochs", 1, HDARTS_BACKEND="portable")
    assert api.convert(tmp_path / "run/last.pth.tar", tmp_path / "model").stem_kind == "imagenet"


def test_train_resume_average_convert_and_validate(run_in_process, images, tmp_path):
    arguments = create_training_arguments("cifar10", images, tmp_path)
    run_in_process("train.py", *arguments, "--epochs", 2)
    run_in_process("train.py", *arguments, "--epochs", 5, "--resume", tmp_path / "run/last.pth.tar")
    losses = read_training_losses(tmp_path / "run")
    assert len(losses) == 5
    assert losses[-1] < losses[0]

    run_in_process("avg_checkpoints.py", "--input", tmp_path / "run", "--output", tmp_path / "mean.pth", "--no-sort")
    assert api.convert(tmp_path / "mean.pth", tmp_path / "mean").depth == 5
    api.convert(tmp_path / "run/last.pth.tar", tmp_path / "model")
    model = ("--model", f"local-dir:{tmp_path / 'model'}", "--pretrained")
    output = run_in_process("validate.py", *model, "--data-dir", images, "--split", "test", *CPU)
    expected = api.evaluate(tmp_path / "model", images).top1
    assert json.loads(output.partition("--result")[2])["top1"] == pytest.approx(expected, abs=1e-3)
