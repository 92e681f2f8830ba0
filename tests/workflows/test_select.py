import collections
import csv
import json
import shutil

import numpy as np
import pytest
import torch
from torchvision.datasets import ImageFolder

from tests import runners
from tests.helpers import TINY_SEARCH, read_metrics, write_images
from timm_hdarts import InputError, api, load_genotype
from timm_hdarts.data.splits import DatasetSplits
from timm_hdarts.models.io import TRAINING_RECORD_NAME
from timm_hdarts.search.task import SearchTask
from timm_hdarts.training.classification import ClassificationTask
from timm_hdarts.training.distributed import DistributedContext
from timm_hdarts.workflows.candidates import load_candidates, sample_candidates
from timm_hdarts.workflows.ranking import Candidate, create_rows, format_verdict, rank_candidates
from timm_hdarts.workflows.select import plan_rounds
from timm_hdarts.workflows.selection_images import split_selection_images

SMALL_SPACE = {"nodes": 2, "ops": "skip_connect,dil_conv_3x3", "img_size": 6}


def split_images(data, sources, holdout=0.25):
    context = DistributedContext(torch.device("cpu"))
    return split_selection_images(DatasetSplits(data), load_candidates(sources), holdout, context)


def read_results(directory):
    return list(csv.DictReader((directory / "results.csv").read_text().splitlines()))


def test_seeds_search_select_resume_and_compare(images, tmp_path, monkeypatch):
    shutil.copytree(images, tmp_path / "data")
    (tmp_path / "data/test/red/000.png").write_text("reading a test image would fail")
    searched, scored, create_loader, validate = set(), set(), SearchTask._create_loader, ClassificationTask.validate
    monkeypatch.setattr(
        SearchTask, "_create_loader", lambda self, x, *y: (searched.update(x.indices), create_loader(self, x, *y))
    )
    monkeypatch.setattr(
        ClassificationTask,
        "validate",
        lambda self: (scored.update(self.data.validation.subset.indices), validate(self))[1],
    )
    settings = api.SearchSettings(**TINY_SEARCH | SMALL_SPACE | {"epochs": 4}, method="prune", holdout=0.3, seed=5)

    def search(name, **options):
        return api.search(tmp_path / "data", tmp_path / name, settings, api.RunOptions(**options), seeds=2, random=1)

    assert search("parts", stop_after=0).result is None
    outcome = search("whole")
    assert len(scored) > 5 and len(searched) > 20 and not scored & searched
    for name in ("seed-5", "seed-6"):
        shutil.copytree(tmp_path / "whole" / name, tmp_path / "parts" / name, dirs_exist_ok=True)
    for _ in range(6):
        assert search("parts", stop_after=0).result is None
    assert search("parts").metrics == outcome.metrics

    rows = read_results(tmp_path / "whole")
    assert {row["name"] for row in rows} == {"seed-5", "seed-6", "random-1"}
    assert [row["epochs"] for row in rows] == ["2", "2", "1"]
    winner = load_genotype(outcome.result)
    trials = [
        path.parent
        for path in (tmp_path / "whole/trials").glob("*-epochs-2-*/settings.json")
        if json.loads(path.read_text())["genotype"] == winner.to_dict()["cells"]
    ]
    accuracies = [read_metrics(trial)[-1]["val_top1"] for trial in trials]
    expected = [np.mean(accuracies), np.std(accuracies, ddof=1)]
    assert len(trials) == 2 and [float(rows[0][x]) for x in ("top1_mean", "top1_std")] == pytest.approx(
        expected, abs=1e-3
    )
    assert float(rows[0]["top1_mean"]) >= float(rows[1]["top1_mean"])
    assert f"{rows[0]['name']} ranks first" in (tmp_path / "whole/report.html").read_text()

    (row,) = api.compare(tmp_path / "whole")
    accuracies = [read_metrics(tmp_path / "whole" / name)[-1]["val_top1"] for name in ("seed-5", "seed-6")]
    assert [row[x] for x in ("seeds", "top1_mean", "top1_std")] == pytest.approx(
        [2, np.mean(accuracies), np.std(accuracies, ddof=1)], abs=1e-3
    )
    (row,) = api.compare(*trials)
    assert [row["params"], row["top1_mean"]] == [int(rows[0]["params"]), float(rows[0]["top1_mean"])]


