import json

import numpy as np
import pytest
import timm
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from tests import runners
from tests.helpers import assert_same_run, write_images
from timm_hdarts import HdartsNet, api
from timm_hdarts.data.affine_augmentation import AffineAugmentation, BatchTransform
from timm_hdarts.data.cache import preprocess_dataset
from timm_hdarts.data.config import DataConfig
from timm_hdarts.data.image import load_image
from timm_hdarts.errors import InputError
from timm_hdarts.models.io import save_model
from timm_hdarts.training import distillation
from timm_hdarts.training.teacher import Teacher, fit_pca

CPU = torch.device("cpu")
PREPROCESSING = {"input_size": (3, 32, 32), "mean": (0.1, 0.2, 0.3), "std": (0.9, 0.8, 0.7), "crop_pct": 1.0}


def write_teacher(directory, classes, seed=0, fingerprints=None):
    torch.manual_seed(seed)
    model = timm.create_model("test_resnet", num_classes=len(classes))
    save_model(model, directory, PREPROCESSING, classes, training_fingerprints=fingerprints)
    return directory


def preprocess_split(images, index):
    subset = api.RunOptions().open_dataset(images).load_training_and_validation()[index]
    return preprocess_dataset(subset, DataConfig((3, 4, 4)), keep_pixels=True)


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return write_teacher(tmp_path_factory.mktemp("teacher") / "model", ["cat", "dog"])


