import multiprocessing
import random
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from timm.data import create_transform
from timm.data.transforms import RandomResizedCropAndInterpolation, str_to_pil_interp
from torchvision.transforms import functional as reference

from tests.helpers import write_images
from timm_hdarts import InputError, use_backend
from timm_hdarts.data import streaming
from timm_hdarts.data.augmentation import Augmentation
from timm_hdarts.data.cache import preprocess_dataset
from timm_hdarts.data.color_jitter import apply_color_jitter, sample_color_jitter
from timm_hdarts.data.config import DataConfig
from timm_hdarts.data.loader import Loader
from timm_hdarts.data.resized_crop import resize_pixels, sample_box
from timm_hdarts.data.splits import DatasetSplits

AUGMENTATION = Augmentation(resized_crop=True)
ADJUSTMENTS = (reference.adjust_brightness, reference.adjust_contrast, reference.adjust_saturation)


def create_loader(root, workers=0, channels=3):
    dataset = preprocess_dataset(DatasetSplits(root).load_evaluation()[0], DataConfig((channels, 12, 12)), False)
    return Loader(dataset, [0] * channels, [1 / 255] * channels, torch.device("cpu"), workers)


def load_images(loader, batches, seed=0, augmentation=AUGMENTATION):
    torch.manual_seed(seed)
    return torch.cat([images for images, _ in loader.load_batches(batches, augmentation, seed)])


def assert_same_distribution(actual, expected):
    """A two-sample Kolmogorov-Smirnov test of each column, at a significance level of 1e-4."""
    for first, second in zip(np.sort(actual, 0).T, np.sort(expected, 0).T, strict=True):
        values = np.concatenate([first, second])
        difference = first.searchsorted(values, "right") - second.searchsorted(values, "right")
        assert np.abs(difference).max() / len(first) < 2.23 * np.sqrt(2 / len(first))


@pytest.mark.parametrize("backend", ["fused", "portable"])
@pytest.mark.parametrize(("channels", "side"), [(3, 8), (1, 8), (3, 110)])
def test_color_jitter_matches_torchvision(channels, side, backend):
    torch.manual_seed(0)
    images = torch.randint(256, (100 if side == 8 else 20, side, side, channels), dtype=torch.uint8)
    images[:, 0], images[:, 1, :, 1:] = images[:, 0, :, :1], images[:, 1, :, -1:]  # gray pixels and equal channels
    amounts, orders = sample_color_jitter(len(images))
    with use_backend(backend):
        jittered = apply_color_jitter(images, amounts, orders)
    for image, actual, amount, order in zip(images, jittered, amounts.tolist(), orders, strict=True):
        expected = image.permute(2, 0, 1) / 255
        for operation in order:
            is_hue = operation == 3
            expected = (
                reference.adjust_hue(expected, amount[3])
                if is_hue
                else ADJUSTMENTS[operation](expected, 1 + amount[operation])
            )
        torch.testing.assert_close(actual, 255 * expected.permute(1, 2, 0), rtol=0, atol=0.05)


def test_each_image_of_a_batch_gets_every_order_equally_often():
    torch.manual_seed(0)
    counts = Counter(tuple(sample_color_jitter(8)[1][0]) for _ in range(2400))
    assert len(counts) == 24 and min(counts.values()) > 60 and max(counts.values()) < 140


@pytest.mark.parametrize("size", [(500, 375), (30, 400), (3, 2)])
def test_boxes_have_the_distribution_of_timm(size):
    rng, image, transform = random.Random(0), Image.new("1", size), RandomResizedCropAndInterpolation(8)
    random.seed(1)
    expected = np.array([transform.get_params(image, transform.scale, transform.ratio) for _ in range(4000)])
    actual = np.array([sample_box(*size, rng) for _ in range(4000)])
    assert_same_distribution(*(np.column_stack([x, x[:, 2] / x[:, 3].clip(min=1)]) for x in (actual, expected)))


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "lanczos"])
@pytest.mark.parametrize("channels", [1, 3])
def test_resizing_matches_pillow(interpolation, channels):
    pixels = np.random.default_rng(0).integers(64, 192, (50, 9, channels), dtype=np.uint8)  # no filter clips these
    expected = Image.fromarray(pixels.squeeze()).resize((16, 12), str_to_pil_interp(interpolation))
    actual = resize_pixels(torch.from_numpy(pixels), (12, 16), interpolation).numpy()
    assert np.abs(actual.astype(int) - np.atleast_3d(expected)).max() <= 2


