import os
import threading
import time

import numpy as np
import pytest
from PIL import Image

from tests.helpers import write_images
from timm_hdarts import InputError
from timm_hdarts.data.cache import preprocess_dataset
from timm_hdarts.data.config import DataConfig
from timm_hdarts.data.readers.base import Reader
from timm_hdarts.data.splits import DatasetSplits


def preprocess_directory(root, keep_pixels=True, workers=None):
    return preprocess_dataset(DatasetSplits(root).load_evaluation()[0], DataConfig((3, 12, 12)), keep_pixels, workers)


def test_statistics_match_the_images(images):
    dataset = preprocess_directory(images / "train")
    pixels = np.stack([np.asarray(Image.open(path)) for path in sorted(images.glob("train/*/*"))]) / 255
    assert isinstance(dataset.pixels, np.memmap) and (dataset.pixels / 255 == pixels).all()
    assert dataset.mean == pytest.approx(pixels.mean((0, 1, 2)), abs=1e-4)
    assert dataset.std == pytest.approx(pixels.std((0, 1, 2)), abs=1e-4)


def test_changed_image_invalidates_entry(tmp_path):
    before = preprocess_directory(write_images(tmp_path, {"a": 2, "b": 2}, suffix="bmp"))
    Image.new("RGB", (12, 12), "white").save(tmp_path / "a/001.bmp")
    after = preprocess_directory(tmp_path)
    assert after.digest != before.digest and (after.pixels[1] == 255).all()


@pytest.mark.parametrize("suffix", [".uint8", ".npz"])
def test_entry_with_zeroed_block_is_rebuilt(suffix, tmp_path):
    expected = preprocess_directory(write_images(tmp_path, {"a": 2, "b": 2}))
    expected_pixels, path = np.array(expected.pixels), expected.pixels.filename.with_suffix(suffix)
    content = path.read_bytes()
    for start in range(0, len(content), 100):
        path.write_bytes(content[:start] + bytes(len(content[start : start + 100])) + content[start + 100 :])
        actual = preprocess_directory(tmp_path)
        assert (actual.digest, actual.mean, actual.std) == (expected.digest, expected.mean, expected.std)
        assert (actual.pixels == expected_pixels).all() and (actual.fingerprints == expected.fingerprints).all()


def test_only_entries_unused_for_30_days_are_removed(tmp_path, monkeypatch):
    monkeypatch.setenv("HDARTS_CACHE", str(tmp_path))
    roots = {name: write_images(tmp_path / name, {"a": 2, "b": 2}) for name in ("old", "reused", "recent", "new")}
    files = {name: preprocess_directory(roots[name]).pixels.filename for name in ("old", "reused", "recent")}
    files.setdefault("foreign", tmp_path / "images/mine.uint8").touch()
    for name, file in files.items():
        os.utime(file, (0, time.time() - (29 if name == "recent" else 31) * 86_400))
    preprocess_directory(roots["reused"])
    expected = preprocess_directory(roots["new"]).pixels
    assert [name for name, file in files.items() if not file.exists()] == ["old"]
    assert (preprocess_directory(roots["old"]).pixels == expected).all()


@pytest.mark.parametrize("keep_pixels", [True, False])
def test_unreadable_images_are_named(keep_pixels, tmp_path):
    write_images(tmp_path, {"a": 40, "b": 40}, size=(64, 64), suffix="jpg")
    (tmp_path / "a/007.jpg").write_bytes((tmp_path / "a/007.jpg").read_bytes()[:900])
    (tmp_path / "b/002.jpg").write_bytes(b"")
    with pytest.raises(InputError, match=r"(?s)decode 2 image.*a/007.jpg.*truncated.*b/002.jpg"):
        preprocess_directory(tmp_path, keep_pixels)


@pytest.mark.parametrize(("workers", "expected"), [(0, 1), (1, 1), (3, 3)])
def test_workers_sets_decoding_thread_count(workers, expected, tmp_path, monkeypatch):
    thread_ids, load_sample, barrier = set(), Reader.load_sample, threading.Barrier(expected, timeout=30)

    def record_thread(*arguments):
        thread_ids.add(threading.get_ident())
        barrier.wait()
        return load_sample(*arguments)

    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(Reader, "load_sample", record_thread)
    preprocess_directory(write_images(tmp_path, {"a": 12}, size=(130, 130)), workers=workers)
    assert len(thread_ids) == expected
