import pytest
import torch
from torchvision.transforms.v2 import functional

from tests import runners
from timm_hdarts.data import loader, trivial_augment
from timm_hdarts.data.trivial_augment import OPERATIONS, apply_operations, apply_trivial_augment

REFERENCES = {  # at magnitude -0.5, for a side of 12
    "shear_x": lambda x: functional.affine(x, 0, [0, 0], 1, [-26.565, 0]),
    "shear_y": lambda x: functional.affine(x, 0, [0, 0], 1, [0, -26.565]),
    "translate_x": lambda x: functional.affine(x, 0, [6, 0], 1, [0, 0]),
    "translate_y": lambda x: functional.affine(x, 0, [0, 6], 1, [0, 0]),
    "rotate": lambda x: functional.rotate(x, -67.5),
    "brightness": lambda x: functional.adjust_brightness(x, 0.5),
    "color": lambda x: functional.adjust_saturation(x, 0.5),
    "contrast": lambda x: functional.adjust_contrast(x, 0.5),
    "sharpness": lambda x: functional.adjust_sharpness(x, 0.5),
    "posterize": lambda x: functional.posterize(x, 5),
    "solarize": lambda x: functional.solarize(x, 128),
    "autocontrast": functional.autocontrast,
}


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("name", OPERATIONS)
def test_operation_matches_torchvision_and_changes_one_image(name, channels):
    images, magnitudes = torch.randint(30, 200, (2, 12, 12, channels)).byte(), torch.zeros(len(OPERATIONS), 2)
    magnitudes[OPERATIONS.index(name), 0] = -0.5
    changed, unchanged = apply_operations(images, magnitudes)
    torch.testing.assert_close(
        changed, REFERENCES[name](images[0].permute(2, 0, 1)).permute(1, 2, 0).float(), rtol=0, atol=1.01
    )
    assert torch.equal(unchanged, images[1].float())


def test_each_image_samples_at_most_one_operation(monkeypatch):
    monkeypatch.setattr(trivial_augment, "apply_operations", lambda _, magnitudes, __: magnitudes)
    magnitudes = apply_trivial_augment(torch.empty(13_000, 0))
    assert (magnitudes != 0).sum(0).max() == 1
    assert (magnitudes != 0).sum(1).tolist() == pytest.approx([1000] * 12, rel=0.1)
    assert [magnitudes.min(), magnitudes.sum(0).mean(), magnitudes.max()] == pytest.approx([-1, 0, 1], abs=0.02)


def test_strong_recipe_augments_training_images_only(images, tmp_path, monkeypatch):
    counts = []
    monkeypatch.setattr(
        loader, "apply_trivial_augment", lambda x, limit: counts.append(len(x)) or apply_trivial_augment(x, limit)
    )
    runners.run_command("train", images, tmp_path, {"recipe": "strong", "epochs": 1})
    assert sum(counts) == 48


@pytest.mark.parametrize(("name", "translation"), [("translate_x", [32, 0]), ("translate_y", [0, 32])])
def test_translation_stops_at_32_pixels(name, translation):
    images, magnitudes = torch.randint(256, (1, 64, 224, 3)).byte(), torch.zeros(len(OPERATIONS), 1)
    magnitudes[OPERATIONS.index(name)] = -1
    expected = functional.affine(images.permute(0, 3, 1, 2), 0, translation, 1, [0, 0]).permute(0, 2, 3, 1)
    assert torch.equal(apply_operations(images, magnitudes), expected.float())
