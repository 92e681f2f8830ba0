import json
from dataclasses import replace

import pytest
import timm
import torch
from timm.layers import DropPath

from tests import runners
from tests.helpers import assert_same_run
from timm_hdarts import api
from timm_hdarts.errors import InputError
from timm_hdarts.training.distributed import DistributedContext
from timm_hdarts.training.recipes import RECIPES
from timm_hdarts.training.schema import deserialize_recipe
from timm_hdarts.training.step import TrainingStep

CPU = DistributedContext(torch.device("cpu"))


def read_settings(directory):
    return json.loads((directory / "settings.json").read_text())


def test_custom_recipe_is_recorded_and_checked_on_resume(images, tmp_path):
    recipe = replace(RECIPES["fast"], epochs=2, batch_size=8, cutout=0.25)
    runners.run_command("train", images, tmp_path, {"recipe": recipe}, stop_after=0)
    assert read_settings(tmp_path)["recipe"] == "custom" and deserialize_recipe(read_settings(tmp_path)) == recipe
    with pytest.raises(InputError, match=r"cutout: stored=0.25, requested=0.5"):
        runners.run_command("train", images, tmp_path, {"recipe": replace(recipe, cutout=0.5)})


@pytest.mark.parametrize(
    "field",
    [
        {"lr": -1},
        {"drop_path": 1},
        {"lr_decay": "step"},
        {"epochs": 0},
        {"muon": True},
        {"cutout": "half"},
        {"optimizer": "adam"},
        {"linear_probe": "no"},
    ],
)
def test_invalid_recipe_field_is_named(field):
    with pytest.raises(InputError, match=f"^{next(iter(field))} must be"):
        replace(RECIPES["fast"], **field)


def test_other_model_gets_drop_path_but_does_not_save_it(images, tmp_path):
    settings = api.TrainSettings(recipe="strong", epochs=1, batch_size=24, img_size=32)
    outcome = api.train("test_efficientnet", images, tmp_path, settings)
    assert (read_settings(tmp_path)["drop_path"], read_settings(tmp_path)["aux_weight"]) == (0.1, 0)
    model = timm.create_model(f"local-dir:{outcome.result}", pretrained=True)
    assert not any(isinstance(module, DropPath) and module.drop_prob for module in model.modules())


def test_step_scales_drop_path_and_gives_muon_hidden_linear_layers():
    model = timm.create_model("test_vit", num_classes=3, img_size=32, drop_path_rate=0.1)
    step = TrainingStep(model, replace(RECIPES["strong"], aux_weight=0), CPU)
    step(torch.randn(2, 3, 32, 32), torch.tensor([0, 1]), lr=0.1, drop_path=0.05)
    assert model.blocks[-1].drop_path1.drop_prob == pytest.approx(0.05)
    muon_weights = {weight for group in step.optimizer.optimizers[1].param_groups for weight in group["params"]}
    assert model.blocks[0].attn.qkv.weight in muon_weights and model.head.weight not in muon_weights


def test_unfinished_run_without_muon_keeps_its_recipe(images, tmp_path, monkeypatch):
    def train(name, **options):
        settings = api.TrainSettings(recipe="fast", epochs=1, batch_size=24, img_size=32)
        api.train("test_resnet", images, tmp_path / name, settings, api.RunOptions(**options))

    with monkeypatch.context() as patch:
        patch.setitem(RECIPES, "fast", replace(RECIPES["fast"], muon=None))
        train("uninterrupted")
        train("resumed", stop_after=0)
    train("resumed")
    assert_same_run(tmp_path / "resumed", tmp_path / "uninterrupted")
