import argparse
import json
import re

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from safetensors.torch import load_file

from tests.helpers import FIXTURES, ROOT, write_images
from timm_hdarts import HdartsError, api
from timm_hdarts.models.io import save_model


def load_directory(directory):
    return timm.create_model(f"local-dir:{directory}", pretrained=True).eval()


def wrap_as_training_checkpoint(weights):
    extras = {"auxiliary_head.classifier.weight": torch.zeros(10, 768), "cells.0.total_ops": torch.zeros(1)}
    return {"epoch": 250, "state_dict": {f"module.{name}": tensor for name, tensor in (weights | extras).items()}}


@pytest.mark.parametrize("kind", ["cifar", "imagenet"])
@pytest.mark.parametrize("packaging", [None, dict, wrap_as_training_checkpoint])
def test_darts_checkpoint_reproduces_authors_logits(kind, packaging, tmp_path):
    file = FIXTURES / f"darts_v2_{kind}.safetensors"
    if packaging:
        torch.save(packaging(load_file(file)), file := tmp_path / "w.pt", _use_new_zipfile_serialization=False)
    api.convert(file, tmp_path / "model", "darts_v2")
    model, expected = load_directory(tmp_path / "model"), load_file(FIXTURES / f"darts_v2_{kind}.expected.safetensors")
    assert (model.stem_kind, model.depth, model.channels, model.num_classes) == (kind, 8, 4, 10)
    torch.testing.assert_close(model(expected["input_times_4"].float() / 4), expected["logits"], rtol=0, atol=1e-4)


def test_train_py_checkpoint_keeps_genotype_and_preprocessing(tmp_path):
    models = [timm.create_model("snas_cifar", depth=6, channels=4, in_chans=1, num_classes=3).eval() for _ in range(2)]
    arguments = argparse.Namespace(img_size=20, mean=[0.25], std=[0.5], crop_pct=None, gp=None)
    torch.save(
        {"state_dict": models[0].state_dict(), "state_dict_ema": models[1].state_dict(), "args": arguments},
        tmp_path / "last.pth.tar",
    )
    images = torch.randn(2, 1, 20, 20)
    for ema in (False, True):
        api.convert(tmp_path / "last.pth.tar", tmp_path / str(ema), ema=ema)
        assert torch.equal(load_directory(tmp_path / str(ema))(images), models[ema](images))
    config = timm.data.resolve_model_data_config(load_directory(tmp_path / "True"))
    assert (config["input_size"], tuple(config["mean"]), tuple(config["std"])) == ((1, 20, 20), (0.25,), (0.5,))


def test_invalid_checkpoint_raises_clear_error(tmp_path):
    reference, output_directory = FIXTURES / "darts_v2_cifar.safetensors", tmp_path / "model"
    torch.save({"state_dict": {}, "code": print}, tmp_path / "unsafe.pt")
    torch.save(torch.nn.Linear(2, 2).state_dict(), tmp_path / "other.pt")
    for file, genotype, message in [
        (reference, None, "--genotype"),
        (reference, "pdarts", "do not fit this genotype"),
        (FIXTURES / "supernet.safetensors", "darts_v2", "supernet"),
        (tmp_path / "unsafe.pt", "darts_v2", "unsafe to load"),
        (tmp_path / "other.pt", "darts_v2", "not a network in the layout"),
        (tmp_path / "missing.pt", "darts_v2", "No such file"),
    ]:
        with pytest.raises(HdartsError, match=message):
            api.convert(file, output_directory, genotype)
        assert not output_directory.exists()
    with pytest.raises(HdartsError, match="already exists"):
        api.convert(reference, tmp_path, "darts_v2")


def test_onnx_export_has_dynamic_batch_and_no_local_path(trained_run_directory, tmp_path):
    api.export_onnx(trained_run_directory, tmp_path / "m.onnx")
    session, model = onnxruntime.InferenceSession(tmp_path / "m.onnx"), load_directory(trained_run_directory / "model")
    for count in (1, 5):
        images = torch.randn(count, 3, 12, 12)
        np.testing.assert_allclose(session.run(None, {"images": images.numpy()})[0], model(images).detach(), atol=1e-4)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == ["blue", "green", "red"]
    content = (tmp_path / "m.onnx").read_bytes()
    assert str(ROOT).encode() not in content and b"site-packages" not in content


@pytest.mark.parametrize("key", ["model", "model_state_dict", "model_state"])
def test_weights_are_found_beside_numpy_scalars(key, tmp_path):
    weights = load_file(FIXTURES / "darts_v2_cifar.safetensors")
    torch.save({key: weights, "best_accuracy": np.float64(97.0), "epoch": np.int64(3)}, tmp_path / "w.pt")
    model = api.convert(tmp_path / "w.pt", tmp_path / "model", "darts_v2")
    assert torch.equal(model.head.fc.weight, weights["classifier.weight"])


def test_shallow_or_damaged_checkpoint_is_named_in_error(tmp_path):
    weights = load_file(FIXTURES / "darts_v2_cifar.safetensors")
    torch.save({name: x for name, x in weights.items() if not re.match(r"cells.[4-7]", name)}, tmp_path / "shallow.pt")
    with pytest.raises(HdartsError, match=r"shallow\.pt holds a network of 4 cells"):
        api.convert(tmp_path / "shallow.pt", tmp_path / "model", "darts_v2")
    torch.save(weights, tmp_path / "w.pt")
    stored_bytes = weights["classifier.weight"].numpy().tobytes()
    (tmp_path / "w.pt").write_bytes((tmp_path / "w.pt").read_bytes().replace(stored_bytes, bytes(len(stored_bytes))))
    with pytest.raises(HdartsError, match="damaged: Bad CRC-32"):
        api.convert(tmp_path / "w.pt", tmp_path / "model", "darts_v2")


def test_train_py_checkpoint_inherits_config_of_its_base_model(tmp_path):
    model = timm.create_model("snas_cifar", depth=5, channels=2, num_classes=2)
    preprocessing = {"input_size": (3, 20, 20), "mean": (0.1, 0.2, 0.3), "std": (0.4, 0.5, 0.6), "crop_pct": 0.9}
    save_model(model, tmp_path / "base", preprocessing, ["a", "b"])
    other_data = write_images(tmp_path / "data/train", {"x": 1, "y": 1}).parent

    def convert_checkpoint(name, base_model=None, **arguments):
        arguments = argparse.Namespace(model=f"local-dir:{tmp_path / 'base'}", train_split="train", **arguments)
        torch.save({"state_dict": model.state_dict(), "args": arguments}, tmp_path / "last.pth.tar")
        api.convert(tmp_path / "last.pth.tar", tmp_path / name, base_model=base_model)
        config = load_directory(tmp_path / name).pretrained_cfg
        return {key: config[key] if key == "crop_pct" else tuple(config[key]) for key in preprocessing}, config[
            "label_names"
        ]

    assert convert_checkpoint("plain") == (preprocessing, ["a", "b"])
    expected = preprocessing | {"input_size": (3, 24, 24)}, ["x", "y"]
    assert convert_checkpoint("overridden", img_size=24, data_dir=str(other_data)) == expected
    (tmp_path / "base").rename(tmp_path / "moved")
    with pytest.raises(HdartsError, match="--base-model"):
        convert_checkpoint("missing")
    assert convert_checkpoint("relocated", tmp_path / "moved") == (preprocessing, ["a", "b"])
