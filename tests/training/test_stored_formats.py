"""What released versions wrote must keep opening. Never regenerate an archive; add one for each new format."""

import hashlib
import json
import shutil
from dataclasses import fields, replace

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import load_file
from torchvision.datasets import ImageFolder

from tests import runners
from tests.helpers import FIXTURES, PUBLISHED, assert_same_run, write_images
from timm_hdarts import api, load_genotype
from timm_hdarts.data.splits import DatasetSplits
from timm_hdarts.genotype.loading import load_builtin_genotypes
from timm_hdarts.optim.weight_optimizer import MuonSettings
from timm_hdarts.training import schema
from timm_hdarts.training.distributed import DistributedContext
from timm_hdarts.training.migrations import SETTINGS_MIGRATIONS, migrate
from timm_hdarts.training.recipes import RECIPES, Recipe
from timm_hdarts.workflows.candidates import load_candidates
from timm_hdarts.workflows.selection_images import split_selection_images

# Other cells need another name. The published ones are compared with their sources in test_models.py.
FIXED_CELLS = {"hdarts_quick": "87873d9e621df8b5", "xnas": "13715bf03e4fcafc"}


@pytest.fixture
def stored(tmp_path):
    for archive in FIXTURES.glob("format*.zip"):
        shutil.unpack_archive(archive, tmp_path)
    return tmp_path


@pytest.fixture
def jpeg_runs(tmp_path):
    """Runs of data version 3 on JPEG files without splits. `indices.json` has the images that their release chose."""
    shutil.unpack_archive(FIXTURES / "data_version3.zip", tmp_path)
    return tmp_path, json.loads((tmp_path / "indices.json").read_text())


def flatten_floats(directory):
    modules = torch.load(directory / "checkpoint.pt", weights_only=True)["modules"]
    return torch.cat([x.flatten() for name, x in modules.items() if name.endswith(("weight", "bias", "values"))])


def test_genotype_and_alphas_load(stored):
    assert load_genotype(stored / "genotype.json") == api.derive(stored / "search")


def test_released_name_keeps_its_cells():
    digests = {
        name: hashlib.sha256(json.dumps(genotype.to_dict()["cells"], sort_keys=True).encode()).hexdigest()[:16]
        for name, genotype in load_builtin_genotypes().items()
        if name not in (*PUBLISHED, "hdarts")  # the docs say that hdarts will change
    }
    assert digests == FIXED_CELLS


def test_model_directory_keeps_its_logits(stored):
    model = timm.create_model(f"local-dir:{stored / 'model'}", pretrained=True).eval()
    expected = load_file(stored / "expected.safetensors")
    torch.testing.assert_close(model(expected["images"]), expected["logits"], rtol=1e-4, atol=1e-4)
    assert model.pretrained_cfg["label_names"] == ["a", "b"]


@pytest.mark.parametrize(
    ("name", "command", "data", "settings"),
    [
        ("search", "search", "images", {}),
        ("train", "train", "images", {"recipe": "fast"}),  # from before the recipe had Muon
        ("muon", "train", "images", {"recipe": "fast"}),
        ("unsplit", "train", "unsplit_12_bit_images", {"recipe": "fast", "channels": 2}),
        ("format3", "prune", "images", {"nodes": 2, "ops": "skip_connect,dil_conv_3x3"}),  # after its last cut
        ("format2", "train", "unsplit_12_bit_images", {"recipe": "fast", "channels": 2}),
    ],
)
def test_stored_run_finishes_with_the_weights_of_its_release(name, command, data, settings, stored):
    """The tolerance allows for the rounding of other CPUs. Another optimizer, split or scaling is off by over 50%."""
    initial, expected = flatten_floats(stored / name), load_file(FIXTURES / "final_weights.safetensors")[name]
    assert len(runners.run_command(command, stored / data, stored / name, settings).metrics) == 2
    assert (flatten_floats(stored / name) - expected).norm() < 0.05 * (expected - initial).norm()


def test_runs_on_jpeg_files_resume_with_their_own_holdout(jpeg_runs):
    """A run refuses to resume unless the digests of its training and validation images are the stored ones."""
    root, indices = jpeg_runs
    assert DatasetSplits(root / "images").load_training()[1].indices.tolist() != indices["holdout"]
    outcome = runners.run_command("train", root / "images", root / "train", {"recipe": "fast", "channels": 2})
    assert outcome.metrics[-1]["val_images"] == len(indices["holdout"])
    settings = api.SelectSettings(depth=5, channels=2, epochs=2, batch_size=8, repeats=1, holdout=0.3)
    outcome = api.select(root / "images", [root / "search/genotype.json"], root / "select", settings)
    assert outcome.metrics[0]["images"] == indices["scored_count"]


def test_new_selection_avoids_the_images_of_a_search_without_a_record(jpeg_runs):
    root, indices = jpeg_runs
    candidates = load_candidates([root / "search"])
    images = split_selection_images(
        DatasetSplits(root / "images"), candidates, 0.2, DistributedContext(torch.device("cpu"))
    )
    assert not images.warnings and not np.isin(images.scored.indices, indices["searched"]).any()


def test_record_of_jpeg_file_hashes_excludes_training_images(jpeg_runs):
    root, indices = jpeg_runs
    settings = api.TrainSettings(pretrained=True, recipe="fast", epochs=1, holdout=0.5)
    tuned = api.train(root / "model", write_images(root / "other", {"a": 4, "b": 4}), root / "tuned", settings).result
    for model in (root / "model", tuned):
        for data in (root / "images", ImageFolder(root / "images")):
            assert api.evaluate(model, data).images == len(indices["holdout"])
    unseen_holdout = np.intersect1d(DatasetSplits(root / "images").load_training(0.5)[1].indices, indices["holdout"])
    outcome = api.train(root / "model", root / "images", root / "tuned_again", settings)
    assert outcome.metrics[-1]["val_images"] == len(unseen_holdout) > 0
    (root / "model/training_images.npz").unlink()  # as after a download from the Hub
    assert api.evaluate(root / "model", root / "images").images == len(indices["holdout"])


def test_migration_keeps_the_schedule_and_augmentation_of_format_1(stored):
    settings = migrate(json.loads((stored / "muon/settings.json").read_text()), SETTINGS_MIGRATIONS, "muon")
    assert schema.deserialize_recipe(settings) == replace(RECIPES["fast"], epochs=2, batch_size=8, max_translation=None)


def test_retuned_recipe_does_not_change_a_resumed_run(images, tmp_path, monkeypatch):
    runners.run_command("train", images, tmp_path / "uninterrupted", {"recipe": "fast"})
    runners.run_command("train", images, tmp_path / "resumed", {"recipe": "fast"}, stop_after=0)
    monkeypatch.setitem(RECIPES, "fast", replace(RECIPES["fast"], muon=None, cutout=0.5))
    runners.run_command("train", images, tmp_path / "resumed", {"recipe": "fast"})
    assert_same_run(tmp_path / "resumed", tmp_path / "uninterrupted")


def test_schema_covers_every_field():
    for kind, attributes in (
        (Recipe, schema.RECIPE_KEYS.values()),
        (MuonSettings, schema.MUON_KEYS.values()),
        (schema.TrainerState, schema.TRAINER_STATE_KEYS.values()),
        (api.SearchSettings, [*schema.SEARCH_OPTION_KEYS, "preset"]),
    ):
        assert {field.name for field in fields(kind)} == set(attributes)
