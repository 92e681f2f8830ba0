import csv
import json

import numpy as np
import pytest
import torch
import typer
from PIL import Image

from benchmarks.claims import compute_rounded_top1, evaluate_claims
from tests.helpers import TINY_SEARCH, read_metrics
from timm_hdarts import api


def test_claims_resume_and_summarize_searches(images, tmp_path):
    scale = TINY_SEARCH | {"seeds": 2, "epochs": 1, "training_epochs": 1, "img_size": 4, "limit": 24}
    with pytest.raises(typer.Exit):
        evaluate_claims(str(images), tmp_path, **scale, stop_after=0)
    assert [path.name for path in tmp_path.iterdir()] == ["shared-gamma0-seed0"]
    evaluate_claims(str(images), tmp_path, **scale)

    lines = (tmp_path / "claims.md").read_text().splitlines()[:-2]
    table = {title: cells for title, *cells in (map(str.strip, line[1:-1].split("|")) for line in lines)}
    ranking = csv.DictReader((tmp_path / "selection/results.csv").read_text().splitlines())
    trained_top1 = {row["name"]: float(row["top1_mean"]) for row in ranking}
    assert len(trained_top1) == 10
    for column, (sharing, gamma) in enumerate([("shared", 0), ("level", 0), ("level", 1), ("level", 10)]):
        assert table[""][column] == f"{sharing}, gamma {gamma}"
        runs = [tmp_path / f"{sharing}-gamma{gamma}-seed{seed}" for seed in range(2)]
        for seed, run in enumerate(runs):
            settings = json.loads((run / "settings.json").read_text())
            assert (settings["sharing"], settings["gamma"], settings["seed"]) == (sharing, gamma, seed)
        rows = [read_metrics(run)[-1] for run in runs]
        expected = {
            "Gap (points)": [row["val_top1"] - row["derived_top1"] for row in rows],
            "Skips, mid_normal": [row["skips"]["mid_normal"] for row in rows],
            "Skips, all normal cells": [sum(list(row["skips"].values())[::2]) for row in rows],
            "Trained top-1 (%)": [trained_top1[run.name] for run in runs],
            "Entropy": [row["entropy"] for row in rows],
        }
        for title, values in expected.items():
            printed = list(map(float, table[title][column].split(" ± ")))
            assert printed == pytest.approx([np.mean(values), np.std(values, ddof=1)], abs=0.0051)
    assert Image.open(tmp_path / "claims.png").format == "PNG"


def test_rounding_keeps_top_candidate_of_each_edge(images, tmp_path):
    settings = api.SearchSettings(**TINY_SEARCH | {"epochs": 8, "img_size": 4, "gamma": 100, "arch_lr": 3})
    run = api.RunOptions(device="cpu")
    last = api.search(images, tmp_path, settings, run).metrics[-1]
    assert last["entropy"] < 0.01  # so rounding changes next to nothing
    assert compute_rounded_top1(str(images), tmp_path, settings, run) == last["val_top1"] > 50

    state = torch.load(tmp_path / "checkpoint.pt", weights_only=True)
    state["modules"]["alphas.values"].zero_()[..., 0] = 1e-3  # `none` leads by a hair, and so nothing gets through
    torch.save(state, tmp_path / "checkpoint.pt")
    assert compute_rounded_top1(str(images), tmp_path, settings, run) == pytest.approx(100 / 3)