def test_scored_images_avoid_searches_with_a_limit(images, tmp_path):
    training = DatasetSplits(images).load_training()[0]
    for name, limit in (("limited", 24), ("complete", None)):
        runners.run_command("prune", images, tmp_path / name, SMALL_SPACE | {"limit": limit, "epochs": 1})
    remaining, scored, warnings = split_images(images, [tmp_path / "limited", "hdarts"])
    assert not warnings and len(scored) == 12 and not np.isin(scored.indices, training.subsample(24).indices).any()
    assert sorted([*remaining.indices, *scored.indices]) == list(range(48))
    (warning,) = split_images(images, [tmp_path / "limited", tmp_path / "complete"]).warnings
    assert "none of the 48 training images are unseen" in warning and "complete saw scored images" in warning

    before = (tmp_path / "limited/genotype.json").read_bytes()
    for _ in range(2):
        with pytest.raises(InputError, match="no selection to resume"):
            api.select(images, ["snas"], tmp_path / "limited")
        (tmp_path / "limited/trials").mkdir(exist_ok=True)  # as a stopped `search --seeds` leaves it
    assert (tmp_path / "limited/genotype.json").read_bytes() == before
    rows = api.compare(tmp_path)
    assert ["limit=24" in row["settings"] for row in rows] == [False, True] and "gamma" not in rows[0]["settings"]


def test_scored_images_avoid_a_search_after_its_data_has_changed(tmp_path, monkeypatch):
    data = tmp_path / "data"
    write_images(data / "train", {"a": 16, "b": 16}, suffix="jpg")
    write_images(data / "test", {"a": 1, "b": 1}, seed=1)
    run = tmp_path / "search"
    runners.run_command("prune", data, run, SMALL_SPACE | {"epochs": 1})
    write_images(data / "train", {"a/added": 2}, seed=2)
    datasets_by_split = {split: ImageFolder(data / split) for split in ("train", "test")}
    assert split_images(data, [load_genotype(run)]).scored.indices.tolist() == [16, 17]  # through the cache

    monkeypatch.setenv("HDARTS_CACHE", str(tmp_path / "empty_cache"))
    assert split_images(datasets_by_split, [run / "genotype.json"]).scored.indices.tolist() == [16, 17]
    _, scored, (warning,) = split_images(data, [run], holdout=0.5)
    assert scored.indices.tolist() == [16, 17] and "from only 2 image(s)" in warning

    (run / TRAINING_RECORD_NAME).unlink()
    (warning,) = split_images(data, [run]).warnings
    assert "no record of their images" in warning
    shutil.rmtree(data / "train/a/added")
    (warning,) = split_images(data, [run]).warnings
    assert "none of the 32 training images are unseen" in warning
    (data / "train/a/000.jpg").write_bytes((data / "test/a/000.png").read_bytes())
    assert "no record of their images" in split_images(data, [run]).warnings[-1]


def test_names_stay_text(images, tmp_path):
    settings = api.SelectSettings(depth=5, channels=2, img_size=4, epochs=1, repeats=1)
    api.select(images, {"=1+1<b>": "snas"}, tmp_path, settings)
    assert read_results(tmp_path)[0]["name"] == "'=1+1<b>" and "1+1&lt;b&gt;" in (tmp_path / "report.html").read_text()
    assert load_genotype(tmp_path) == load_genotype("snas")


def test_random_genotypes_are_uniform():
    nodes = [cell.nodes[1] for x in sample_candidates(600, 0, None) for cell in x.genotype.cells.values()]
    operations = collections.Counter(edge.operation for node in nodes for edge in node)
    sources = collections.Counter(frozenset(edge.source for edge in node) for node in nodes)
    assert len(operations) == 7 and list(operations.values()) == pytest.approx([6000 / 7] * 7, rel=0.12)
    assert list(sources.values()) == pytest.approx([1000] * 3, rel=0.1)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ((1, 4, None), [(1, 4)]),
        ((2, 4, None), [(2, 4)]),
        ((4, 4, None), [(4, 2), (2, 4)]),
        ((12, 10, None), [(12, 1), (6, 2), (3, 5), (2, 10)]),
        ((100, 2, None), [(100, 1), (50, 2)]),
        ((12, 10, 1), [(12, 10)]),
    ],
)
def test_rounds_halve_candidates_and_double_epochs(arguments, expected):
    assert plan_rounds(*arguments) == expected


@pytest.mark.parametrize(
    ("accuracies", "image_count", "is_noise"),
    [([77.9, 78.1], 10_000, False), ([77.9, 78.1], 1000, True), ([76, 80], 10_000, True)],
)
def test_lead_is_compared_with_noise_of_seeds_and_images(accuracies, image_count, is_noise):
    genotype = load_genotype("snas")
    results = {"eliminated": (1, 1, [99, 99]), "second": (2, 2, accuracies), "first": (2, 2, [79.9, 80.1])}
    rows = create_rows(rank_candidates([Candidate(name, genotype, *x, image_count) for name, x in results.items()]))
    assert [row["name"] for row in rows] == ["first", "second", "eliminated"]
    assert format_verdict(rows).endswith("over second is within noise" if is_noise else "exceeds the noise")
