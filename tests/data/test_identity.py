"""An image has one identity through every reader, and a cache never outlives a file."""

import multiprocessing
import shutil
from collections import Counter

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps
from torch.utils.data import ConcatDataset, Subset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from tests.helpers import write_images
from timm_hdarts.data.cache import compute_digest, compute_fingerprints, compute_hashes, preprocess_dataset
from timm_hdarts.data.config import DataConfig
from timm_hdarts.data.identity import match_images
from timm_hdarts.data.readers.base import Reader
from timm_hdarts.data.splits import DatasetSplits


def load_subset(data, **arguments):
    return DatasetSplits(data, **arguments).load_evaluation("all")[0]


def create_hugging_face_dataset(root, convert_path=str):
    datasets = pytest.importorskip("datasets")
    paths = sorted(root.glob("*/*"))
    columns = {"image": list(map(convert_path, paths)), "label": [path.parent.name for path in paths]}
    return datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image())


def create_archive_dataset(root, output_directory, archive_format="zip"):
    archive = shutil.make_archive(output_directory / "archive", archive_format, root)
    return create_hugging_face_dataset(root, lambda path: f"{archive_format}://{path.relative_to(root)}::{archive}")


def write_png_copies(root, output_directory, convert=lambda image: image):
    for path in root.glob("*/*"):
        (output_directory / path.parent.name).mkdir(parents=True, exist_ok=True)
        with Image.open(path) as image:
            convert(image).save(output_directory / path.parent.name / f"{path.stem}.png")
    return output_directory


DATA_FACTORIES = {
    "image_folder": lambda root, _: ImageFolder(root),
    "tensors": lambda root, _: ImageFolder(root, transforms.ToTensor()),
    "png_copies": write_png_copies,
    "upright_png_copies": lambda root, output: write_png_copies(root, output, ImageOps.exif_transpose),
    "hugging_face_paths": lambda root, _: create_hugging_face_dataset(root),
    "hugging_face_bytes": lambda root, _: create_hugging_face_dataset(root, lambda path: path.read_bytes()),
    "hugging_face_zip": create_archive_dataset,
    "hugging_face_tar": lambda root, output: create_archive_dataset(root, output, "tar"),
}


@pytest.fixture(scope="module")
def jpeg_images(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("jpeg"), {"a": 20, "b": 20}, size=(24, 40), suffix="jpg")


@pytest.fixture(scope="module")
def unusual_images(tmp_path_factory):
    """torchvision decodes each differently than a viewer does, and the last two to the same white image."""
    root = write_images(tmp_path_factory.mktemp("unusual"), {"a": 0, "b": 0})
    rng = np.random.default_rng(0)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(rng.integers(0, 256, (9, 14, 3), np.uint8)).save(root / "a/rotated.jpg", exif=exif)
    Image.fromarray(rng.integers(0, 256, (9, 14, 4), np.uint8)).save(root / "a/transparent.png")
    for name in ("first", "second"):
        Image.fromarray(rng.integers(256, 4096, (9, 14), np.uint16)).save(root / f"b/{name}.png")
    return root


def compute_match_matrix(hashes, recorded_hashes):
    return np.stack([match_images(hashes, row) for row in recorded_hashes])


@pytest.mark.parametrize("kind", DATA_FACTORIES)
def test_jpeg_files_have_the_same_holdout_through_every_reader(kind, jpeg_images, tmp_path):
    actual = DatasetSplits(DATA_FACTORIES[kind](jpeg_images, tmp_path)).load_training()
    for actual_part, expected_part in zip(actual, DatasetSplits(jpeg_images).load_training(), strict=True):
        assert actual_part.indices.tolist() == expected_part.indices.tolist()
        assert compute_fingerprints(actual_part).tolist() == compute_fingerprints(expected_part).tolist()


@pytest.mark.parametrize("kind", DATA_FACTORIES)
def test_unusual_file_matches_itself_and_no_other(kind, unusual_images, tmp_path):
    expected = compute_hashes(load_subset(unusual_images))
    actual = compute_hashes(load_subset(DATA_FACTORIES[kind](unusual_images, tmp_path)))
    assert (compute_match_matrix(actual, expected) == np.eye(4)).all()


