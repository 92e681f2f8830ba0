import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from timm.data import create_transform

from timm_hdarts.data.config import DataConfig

CROP_MODES = ["center", "squash", "border"]


def transform_with_timm(config, image):
    return create_transform(**config.to_timm(), use_prefetcher=True)(image).numpy().transpose(1, 2, 0)


@settings(max_examples=40)
@given(st.integers(8, 200), st.integers(8, 200), st.sampled_from(CROP_MODES), st.sampled_from([(64, 64), (32, 96)]))
def test_ordinary_image_has_the_pixels_of_timm(width, height, crop_mode, size):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))
    config = DataConfig((3, *size), 0.875, "bicubic", crop_mode)
    assert np.array_equal(config.create_transform()(image), transform_with_timm(config, image))


@pytest.mark.parametrize("crop_mode", ["center", "squash"])
@pytest.mark.parametrize("shape", [(3, 601), (600, 3)])
def test_long_image_has_the_content_of_timm(shape, crop_mode, monkeypatch):
    monkeypatch.setattr("timm_hdarts.data.aspect_ratio.MAX_RESIZED_PIXELS", 10_000)
    pixels = np.random.default_rng(0).integers(64, 192, (*shape, 3), np.uint8)
    config = DataConfig((3, 56, 56), 0.875, "bicubic", crop_mode)
    expected = transform_with_timm(config, Image.fromarray(pixels))
    assert np.abs(config.create_transform()(Image.fromarray(pixels)) - expected.astype(int)).mean() < 1.5


@pytest.mark.parametrize("crop_mode", CROP_MODES)
@pytest.mark.parametrize("image_size", [(100_000, 1), (1, 100_000)])
@pytest.mark.parametrize("size", [(224, 224), (32, 320)])
def test_memory_is_independent_of_aspect_ratio(size, image_size, crop_mode, monkeypatch):
    resize = Image.Image.resize

    def check_resize(image, new_size, *arguments):
        assert new_size[0] * max(new_size[1], image.height) <= 2**22  # Pillow resizes the rows first
        return resize(image, new_size, *arguments)

    monkeypatch.setattr(Image.Image, "resize", check_resize)
    pixels = DataConfig((3, *size), 1.0, "bicubic", crop_mode).create_transform()(Image.new("RGB", image_size, "red"))
    assert pixels.shape == (*size, 3) and (pixels == (255, 0, 0)).all(axis=2).any()
