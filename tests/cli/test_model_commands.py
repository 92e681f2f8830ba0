import csv
import io
import json
import os
import shutil
from pathlib import Path

import pytest
import timm

from tests.cli.test_cli import hdarts  # noqa: F401
from timm_hdarts.models.io import save_model

# ruff: noqa: F811 - the tests take the imported fixture


def test_eval_prints_text_and_json(hdarts, trained_run_directory, images):
    shutil.copytree(images / "test", "data")
    shutil.move("data/red/000.png", "data/green/wrong.png")
    code, output, _ = hdarts("eval", trained_run_directory, "data", "--report", "r.html")
    lines = output.splitlines()
    assert code == 0 and lines[0] == "top-1 92.31%, top-5 100.00% on the dataset images (13)"
    assert "66.69% to 98.63%" in lines[1] and lines[4].split() == ["green", "5", "80.0%", "red", "(1)"]
    assert "green/wrong.png" in Path("r.html").read_text()
    result = json.loads(hdarts("eval", trained_run_directory, "data", "--json")[1])
    assert result["confusion_matrix"] == [[5, 0, 0], [0, 4, 1], [0, 0, 3]]
    assert result["top1_interval"] == pytest.approx([66.69, 98.63], abs=0.01)
    per_class = [(entry["name"], entry["top1"], entry["precision"]) for entry in result["per_class"]]
    assert per_class == [("blue", 100, 100), ("green", 80, 100), ("red", 100, 75)]


def test_predict_reports_unreadable_paths_and_labels_the_rest(hdarts, trained_run_directory, images, caplog):
    shutil.copytree(images / "test/red", "data")
    Path("data/001.png").write_bytes(Path("data/001.png").read_bytes()[:100])
    Path("empty").mkdir()
    code, output, _ = hdarts("predict", trained_run_directory, "missing.png", "data/", "empty")
    rows = [(row["path"], row["label"]) for row in csv.DictReader(io.StringIO(output))]
    assert code == 1 and rows == [(f"data/00{index}.png", "red") for index in (0, 2, 3)]
    assert all(f"skipped {path}: " in caplog.text for path in ("missing.png", "data/001.png", "empty"))


def test_predict_writes_names_as_text(hdarts, images):
    network = timm.create_model("test_resnet", num_classes=3)
    save_model(network, Path("model"), {"input_size": (3, 12, 12)}, ["=1+1", "007", "é"])
    names = ["=cmd.png", 'a,"b"\n.png', "c\r=1.png", os.fsdecode(b"\xff.png")]
    for name in names:
        shutil.copy(images / "test/red/000.png", name)
    assert hdarts("predict", "model", *names, "--top-k", 5, "--out", "out/p.csv")[:2] == (0, "")
    with Path("out/p.csv").open(newline="", encoding="utf-8", errors="surrogateescape") as file:
        header, *rows = csv.reader(file)
    assert header == ["path", "label", "probability"] and [row[0] for row in rows[::3]] == ["'=cmd.png", *names[1:]]
    assert {row[1] for row in rows} == {"'=1+1", "'007", "é"}
    probabilities = [float(row[2]) for row in rows[:3]]
    assert probabilities == sorted(probabilities, reverse=True) and sum(probabilities) == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("predict missing.png --out p.csv", "none of the paths"),
        ("predict . --top-k 0", "top_k must be"),
        ("predict . --out photo.png", "must end in .csv"),
        ("export m.onnx --limit 10", "need --int8"),
        ("export m.onnx --int8 missing", "missing is not a"),
    ],
)
def test_bad_input_writes_nothing(hdarts, trained_run_directory, arguments, message):
    command, *rest = arguments.split()
    code, output, log = hdarts(command, trained_run_directory, *rest)
    assert (code, output) == (2, "") and message in log and not list(Path().iterdir())