def test_resized_items_of_nested_datasets_match_their_files(jpeg_images):
    resized = ImageFolder(jpeg_images, transforms.Resize(8))
    nested = Subset(ConcatDataset([Subset(resized, [5, 30]), resized]), [1, 2, 9])
    matrix = compute_match_matrix(compute_hashes(load_subset(nested)), compute_hashes(load_subset(jpeg_images)))
    assert np.argwhere(matrix.T).tolist() == [[0, 30], [1, 0], [2, 7]]


def test_reduced_decoding_changes_neither_identity_nor_statistics(jpeg_images, tmp_path):
    config = DataConfig((3, 6, 6))
    hashed_first = load_subset(shutil.copytree(jpeg_images, tmp_path / "hashed_first"))
    expected_hashes = compute_hashes(hashed_first)
    expected = preprocess_dataset(hashed_first, config, False)
    actual = preprocess_dataset(load_subset(shutil.copytree(jpeg_images, tmp_path / "copy")), config, False)
    assert actual.subset.reader.load_sample(0, min_size=6).decoded.image.size == (10, 6)
    assert (actual.hashes == expected_hashes).all() and (actual.mean, actual.std) == (expected.mean, expected.std)
    assert actual.digest == compute_digest(actual.subset)


def test_image_is_decoded_once_for_its_hashes_and_pixels(tmp_path, monkeypatch):
    decoding_counts = Counter()
    decode_sample = Reader.decode_sample

    def count_decoding(reader, opened, *arguments):
        decoding_counts[opened.reader_index] += 1
        return decode_sample(reader, opened, *arguments)

    monkeypatch.setattr(Reader, "decode_sample", count_decoding)
    subset = load_subset(write_images(tmp_path, {"a": 4, "b": 4}, suffix="jpg"))
    preprocess_dataset(subset.select(np.arange(5)), DataConfig((3, 12, 12)), True)
    compute_hashes(subset.select(np.arange(3, 7)))
    DatasetSplits(tmp_path).load_training()
    assert decoding_counts == dict.fromkeys(range(8), 1)


@pytest.mark.parametrize("kind", ["image_folder", "hugging_face_paths", "hugging_face_bytes", "hugging_face_zip"])
def test_change_of_any_file_invalidates_the_cache(kind, tmp_path):
    root = write_images(tmp_path / "data", {"a": 20, "b": 20}, suffix="bmp")
    preprocess_dataset(load_subset(DATA_FACTORIES[kind](root, tmp_path)), DataConfig((3, 12, 12)), True)
    Image.new("RGB", (12, 12), "white").save(root / "a/001.bmp")
    actual = preprocess_dataset(load_subset(DATA_FACTORIES[kind](root, tmp_path)), DataConfig((3, 12, 12)), True)
    assert (actual.pixels[1] == 255).all()
    assert (actual.fingerprints == compute_fingerprints(load_subset(root))).all()


def test_change_of_any_file_invalidates_the_cache_of_a_named_dataset(tmp_path):
    write_images(tmp_path / "train", {"a": 20, "b": 20}, suffix="bmp")
    for value in (0, 255):
        Image.new("L", (12, 12), value).save(tmp_path / "train/a/001.bmp")
        (subset,) = DatasetSplits("torch/image_folder", tmp_path).load_evaluation("train")
        assert (preprocess_dataset(subset, DataConfig((3, 12, 12)), True).pixels[1] == value).all()


def test_change_of_orientation_invalidates_the_cache_of_a_dataset_object():
    image = Image.fromarray(np.arange(16, dtype=np.uint8).reshape(4, 4))
    exif = Image.Exif()
    for orientation, expected_corner in ((1, 0), (3, 15)):
        exif[ExifTags.Base.Orientation] = orientation
        copy = image.copy()
        copy.info["exif"] = exif.tobytes()
        assert (
            preprocess_dataset(load_subset([(copy, 0)]), DataConfig((1, 4, 4)), True).pixels.item(0) == expected_corner
        )


def test_forked_workers_read_an_archive_concurrently(jpeg_images, tmp_path):
    reader = load_subset(create_archive_dataset(jpeg_images, tmp_path)).reader
    expected = [path.read_bytes() for path in sorted(jpeg_images.glob("*/*"))]

    def read_all_files():
        for _ in range(10):
            assert [reader.read_source_file(index, b"") for index in range(40)] == expected

    read_all_files()
    workers = [multiprocessing.get_context("fork").Process(target=read_all_files) for _ in range(3)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert [worker.exitcode for worker in workers] == [0, 0, 0]