@pytest.mark.parametrize("orientation", [1, 6])
def test_loader_has_the_distribution_of_timm(orientation, tmp_path):
    """The JPEG is large enough to be decoded at a half to an eighth of its size."""
    rows, columns = np.mgrid[:100, :170]
    pixels = np.stack([2 * rows + 30, 1.3 * columns + 20, 60 + 90 * (columns < 50)], 2).astype(np.uint8)
    image, exif = Image.fromarray(pixels), Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    (tmp_path / "a").mkdir()
    for index in range(20):
        image.rotate(90 * (orientation == 6), expand=True).save(tmp_path / f"a/{index}.jpg", quality=98, exif=exif)
    loader, transform = (
        create_loader(tmp_path),
        create_transform(
            12, is_training=True, interpolation="bilinear", color_jitter=(0.4, 0.4, 0.4, 0.2), use_prefetcher=True
        ),
    )
    actual = torch.cat([load_images(loader, [np.arange(20)], seed) for seed in range(40)])
    random.seed(0)
    expected = torch.stack([torch.as_tensor(transform(image)) for _ in range(800)]).float()

    def compute_statistics(x):
        gradients = [(x[..., 0] - x[..., -1]).mean(2), (x[..., 0, :] - x[..., -1, :]).mean(2)]
        return torch.cat([x.mean((2, 3)), x.std((2, 3)), x.std(1).mean((1, 2))[:, None], *gradients], 1).numpy()

    assert_same_distribution(compute_statistics(actual), compute_statistics(expected))


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("augmentation", [AUGMENTATION, None])
def test_retained_images_need_no_file_and_change_no_batch(augmentation, channels, tmp_path, monkeypatch):
    write_images(tmp_path, {"a": 2, "b": 2}, size=(40, 60), suffix="jpg")
    retaining, batches = create_loader(tmp_path, channels=channels), [np.arange(4)]
    monkeypatch.setattr(streaming, "MAX_RETAINED_BYTES", 0)
    decoding = create_loader(tmp_path, channels=channels)
    expected = [load_images(decoding, batches, seed, augmentation) for seed in range(5)]
    for _ in range(2):
        torch.testing.assert_close(
            [load_images(retaining, batches, x, augmentation) for x in range(5)], expected, rtol=0, atol=0
        )
        (tmp_path / "a/000.jpg").write_bytes(b"")
    with pytest.raises(InputError, match=r"has become unreadable.*000\.jpg"):
        load_images(decoding, batches, 0, augmentation)


def test_workers_serve_every_epoch_and_end_with_the_loader(images):
    others, loader, batches = (
        set(multiprocessing.active_children()),
        create_loader(images, 1),
        np.split(np.arange(8), 4),
    )
    expected, workers = load_images(create_loader(images), batches, augmentation=None), []
    for _ in range(2):
        first, second = loader.load_batches(batches), loader.load_batches(batches[::-1])  # as in a search
        for index in range(2):  # the epoch ends before the iterators do
            assert torch.equal(next(first)[0], expected[batches[index]])
            assert torch.equal(next(second)[0], expected[batches[-1 - index]])
        workers.append(set(multiprocessing.active_children()) - others)
        del first, second
    assert len(workers[0]) == 2 and workers[0] == workers[1]
    del loader
    assert not any(worker.is_alive() for worker in workers[0])
