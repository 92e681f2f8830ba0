"""The table of weights, and those in the package."""

import json

import pytest
import timm
import torch
from safetensors.torch import load_file

from tests.helpers import FIXTURES, run_python, write_images
from timm_hdarts import WeightsError, api, use_backend
from timm_hdarts.models import registry
from timm_hdarts.models.io import load_model, load_model_metadata, resolve_model_name, save_model
from timm_hdarts.models.pretrained import WEIGHTS_DIRECTORY

DIRECTORY = WEIGHTS_DIRECTORY / "hdarts_quick_cifar.cifar10"
CLASSES = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]


def test_weights_load_offline_with_their_preprocessing_and_classes(tmp_path):
    script = """
import json, timm, timm_hdarts
model = timm.create_model("hdarts_cifar", pretrained=True)
names = timm.list_models("*darts*", pretrained=True)
print(json.dumps([timm.data.resolve_model_data_config(model), model.pretrained_cfg["label_names"], names]))
"""
    config, classes, names = json.loads(run_python("-c", script, HF_HUB_OFFLINE="1", HF_HOME=str(tmp_path)).stdout)
    stored = json.loads((DIRECTORY / "config.json").read_text())
    assert config == {key: stored["pretrained_cfg"][key] for key in config}
    assert classes == stored["label_names"] == CLASSES
    assert names == ["hdarts_cifar.cifar10", "hdarts_quick_cifar.cifar10"]
    assert sum(path.stat().st_size for path in DIRECTORY.iterdir()) < 10_000_000


@pytest.mark.parametrize(("name", "backend"), [("hdarts_cifar", "portable"), ("hdarts_quick_cifar", "fused")])
def test_weights_reproduce_stored_logits(name, backend):
    expected = load_file(FIXTURES / "hdarts_quick_cifar.cifar10.expected.safetensors")
    with use_backend(backend, strict=True), torch.no_grad():
        logits = timm.create_model(name, pretrained=True).eval()(expected["images"].float())
    torch.testing.assert_close(logits, expected["logits"], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("arguments", [{"depth": 8}, {"channels": 16}, {"genotype": "darts_v2"}, {"stem": "imagenet"}])
def test_other_architecture_is_refused(arguments):
    with pytest.raises(WeightsError, match=f"require its default {next(iter(arguments))}"):
        timm.create_model("hdarts_cifar", pretrained=True, **arguments)


@pytest.mark.parametrize("arguments", [{"depth": 5, "channels": 4}, {"pretrained": True, "num_classes": 3}])
def test_new_classifier_is_saved_without_cifar_classes_or_local_path(arguments, tmp_path):
    save_model(timm.create_model("hdarts_cifar", **arguments), tmp_path / "model")
    config = (tmp_path / "model/config.json").read_text()
    assert "airplane" not in config and DIRECTORY.name not in config


def test_overlaid_weights_get_no_cifar_classes(trained_run_directory):
    overlay = {"file": str(trained_run_directory / "model/model.safetensors")}
    arguments = {
        "genotype": "darts_v2",
        "depth": 5,
        "channels": 4,
        "pretrained_cfg_overlay": overlay | {"num_classes": 3},
    }
    assert not {"label_names", "license"} & timm.create_model("hdarts_cifar", True, **arguments).pretrained_cfg.keys()


def test_fine_tuning_starts_from_the_weights(tmp_path):
    data = write_images(tmp_path / "data", {"x": 5, "y": 3})
    result = api.train(
        "hdarts_cifar", data, tmp_path / "run", api.TrainSettings(pretrained=True, epochs=1, lr=0)
    ).result
    before, after = load_model("hdarts_cifar"), load_model(result)
    assert torch.equal(after.stem[0][0].weight, before.stem[0][0].weight)
    assert (after.pretrained_cfg["label_names"], after.pretrained_cfg["input_size"][-1]) == (["x", "y"], 32)
    assert load_model_metadata(result).evaluation["recipe"] == "finetune"


@pytest.mark.parametrize(
    ("name", "parameter_count"),
    [
        ("xnas_cifar", 3_793_438),
        ("xnas_cifar_c44", 5_594_918),
        ("xnas_cifar_c50", 7_174_760),
        ("xnas_imagenet", 5_258_564),
    ],
)
def test_xnas_models_have_sizes_of_their_checkpoints(name, parameter_count):
    assert sum(x.numel() for x in timm.create_model(name, device="meta").parameters()) == parameter_count


def test_stored_xnas_imagenet_keeps_its_overrides(tmp_path):
    model = timm.create_model("xnas_imagenet", depth=5, channels=4, stem_channels=4, squeeze_excite="false")
    save_model(model, tmp_path / "model")
    torch.testing.assert_close(load_model(tmp_path / "model").state_dict(), model.state_dict())
    assert not any(".se." in name for name in model.state_dict())


def test_imagenet_weights_get_wordnet_names_and_descriptions(monkeypatch):
    monkeypatch.setattr(registry, "fetch_checkpoint", lambda *_: None)
    monkeypatch.setattr(
        registry, "read_checkpoint", lambda *_, **__: (load_model("xnas_imagenet", False).state_dict(), {})
    )
    config = load_model("xnas_imagenet").pretrained_cfg
    assert config["label_descriptions"][config["label_names"][1]].startswith("goldfish")


def test_missing_weights_error_names_a_model_that_has_some():
    with pytest.raises(WeightsError, match="xnas_imagenet"):
        timm.create_model("hdarts_imagenet", pretrained=True)


def test_timm_prefix_names_hub_repository_unless_it_is_a_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert resolve_model_name("timm/resnet18.a1_in1k") == "hf-hub:timm/resnet18.a1_in1k"
    save_model(timm.create_model("test_resnet"), tmp_path / "timm/resnet18.a1_in1k")
    assert resolve_model_name("timm/resnet18.a1_in1k") == "local-dir:timm/resnet18.a1_in1k"