def test_teacher_sees_original_files_and_keeps_its_own_classifier(images, tmp_path):
    directory = write_teacher(tmp_path / "teacher", ["red", "cat", "blue", "green"])
    logits = Teacher(directory, CPU).load_targets(preprocess_split(images, 0), True, workers=0)[0]
    model = timm.create_model(f"local-dir:{directory}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    expected = model(torch.stack([transform(load_image(path)) for path in sorted(images.glob("train/*/*"))]))
    torch.testing.assert_close(logits.float(), expected[:, [2, 3, 0]], rtol=1e-3, atol=1e-4)


def test_teacher_with_other_classes_is_adapted(images, teacher):
    training = preprocess_split(images, 0)
    logits, pooled = Teacher(teacher, CPU).load_targets(training, False, workers=0)
    assert logits.argmax(1).tolist() == training.subset.labels.tolist() and pooled.shape[2:] == (1, 1)


def test_pca_matches_singular_values():
    maps = torch.randn(20, 80, 3, 3) * torch.linspace(0.1, 3, 80)[:, None, None] + 5
    vectors = maps.movedim(1, -1).flatten(0, 2)
    expected = np.linalg.svd((vectors - vectors.mean(0)).numpy(), compute_uv=False)[:64][::-1] ** 2
    actual = functional.conv2d(maps, *fit_pca(maps)).square().mean((0, 2, 3))
    np.testing.assert_allclose(actual, expected / expected.mean(), rtol=1e-3)


def test_transform_flips_and_mixes():
    images, mask = torch.randn(2, 3, 8, 8), torch.zeros(2, 1, 4, 4)
    mask[1, :, :1] = 1
    transform = BatchTransform(torch.tensor([[-1.0, 0, 0], [0, 1, 0]]).expand(2, 2, 3), mask)
    expected = images.flip(3)
    expected[1, :, :2] = expected[0, :, :2]
    torch.testing.assert_close(transform.apply_to_maps(images, 8), expected)
    assert transform.apply_to_labels(torch.tensor([0, 1]), 2).tolist() == [[1, 0], [0.25, 0.75]]


@settings(max_examples=10)
@given(seed=st.integers(0, 1000), size=st.sampled_from([32, 96]))
def test_images_and_coarser_maps_stay_aligned(seed, size):
    torch.manual_seed(seed)
    maps = torch.randn(4, 1, 2, 2)
    images, maps = (functional.interpolate(maps, side, mode="bilinear") for side in (size, 16))
    transform = AffineAugmentation(size=size, flip=True, cutmix=True).augment_batch(images)[1]
    expected = functional.adaptive_avg_pool2d(transform.apply_to_maps(images, size), 16)
    torch.testing.assert_close(transform.apply_to_maps(maps, 16), expected, rtol=0, atol=0.15)


def test_loss_matches_its_formula():
    logits, teacher_logits, teacher_map = torch.randn(4, 3), torch.randn(4, 3), torch.randn(4, 5, 1, 1)
    student = HdartsNet(depth=5, channels=2)
    distiller = distillation.Distiller(student, (3, 8, 8), [teacher_logits, teacher_map])
    maps = torch.randn(4, student.num_features, 2, 2)
    actual = distiller.compute_loss(
        torch.tensor(3.0), logits, [maps], distiller.load_batch_targets(np.arange(4), None, CPU)
    )
    p, q = (teacher_logits / 2).softmax(1), (logits / 2).softmax(1)
    errors = distiller.projections[0](maps.mean((2, 3))) - teacher_map.flatten(1)
    torch.testing.assert_close(actual, 1.5 + 2 * (p * (p / q).log()).sum(1).mean() + 6 * errors.square().mean())


def test_run_resumes_exactly_without_its_cache(images, teacher, tmp_path, monkeypatch):
    arguments = {"teacher": teacher, "epochs": 1, "batch_size": 16}
    outcome = runners.run_command("train", images, tmp_path / "uninterrupted", arguments)
    runners.run_command("train", images, tmp_path / "resumed", arguments, stop_after=0)
    other_teacher = write_teacher(tmp_path / "other", ["cat", "dog"], seed=1)
    with pytest.raises(InputError, match=r"teacher\.digest"):
        runners.run_command("train", images, tmp_path / "resumed", arguments | {"teacher": other_teacher})
    monkeypatch.setenv("HDARTS_CACHE", str(tmp_path / "empty_cache"))
    runners.run_command("train", images, tmp_path / "resumed", arguments)
    assert_same_run(tmp_path / "resumed", tmp_path / "uninterrupted")
    assert json.loads((tmp_path / "resumed/settings.json").read_text())["recipe"] == "compact"
    assert timm.create_model(f"local-dir:{outcome.result}", pretrained=True).num_classes == 3


def test_images_that_the_teacher_was_trained_on_are_not_scored(tmp_path):
    for seed, split in enumerate(("train", "test")):
        write_images(tmp_path / "data" / split, {"blue": 4, "green": 4}, seed=seed)
    seen = preprocess_split(tmp_path / "data", 1).fingerprints[:3]
    directory = write_teacher(tmp_path / "teacher", ["blue", "green"], fingerprints=seen)
    settings = api.TrainSettings(teacher=directory, recipe="fast", epochs=1, img_size=32)
    assert api.train("test_resnet", tmp_path / "data", tmp_path / "run", settings).metrics[-1]["val_images"] == 5


def test_teacher_without_a_head_is_refused(teacher, monkeypatch):
    def fail(*_, **__):
        raise NotImplementedError("an encoder does not classify")

    monkeypatch.setattr(timm.models.ResNet, "forward_head", fail)  # as timm's encoders do, which are too large to test
    with pytest.raises(InputError, match=r"choose a model with a classifier.*an encoder"):
        Teacher(teacher, CPU)


def test_class_names_of_a_removed_classifier_are_ignored(images, tmp_path):
    training = preprocess_split(images, 0)
    save_model(timm.create_model("test_resnet", num_classes=0), tmp_path, PREPROCESSING, training.subset.classes)
    logits = Teacher(tmp_path, CPU).load_targets(training, False, workers=0)[0]
    assert logits.argmax(1).tolist() == training.subset.labels.tolist()


def test_changed_settings_are_refused_before_the_teacher_runs(trained_run_directory, images, teacher, monkeypatch):
    monkeypatch.setattr(Teacher, "load_targets", lambda *_: pytest.fail("the teacher ran"))
    with pytest.raises(InputError, match="teacher: stored=null"):
        runners.run_command("train", images, trained_run_directory, {"teacher": teacher})
