import os

import numpy as np
import pytest
import timm
import torch
from PIL import ExifTags, Image
from timm.data import ImageNetInfo

from tests.helpers import write_images
from timm_hdarts import api
from timm_hdarts.models.io import ModelMetadata, save_model
from timm_hdarts.training.distributed import DistributedContext
from timm_hdarts.training.evaluation import Evaluator
from timm_hdarts.workflows import predict as predict_module
from timm_hdarts.workflows.predict import predict


@pytest.fixture(scope="module")
def messy_images(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("messy"), np.random.default_rng(0)
    for name in ("a", "b/nested"):
        (root / name).mkdir(parents=True)

    def create_image(height=20, width=31, channels=3):
        coarse = Image.fromarray(rng.integers(0, 256, (3, 3, channels), dtype=np.uint8))
        return coarse.resize((width, height), Image.Resampling.BILINEAR)

    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    create_image().save(root / "a/rotated.JPG", exif=exif)
    create_image(700, 500).save(root / "a/large.jpg")
    create_image(16, 16).save(root / "a/exact.bmp")
    create_image(1, 1).save(root / "a/pixel.png")
    create_image(channels=4).save(root / "a/alpha.png")
    create_image(channels=2).save(root / "a/gray_alpha.png")
    create_image().convert("L").save(root / "b/gray.png")
    create_image().convert("1").save(root / "b/bilevel.tif")
    create_image().convert("CMYK").save(root / "b/cmyk.jpg")
    create_image().quantize(4).save(root / "b/palette.png", transparency=0)
    create_image().save(root / "b/nested/animated é.gif", save_all=True, append_images=[create_image()])
    for name, bit_depth in [("a/dark16.png", 9), ("b/nested/bright16.png", 12)]:
        Image.fromarray(rng.integers(0, 2**bit_depth, (20, 20), dtype=np.uint16)).save(root / name)
    (root / "a/._rotated.JPG").write_bytes(b"resource fork")
    (root / "a/notes.txt").write_text("not an image")
    return root


@pytest.mark.parametrize(
    ("input_size", "crop_pct", "bit_depth"),
    [((3, 16, 16), 1.0, None), ((1, 16, 24), 0.8, 14), ((3, 130, 130), 0.9, 10)],
)
def test_predict_and_onnx_agree_with_eval_on_each_image(messy_images, tmp_path, input_size, crop_pct, bit_depth):
    channels = input_size[0]
    network = timm.create_model("test_resnet", num_classes=2, in_chans=channels)
    preprocessing = {"input_size": input_size, "crop_pct": crop_pct, "mean": [0.4] * channels, "std": [0.2] * channels}
    save_model(network, tmp_path / "model", preprocessing, ["b", "a"], ModelMetadata(None, bit_depth, 2))
    api.export_onnx(tmp_path / "model", tmp_path / "m.onnx")
    evaluator = Evaluator(tmp_path / "model", messy_images, api.RunOptions(), DistributedContext(torch.device("cpu")))
    (part,) = evaluator.score_images(evaluator.network, 128)
    names = map(part.subset.reader.get_image_name, part.subset.indices)
    expected = {
        name: {part.subset.classes[index]: pytest.approx(probability, abs=2e-6)}
        for name, index, probability in zip(names, part.predicted, part.probabilities, strict=True)
    }
    assert len(expected) == 13 and np.ptp(part.probabilities) > 1e-3
    for model, workers in [("model", 0), ("m.onnx", 2)]:
        predictions = predict(tmp_path / model, messy_images, batch_size=4, options=api.RunOptions(workers=workers))
        assert {prediction.path: prediction.probabilities for prediction in predictions} == expected


def test_prediction_is_independent_of_the_other_files(messy_images, trained_run_directory):
    dark_path = messy_images / "a/dark16.png"
    (expected,) = predict(trained_run_directory, dark_path)
    actual, _ = predict(trained_run_directory, [dark_path, messy_images / "b/nested/bright16.png"], batch_size=1)
    assert actual == expected


@pytest.mark.parametrize("has_names", [True, False])
def test_imagenet_model_predicts_readable_names(has_names, messy_images, tmp_path):
    network = timm.create_model("test_resnet")
    torch.nn.init.zeros_(network.fc.weight)
    network.fc.bias.data[[0, 134, 517]] = torch.tensor([3.0, 2.0, 1.0])
    save_model(network, tmp_path / "model", classes=ImageNetInfo().label_names() if has_names else None)
    (prediction,) = predict(tmp_path / "model", messy_images / "a/exact.bmp", top_k=3)
    assert list(prediction.probabilities) == ["tench, Tinca tinca", "crane (134)", "crane (517)"]


def test_files_are_read_one_batch_at_a_time(trained_run_directory, tmp_path):
    write_images(tmp_path, {"blue": 5})
    predictions = predict(trained_run_directory, tmp_path, batch_size=2)
    first = next(predictions)
    assert first.label == "blue" and first.probabilities == {"blue": first.probability}
    for path in tmp_path.glob("*/*"):
        path.write_bytes(b"")
    assert [prediction.label for prediction in predictions] == ["blue", None, None, None]


def test_unreadable_directory_and_link_cycle_lose_no_image(trained_run_directory, tmp_path, monkeypatch):
    write_images(tmp_path, {"a": 1, "b": 1, "c": 1})
    (tmp_path / "a/parent").symlink_to(tmp_path)
    list_directory = predict_module.list_directory

    def deny_access(directory):  # permissions do not stop root
        if directory.name == "b":
            raise PermissionError(13, "Permission denied")
        return list_directory(directory)

    monkeypatch.setattr(predict_module, "list_directory", deny_access)
    results = {os.path.relpath(x.path, tmp_path): x.error for x in predict(trained_run_directory, [tmp_path])}
    assert results == {"a/000.png": None, "b": f"{tmp_path / 'b'}: Permission denied", "c/000.png": None}
