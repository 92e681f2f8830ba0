"""A user's own search space, architecture loss, recipe and holdout."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests import runners
from timm_hdarts import InputError, api, load_genotype
from timm_hdarts.data.splits import DatasetSplits
from timm_hdarts.search.holdout import select_search_images

SMALL_SPACE = {"nodes": 3, "ops": ["avg_pool_3x3", "sep_conv_7x7", "none"], "img_size": 6, "epochs": 1}


def prefer_pooling(validation_loss, alphas, mixing):
    return validation_loss - 100 * mixing[..., 0].sum()


def prefer_convolution(validation_loss, alphas, mixing):
    return validation_loss - 100 * alphas[..., 1].sum()


def test_architecture_loss_decides_genotype_and_is_recorded(images, tmp_path):
    for loss, expected in ((prefer_pooling, "avg_pool_3x3"), (prefer_convolution, "sep_conv_7x7")):
        directory = tmp_path / expected
        genotype = load_genotype(
            runners.run_command("search", images, directory, SMALL_SPACE | {"architecture_loss": loss}).result
        )
        assert [cell.count(expected) for cell in genotype.cells.values()] == [6] * 5
        assert genotype.provenance["settings"]["architecture_loss"]["name"] == loss.__name__
        assert api.derive(directory / "alphas.json") == genotype
    with pytest.raises(InputError, match=r"architecture_loss\.name: stored=\"prefer_convolution\""):
        runners.run_command("search", images, directory, SMALL_SPACE | {"architecture_loss": prefer_pooling})
    with pytest.raises(InputError, match="tensor of one element"):
        runners.run_command("search", images, tmp_path / "bad", SMALL_SPACE | {"architecture_loss": lambda *x: x[1]})


def test_recipe_trains_weights_and_is_recorded(images, tmp_path):
    recipe = replace(api.RECIPES["fast"], epochs=1, cutout=0.5, resized_crop=True)
    settings = SMALL_SPACE | {"epochs": None, "recipe": recipe}
    assert len(runners.run_command("prune", images, tmp_path, settings).metrics) == 1
    stored = json.loads((tmp_path / "settings.json").read_text())
    assert (stored["lr"], stored["recipe"]["cutout"], stored["recipe"]["batch_size"]) == (0.1, 0.5, 8)
    assert "averages" in torch.load(tmp_path / "checkpoint.pt", weights_only=True)["optimizers"][1][0]  # Muon's state
    with pytest.raises(InputError, match=r"recipe\.cutout: stored=0\.5"):
        runners.run_command("prune", images, tmp_path, settings | {"recipe": replace(recipe, cutout=0)})
    for fields, message in (
        ({"recipe": api.RECIPES["cifar"]}, "auxiliary"),
        ({"recipe": api.RECIPES["compact"]}, "affine"),
        ({"recipe": replace(api.SEARCH_RECIPE, optimizer="relative_adamw")}, "optimizer='sgd'"),
        ({"recipe": recipe, "order": 2}, "muon"),
    ):
        with pytest.raises(InputError, match=message):
            api.SearchSettings(**fields)


def test_search_holdout_is_nested_and_apart_from_training_holdout(images):
    dataset = DatasetSplits(images)
    training = dataset.load_training()[0]
    small, large = (np.setdiff1d(training.indices, select_search_images(dataset, x, None).indices) for x in (0.1, 0.3))
    assert set() < set(small) < set(large)
    assert not np.isin(large, dataset.load_training(0.3)[1].indices).any()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"nodes": 4}, "shape"),
        ({"nodes": "3"}, "nodes must be"),
        ({"candidates": ["none", "conv", "skip_connect"]}, "unknown operation"),
        ({"removal_steps": dict.fromkeys(load_genotype("snas").cells, [[1] * 3] * 9)}, "fewer than two"),
        ({"provenance": {"budget": {"max_params": 1, "size": 2}}}, "size"),
    ],
)
def test_damaged_alphas_file_is_refused(changes, message, tmp_path):
    alphas = dict.fromkeys(load_genotype("snas").cells, [[0, 1, 2]] * 9)
    content = {"format": 1, "candidates": SMALL_SPACE["ops"], "nodes": 3, "alphas": alphas}
    (tmp_path / "alphas.json").write_text(json.dumps(content))
    assert api.derive(tmp_path).cells["low_normal"].count("sep_conv_7x7") == 6
    (tmp_path / "alphas.json").write_text(json.dumps(content | changes))
    with pytest.raises(InputError, match=f"not a search's alphas file.*{message}"):
        api.derive(tmp_path)
