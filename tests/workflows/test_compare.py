"""`compare` and resuming tell experiments apart by their loss and their network."""

import json
import shutil

import pytest
import timm

from tests import runners
from timm_hdarts import InputError, api

SETTINGS = {"nodes": 2, "ops": "skip_connect,max_pool_3x3", "img_size": 6, "epochs": 1}


def create_loss(weight):
    return lambda validation_loss, alphas, mixing: validation_loss + weight * alphas.logsumexp(-1).mean()


def run_search(images, directory, weight, seed=0, **options):
    settings = SETTINGS | {"architecture_loss": create_loss(weight), "seed": seed}
    return runners.run_command("search", images, directory, settings, **options)


def remove_loss_values(directory):
    """Leaves settings.json as the previous release wrote it."""
    settings = json.loads((directory / "settings.json").read_text())
    del settings["architecture_loss"]["values"]
    (directory / "settings.json").write_text(json.dumps(settings))


def test_closures_are_separate_experiments(images, tmp_path):
    for name, weight, seed in (("a", 0, 0), ("b", 0, 1), ("c", 10, 2)):
        run_search(images, tmp_path / name, weight, seed, stop_after=0)
    rows = api.compare(tmp_path)
    assert [row["seeds"] for row in rows] == [2, 1]
    assert "architecture_loss.values.weight=10" in rows[1]["settings"]
    with pytest.raises(InputError, match=r"values\.weight: stored=0, requested=10"):
        run_search(images, tmp_path / "a", 10)

    for name in "abc":
        remove_loss_values(tmp_path / name)
    assert [row["seeds"] for row in api.compare(tmp_path)] == [1, 1, 1]
    assert run_search(images, tmp_path / "a", 0).result


def test_seeds_share_a_loss_that_keeps_a_history(images, tmp_path, monkeypatch):
    history = []

    def compute_loss(validation_loss, alphas, mixing):
        history.append(validation_loss.item())
        return validation_loss

    monkeypatch.setattr("timm_hdarts.workflows.multi_seed.select", lambda *_: None)
    monkeypatch.setattr("timm_hdarts.search.task.SearchTask.write_report", lambda *_: None)
    settings = api.SearchSettings(**SETTINGS, depth=5, channels=2, architecture_loss=compute_loss)
    api.search(images, tmp_path, settings, seeds=2)
    assert history
    assert [row["seeds"] for row in api.compare(tmp_path)] == [2]


def test_model_arguments_are_counted_and_compared(trained_run_directory, tmp_path):
    for name in "ab":
        shutil.copytree(trained_run_directory, tmp_path / name)
    config = json.loads((tmp_path / "b/model/config.json").read_text())
    config["model_args"]["stem_channels"] = 20
    (tmp_path / "b/model/config.json").write_text(json.dumps(config))
    models = [timm.create_model(f"local-dir:{tmp_path / name / 'model'}") for name in "ab"]
    expected = [sum(parameter.numel() for parameter in model.parameters()) for model in models]
    assert [row["params"] for row in api.compare(tmp_path)] == expected


def test_unfinished_run_counts_its_stem_and_squeeze_excite(images, tmp_path):
    arguments = {"stem_channels": 20, "squeeze_excite": True}
    runners.run_command("train", images, tmp_path, arguments, stop_after=0)
    model = timm.create_model("darts_v2_cifar", depth=5, channels=4, num_classes=3, **arguments)
    assert api.compare(tmp_path)[0]["params"] == sum(parameter.numel() for parameter in model.parameters())
