"""Arrays and dataset objects yield the classes and the images that they state."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from timm.data import ImageDataset
from torch.utils.data import Subset
from torchvision.datasets import ImageFolder

from timm_hdarts import InputError
from timm_hdarts.data.labels import encode_labels
from timm_hdarts.data.splits import DatasetSplits

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 6, 3), dtype=np.uint8)


def get_label_names(subset):
    return [subset.classes[label] for label in subset.labels]


def load_subset(data, **arguments):
    return DatasetSplits(data, **arguments).load_evaluation("all")[0]


def create_hugging_face_dataset(labels, class_names=None):
    datasets = pytest.importorskip("datasets")
    dataset = datasets.Dataset.from_dict({"image": list(map(Image.fromarray, PIXELS[: len(labels)])), "label": labels})
    return dataset.cast_column("label", datasets.ClassLabel(names=class_names)) if class_names else dataset


class AnnotatedList(list):
    def __init__(self, labels, **attributes):
        super().__init__(zip(PIXELS, labels, strict=False))
        vars(self).update(attributes)


@given(st.lists(st.none() | st.integers(0, 5) | st.integers(0, 2**50), min_size=1))
def test_classes_are_the_integers_that_occur(values):
    labels, classes = encode_labels(values, None, "labels")
    assert classes == list(map(str, sorted(set(values) - {None})))
    assert [int(classes[label]) if label >= 0 else None for label in labels] == values


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([0, -1, 2, -100], ["0", None, "2", None]),
        ([-1, 1], ["-1", "1"]),
        ([-2, -1, 0, float("nan")], ["-2", "-1", "0", None]),
        ([-90, 0, 90], ["-90", "0", "90"]),
    ],
)
def test_negative_label_is_missing_or_a_class(values, expected):
    labels, classes = encode_labels(values, None, "labels")
    assert [classes[label] if label >= 0 else None for label in labels] == expected


@pytest.mark.parametrize(
    ("values", "names"), [([0.5, 1], None), ([float("inf")], None), ([0, 2], "ab"), ([1], {0: "a"})]
)
def test_value_that_is_no_class_is_refused(values, names):
    with pytest.raises(InputError, match="the labels must hold one class index"):
        encode_labels(values, names, "the labels")


@pytest.mark.parametrize("kind", ["npz", "torch", "hugging_face"])
def test_integer_labels_of_two_splits_match_by_value(kind, tmp_path):
    labels = {"train": [270, 0, 90, 180], "val": [180, 270]}
    if kind == "npz":
        data = tmp_path / "data.npz"
        np.savez(data, x_train=PIXELS, y_train=labels["train"], x_val=PIXELS[:2], y_val=labels["val"])
    else:
        create_dataset = AnnotatedList if kind == "torch" else create_hugging_face_dataset
        data = {split: create_dataset(values) for split, values in labels.items()}
    training, validation = DatasetSplits(data).load_training_and_validation()
    assert training.classes == validation.classes == ["0", "90", "180", "270"]
    assert (training.labels.tolist(), validation.labels.tolist()) == ([3, 0, 1, 2], [2, 3])
    training, validation = DatasetSplits(data, data_version=3).load_training_and_validation()
    assert training.classes == list(map(str, range(271)))
    assert (training.labels.tolist(), validation.labels.tolist()) == (labels["train"], labels["val"])


@pytest.mark.parametrize(
    ("labels", "attributes", "expected", "expected_in_version_3"),
    [
        ([0, 1], {"classes": ["a", "b"], "class_to_idx": {"a": 1, "b": 0}}, ["b", "a"], ["a", "b"]),
        ([7, 3], {"class_to_idx": {"a": 3, "b": 7}}, ["b", "a"], ["7", "3"]),
        ([0, 1], {"classes": list("abc"), "class_to_idx": {"a": 0, "b": 0, "c": 1}}, ["a / b", "c"], ["a", "b"]),
        ([0, 1], {"classes": ["cat", "dog"], "class_to_idx": {"n1": 0, "n2": 1}}, ["cat", "dog"], ["cat", "dog"]),
        ([0, 1], {"class_to_idx": {"a": 1, "b": 0}, "target_transform": abs}, ["0", "1"], ["0", "1"]),
    ],
)
def test_class_to_idx_names_the_labels(labels, attributes, expected, expected_in_version_3):
    dataset = Subset(AnnotatedList(labels, **attributes), [0, 1])
    assert get_label_names(load_subset(dataset)) == expected
    (stored_subset,) = DatasetSplits(dataset, data_version=3).load_evaluation()
    assert get_label_names(stored_subset) == expected_in_version_3


def test_class_map_of_a_directory_dataset_keeps_each_file_in_its_class(images):
    class ReversedImageFolder(ImageFolder):
        def find_classes(self, directory):
            return ["blue", "green", "red"], {"blue": 30, "green": 20, "red": 10}

    expected = ["blue"] * 5 + ["green"] * 4 + ["red"] * 4
    timm_dataset = ImageDataset(str(images / "test"), class_map={"blue": 2, "green": 0, "red": 1})
    assert get_label_names(load_subset(ReversedImageFolder(images / "test"))) == expected
    assert get_label_names(load_subset(timm_dataset)) == expected


def invert_images(batch):
    return {**batch, "image": list(map(ImageOps.invert, batch["image"]))}


@pytest.mark.parametrize("columns", [None, ["image"]])
def test_hugging_face_transform_is_applied(columns):
    dataset = create_hugging_face_dataset([1, 0], ["x", "y"]).with_transform(invert_images, columns)
    for data_version, expected in ((4, 255 - PIXELS[1]), (3, PIXELS[1])):
        subset = load_subset(dataset, data_version=data_version)
        assert np.array_equal(subset.reader.load_sample(1).decoded.image, expected)
        assert get_label_names(subset) == ["y", "x"]


def test_hugging_face_transform_of_the_labels_discards_their_names():
    dataset = create_hugging_face_dataset([0, 1, 2], ["x", "y", "z"])
    merged = dataset.with_transform(lambda batch: {**batch, "label": [label // 2 for label in batch["label"]]})
    assert get_label_names(load_subset(merged)) == ["0", "0", "1"]


def test_hugging_face_transform_into_another_column_is_refused():
    dataset = create_hugging_face_dataset([0, 1]).with_transform(lambda batch: {**batch, "pixel_values": PIXELS[:1]})
    with pytest.raises(InputError, match=r"transform must return its image under 'image' only.*'pixel_values'"):
        load_subset(dataset)


def test_hugging_face_image_mode_is_applied():
    dataset = create_hugging_face_dataset([0, 1]).cast_column("image", pytest.importorskip("datasets").Image(mode="L"))
    for data_version, expected in ((4, dataset[0]["image"].convert("RGB")), (3, PIXELS[0])):
        reader = load_subset(dataset, data_version=data_version).reader
        assert np.array_equal(reader.load_sample(0).decoded.image, expected)
