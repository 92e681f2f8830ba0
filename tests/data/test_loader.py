import numpy as np
import pytest
import torch
from PIL import Image

from timm_hdarts.data.augmentation import Augmentation, apply_cutout, crop_and_flip
from timm_hdarts.data.cache import preprocess_dataset
from timm_hdarts.data.config import DataConfig
from timm_hdarts.data.loader import Loader
from timm_hdarts.data.splits import DatasetSplits

CPU = torch.device("cpu")


def preprocess_test_split(root, keep_pixels):
    return preprocess_dataset(DatasetSplits(root).load_evaluation()[0], DataConfig((3, 12, 12)), keep_pixels)


def test_crops_are_every_window_of_the_padded_image():
    image = torch.arange(1, 21, dtype=torch.uint8).view(4, 5)
    padded = np.pad(image.numpy(), 1)
    windows = [padded[top : top + 4, left : left + 5] for top in range(3) for left in range(3)]
    for flip in (False, True):
        crops = crop_and_flip(image[None, :, :, None].expand(500, -1, -1, 1), 1, flip).numpy()
        expected = windows + [window[:, ::-1] for window in windows] * flip
        assert {crop.tobytes() for crop in crops} == {window.tobytes() for window in expected}


def test_cutout_is_a_clipped_square_around_any_pixel():
    expected = set()
    for row, column in np.ndindex(6, 6):
        mask = np.ones((6, 6), np.float32)
        mask[max(row - 2, 0) : row + 2, max(column - 2, 0) : column + 2] = 0
        expected.add(mask.tobytes())
    assert {image.numpy().tobytes() for image in apply_cutout(torch.ones(800, 6, 6, 1), 4)} == expected


def test_streamed_batches_match_cached_batches(images):
    batches = [np.array([5, 0, 9]), np.array([12, 3])]
    cached, streamed = (
        list(
            Loader(preprocess_test_split(images, keep), (0.5, 0.4, 0.3), (0.2, 0.3, 0.4), CPU, 0).load_batches(batches)
        )
        for keep in (True, False)
    )
    torch.testing.assert_close(streamed, cached, rtol=0, atol=0)
    pixel = Image.open(images / "test/green/000.png").getpixel((3, 2))
    assert cached[0][0][0, 1, 2, 3].item() == pytest.approx((pixel[1] / 255 - 0.4) / 0.3, abs=1e-5)


def test_streamed_augmentation_does_not_depend_on_workers_or_the_starting_point(images):
    batches = [np.arange(4), np.arange(4, 8)]

    def load_last_batch(workers, first, seed):
        loader = Loader(preprocess_test_split(images, False), (0, 0, 0), (1, 1, 1), CPU, workers)
        iterator = loader.load_batches(batches[first:], Augmentation(resized_crop=True), seed)
        for step in range(first, len(batches)):
            torch.manual_seed(step)  # as the trainer does
            pixels, _ = next(iterator)
        return pixels

    assert torch.equal(load_last_batch(0, 0, seed=1), load_last_batch(2, 1, seed=1))
    assert not torch.equal(load_last_batch(0, 0, seed=1), load_last_batch(0, 0, seed=2))
