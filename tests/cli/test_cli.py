import json
import os
import shlex
import sys

import pytest
import torch
from PIL import Image

from tests.helpers import PUBLISHED, write_images
from timm_hdarts import load_genotype
from timm_hdarts.search import task
from timm_hdarts_cli import main
from timm_hdarts_cli.options import parse_duration


@pytest.fixture
def hdarts(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["hdarts", *map(str, arguments)])
        monkeypatch.setattr(sys, "path", list(sys.path))
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, *capsys.readouterr()

    return call


def find_suggested_command(output, command):
    return next(shlex.split(line)[1:] for line in output.splitlines() if line.startswith(f"  hdarts {command}"))


def test_demo(hdarts):
    code, output, log = hdarts("demo", "--device", "cpu")
    assert code == 0 and "\x1b" not in log and "\r" not in log
    accuracy = json.loads(hdarts("eval", "runs/demo/train/model", "runs/demo/digits", "--json")[1])
    assert accuracy["images"] == 359 and accuracy["top1"] >= 95 and f"{accuracy['top1']:.2f}%" in output


def test_inspect(hdarts, tmp_path):
    code, output, _ = hdarts("inspect", "darts_v2", "--json", "--draw", "cells.PNG")
    assert code == 0 and json.loads(output)["imagenet"] == PUBLISHED["darts_v2"]["imagenet"]
    assert Image.open(tmp_path / "cells.PNG").format == "PNG"
    code, output, _ = hdarts("inspect", "nasnet_a", "--draw", "cells.svg")
    assert code == 1 and "604.0M mult-adds, over the 600M budget" in output
    assert "sep_conv_7x7" in (tmp_path / "cells.svg").read_text()


def test_search_over_budget_suggests_working_commands(hdarts, images, monkeypatch):
    class Expensive(task.Alphas):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.values.data[..., 5] = 5 + torch.rand(5, 14)

    monkeypatch.setattr(task, "Alphas", Expensive)
    size_arguments = ("--depth", 5, "--channels", 2, "--epochs", 1, "--batch-size", 8)
    search = ("search", images, "--out", "my run; $x", *size_arguments)
    assert hdarts(*search, "--stop-after", "0s")[:2] == (
        0,
        "Stopped and saved. Run the same command again to continue.\n",
    )
    code, output, _ = hdarts(*search)
    assert code == 0 and "over the 600M budget" in output
    assert "within the 600M budget" in hdarts(*find_suggested_command(output, "derive"))[1]
    assert load_genotype("my run; $x/genotype-600M.json").provenance["budget"]["max_mult_adds"] == 600_000_000
    assert "The last model scores" in hdarts(*find_suggested_command(output, "train"), *size_arguments)[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("inspect nothing.json", "cannot read the genotype"),
        ("inspect darts_v2 --draw cells.gif", ".svg or .png"),
        ("derive .", "after its first epoch"),
        ("search nowhere --out run", "not a directory"),
        ("search DATA --out run --gamma nan", "gamma must be"),
        ("search DATA --out run --depth 3", "depth must be"),
        ("search DATA --out run --ops sep_conv_3x3,conv3", "unknown operation 'conv3'"),
        ("search DATA --out run --ops none", "other than none"),
        ("search DATA --out run --ops skip_connect,skip_connect", "twice"),
        ("search DATA --out run --nodes 9", "nodes must be"),
        ("search DATA --out run --method random", "paper, prune"),
        ("search DATA --out run --random 2", "needs --seeds"),
        ("search DATA --out run --seeds 0", "seeds must be"),
        ("search DATA --out run --holdout 1", "holdout must"),
        ("search DATA --out run --max-params 1k", "The minimum is"),
        ("search DATA --out run --seeds 2 --max-params 1k", "The minimum is"),
        ("search nowhere --out run --seeds 2", "not a directory"),
        ("search DATA --out run --target-depth 8", "only to a budget"),
        ("search DATA --out run --max-params 1M --target-depth 0", "depth must be"),
        ("select DATA --out run", "nothing to select"),
        ("select DATA nothing.json --out run", "cannot read the genotype"),
        ("select DATA snas --out run --depth 3", "depth must be"),
        ("compare .", "not a run directory"),
        ("search DATA --out run --preset slow", "paper, quick"),
        ("search DATA --out run --device tpu", "cannot use the device"),
        ("search DATA --out run --stop-after soon", "such as 90s"),
        ("train hdarts_cifar DATA --out run --channels 5", "must be even"),
        ("train hdarts_cifar DATA --out run --epochs 0", "epochs must be"),
        ("train hdarts_imagenet DATA --out run --pretrained", "no pretrained weights"),
        ("train resnet18 DATA --out run --genotype snas", "genotype"),
        ("train nothing DATA --out run", "neither a model directory"),
        ("eval . DATA", "no config.json"),
        ("export hdarts_imagenet m.txt", "end in .onnx"),
    ],
)
def test_bad_input_prints_message_and_writes_nothing(hdarts, images, tmp_path, arguments, message):
    code, _, error = hdarts(*(images if word == "DATA" else word for word in arguments.split()))
    assert code == 2 and message in error
    assert not list(tmp_path.iterdir())


def test_run_forwards_arguments(hdarts, tmp_path):
    (tmp_path / "script.py").write_text(
        "import sys, timm\nprint(__name__, timm.is_model('snas_cifar'), sys.argv[1:])\nsys.exit(7)"
    )
    assert hdarts("run", "script.py", "--help", "-b", "4")[:2] == (7, "__main__ True ['--help', '-b', '4']\n")


def test_parse_duration():
    assert [parse_duration(text) for text in ("90", "90s", "9m", "9 min", "1h30m", "1.5H")] == [
        90,
        90,
        540,
        540,
        5400,
        5400,
    ]


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_output_never_replaces_pipe_or_device(hdarts, tmp_path):
    os.mkfifo(tmp_path / "cells.svg")
    code, _, error = hdarts("inspect", "darts_v2", "--draw", "cells.svg")
    assert code == 2 and "not a regular file" in error
    assert (tmp_path / "cells.svg").is_fifo()


@pytest.mark.parametrize(
    ("size", "model", "size_arguments"),
    [
        (48, "hdarts_cifar", ["--img-size", "48"]),
        (96, "hdarts_imagenet", ["--img-size", "96"]),
        (300, "hdarts_imagenet", []),
    ],
)
def test_suggested_network_suits_image_size(hdarts, size, model, size_arguments, tmp_path):
    write_images(tmp_path / "data", {"a": 4, "b": 4}, size=(size, size + 9), suffix="jpg")
    output = hdarts("search", "data", "--out", "run", "--depth", 5, "--channels", 2, "--epochs", 1, "--img-size", 4)[1]
    command = find_suggested_command(output, "train")
    assert (command[1], command[7:-2]) == (model, size_arguments)
