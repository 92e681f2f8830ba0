import json
import shutil
from dataclasses import replace

import pytest
import timm
import torch
from safetensors.torch import load_file

from tests.helpers import FIXTURES, assert_same_run
from tests.training.test_stored_formats import flatten_floats
from timm_hdarts import HdartsNet, api
from timm_hdarts.errors import InputError
from timm_hdarts.models.io import load_model, save_model
from timm_hdarts.training import classification_setup as setup
from timm_hdarts.training.distributed import DistributedContext
from timm_hdarts.training.migrations import SETTINGS_MIGRATIONS, migrate
from timm_hdarts.training.recipes import RECIPES, SEARCH_RECIPE
from timm_hdarts.training.schema import deserialize_recipe, serialize_recipe
from timm_hdarts.training.step import TrainingStep

CLASSES = ["blue", "green", "red"]
PRETRAINED = api.TrainSettings(pretrained=True)


@pytest.fixture
def stored(tmp_path):
    for name in ("format1.zip", "finetune_runs.zip"):  # the first has the images and the pretrained model
        shutil.unpack_archive(FIXTURES / name, tmp_path)
    return tmp_path


@pytest.mark.parametrize("name", ["finetune_format1", "finetune_format3", "finetune_format4"])
def test_stored_run_finishes_with_the_recipe_of_its_release(name, stored):
    run = stored / name
    initial = flatten_floats(run)
    expected = load_file(run / "final_weights.safetensors")["weights"]
    api.train(stored / "model", stored / "images", run, PRETRAINED, api.RunOptions(device="cpu"))
    assert (flatten_floats(run) - expected).norm() < 0.05 * (expected - initial).norm()


def test_stored_run_refuses_the_current_default_epochs(stored):
    settings = replace(PRETRAINED, epochs=RECIPES["finetune"].epochs)
    with pytest.raises(InputError, match="epochs: stored=20"):
        api.train(stored / "model", stored / "images", stored / "finetune_format3", settings)


def test_recipe_of_a_format_3_search_is_migrated():
    new_keys = ("optimizer", "linear_probe", "freeze_batch_norm")
    recipe = {key: value for key, value in serialize_recipe(SEARCH_RECIPE).items() if key not in new_keys}
    settings = migrate({"format": 3, "command": "search", "recipe": recipe}, SETTINGS_MIGRATIONS, "search")
    assert deserialize_recipe(settings["recipe"]) == SEARCH_RECIPE


@pytest.mark.parametrize(("is_frozen", "has_teacher"), [(True, False), (False, True)])
def test_run_starts_from_a_probe_and_resumes_exactly(is_frozen, has_teacher, stored, images):
    source = stored / "model"
    recipe = replace(RECIPES["finetune"], epochs=2, batch_size=24, freeze_batch_norm=is_frozen)
    settings = replace(PRETRAINED, recipe=recipe, teacher=source if has_teacher else None)
    outcome = api.train(source, images, stored / "uninterrupted", settings)
    assert api.train(source, images, stored / "resumed", settings, api.RunOptions(stop_after=0)).result is None
    api.train(source, images, stored / "resumed", settings)
    assert_same_run(stored / "resumed", stored / "uninterrupted")
    assert outcome.metrics[0]["train_top1"] > 80  # of the first two steps
    initial = load_model(source)
    tuned = load_model(outcome.result)
    assert all(map(torch.equal, tuned.buffers(), initial.buffers())) is is_frozen
    assert not any(map(torch.equal, tuned.stem.parameters(), initial.stem.parameters()))


@pytest.mark.parametrize(("stem", "lr", "is_frozen"), [("imagenet", 0.004, True), ("cifar", 0.016, False)])
def test_default_recipe_follows_the_stem(stem, lr, is_frozen):
    name, recipe = setup.resolve_recipe(PRETRAINED, HdartsNet(stem=stem, depth=5, channels=4), None)
    assert (name, recipe) == ("finetune", replace(RECIPES["finetune"], lr=lr, freeze_batch_norm=is_frozen))


@pytest.mark.parametrize(
    ("class_count", "names", "expected"),
    [(3, CLASSES, True), (3, None, True), (3, CLASSES[::-1], False), (4, None, False), (4, [*CLASSES, "x"], False)],
)
def test_probe_is_skipped_exactly_if_the_classifier_is_kept(class_count, names, expected, tmp_path):
    source = timm.create_model("test_resnet", num_classes=class_count)
    save_model(source, tmp_path / "model", classes=names)
    network, _ = setup.create_model(tmp_path / "model", PRETRAINED, CLASSES)
    assert torch.equal(network.fc.weight, source.fc.weight) is expected
    assert setup.has_pretrained_classifier(network, CLASSES) is expected


def test_random_weights_get_no_probe_and_no_frozen_statistics():
    _, recipe = setup.resolve_recipe(api.TrainSettings(recipe="finetune"), timm.create_model("test_resnet"), None)
    assert recipe == replace(RECIPES["finetune"], linear_probe=False, freeze_batch_norm=False)


def test_model_with_non_square_input_is_fine_tuned(images, tmp_path):
    save_model(timm.create_model("test_resnet"), tmp_path / "model", preprocessing={"input_size": (3, 32, 24)})
    result = api.train(tmp_path / "model", images, tmp_path / "run", replace(PRETRAINED, epochs=1)).result
    assert json.loads((result / "config.json").read_text())["pretrained_cfg"]["input_size"] == [3, 32, 24]


def test_auxiliary_head_is_not_frozen():
    model = HdartsNet("darts_v2", depth=5, channels=4, aux_head=True)
    step = TrainingStep(model, replace(RECIPES["finetune"], aux_weight=0.4), DistributedContext(torch.device("cpu")))
    step(torch.randn(2, 3, 8, 8), torch.tensor([0, 1]), lr=0.0)
    updated = {name.split(".")[0] for name, x in model.named_buffers() if name.endswith("running_mean") and x.any()}
    assert updated == {"aux_head"}
