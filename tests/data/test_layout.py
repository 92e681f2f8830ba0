import os
import shutil
import unicodedata

import numpy as np
import pytest

from tests.helpers import write_images
from timm_hdarts import InputError
from timm_hdarts.data.cache import compute_fingerprints
from timm_hdarts.data.columns import ColumnNames
from timm_hdarts.data.splits import DatasetSplits

CLASSES = ["blue", "green", "red"]


def write_layout(root, counts, files=None):
    """`{}` in a key of `counts` stands for each class."""
    write_images(root, {pattern.format(name): count for pattern, count in counts.items() for name in CLASSES})
    for name, content in (files or {}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content)
    return root


@pytest.mark.parametrize(
    "counts",
    [
        {"train/{}": 2, "test/{}": 1},
        {"train_set/{}": 2, "test_set/{}": 1},
        {"TrainData/{}": 2, "ValidationData/{}": 1},
        {"train2017/{}": 2, "val2017/{}": 1},
        {"seg_train/seg_train/{}": 2, "seg_test/seg_test/{}": 1, "seg_pred": 4},
        {"{}/train": 2, "{}/test": 1},
        {"train/{}/images": 2, "val": 5, "test/{}": 1},
        {"train/{}": 2, "val/unknown": 5, "test/{}": 1},
    ],
    ids=lambda counts: " ".join(counts),
)
def test_clear_layout_is_read(counts, tmp_path):
    training, validation = DatasetSplits(write_layout(tmp_path, counts)).load_training_and_validation()
    assert (training.classes, training.labels.tolist(), validation.labels.tolist()) == (
        CLASSES,
        [0, 0, 1, 1, 2, 2],
        [0, 1, 2],
    )


@pytest.mark.parametrize(
    ("counts", "files", "classes"),
    [
        ({"{}": 2, "train": 2}, {}, [*CLASSES, "train"]),
        ({"{}": 2, "bullet_train/a": 2, "test_tube/a": 2}, {}, ["blue", "bullet_train", "green", "red", "test_tube"]),
        ({"test_negative": 2, "test_positive": 2}, {}, ["test_negative", "test_positive"]),
        ({"mask": 2, "no_mask": 2}, {}, ["mask", "no_mask"]),
        ({"class_1": 2, "class_2": 2}, {}, ["class_1", "class_2"]),
        ({"{}/indoor": 2, "{}/outdoor": 2}, {}, CLASSES),
        ({"a": 3, "b": 1}, {"labels.csv": "file,label\n001.png,x\n002.png,x\n"}, ["a", "b"]),
        ({"a": 3, "b": 1}, {"credits.csv": "file,author\n001.png,x\n002.png,y\n", "empty.csv": ""}, ["a", "b"]),
        ({"a": 3, "b": 1}, {"credits.csv": "file,author\n001.png,Doe, J\n002.png,y\n"}, ["a", "b"]),
        ({"train_set/{}": 2}, {}, CLASSES),
    ],
)
def test_classes_that_resemble_other_layouts_are_read(counts, files, classes, tmp_path):
    assert DatasetSplits(write_layout(tmp_path, counts, files)).load_training()[0].classes == classes


@pytest.mark.parametrize(
    ("counts", "files", "message"),
    [
        ({}, {}, "no class directories"),
        ({"a": 3}, {}, "two or more"),
        ({"train": 2, "val": 2}, {}, "no class directories.*Move each image"),
        ({"train_images": 2, "test_images": 2}, {"train.csv": ""}, r"train\.csv is not a CSV"),
        ({"train": 2, "test": 2}, {"train.csv": "", "records/shard.txt": ""}, r"train\.csv is not a CSV"),
        ({"part_1": 2, "part_2": 2}, {}, "parts of a dataset"),
        ({"fold1/{}": 2, "fold2/{}": 2}, {}, "parts of a dataset"),
        ({"a": 3, "b": 1}, {"t.csv": "\ufeffid;Label\r\n001;x\r\n002;y\r\n"}, r"t\.csv differ from the directories"),
        (
            {"a": 3, "b": 1},
            {"t.csv": "My labels\n\nfile,class\na/001.png,x\na/002.png,y\n"},
            "differ from the directories",
        ),
        ({"{}": 2, "dataset/{}": 2}, {}, "dataset would be one class"),
        ({"{}": 2, "copy/train/{}": 2, "copy/test/{}": 2}, {}, "copy would be one class"),
        ({"raw/train/{}": 2, "raw/test/{}": 2, "new/train/{}": 2, "new/test/{}": 2}, {}, "holds the splits"),
        ({"{}/images": 2, "{}/masks": 2}, {}, "'masks' beside 'images'"),
        ({"images": 2, "masks": 2}, {}, "'masks' beside 'images'"),
        ({"{}": 2}, {"red/001_mask.png": ""}, r"001_mask\.png looks like the mask of 001\.png"),
        ({"train/{}": 2, "val": 6, "val/{}": 1}, {}, r"6 image\(s\) outside any class directory: '000.png'"),
        ({"train/{}": 2, "val/images": 3}, {"val/val_annotations.txt": ""}, r"val_annotations\.txt is not a CSV"),
        ({"train_a/{}": 2, "train_b/{}": 2, "test/{}": 1}, {}, "could both be the train split"),
        ({"trainval/{}": 2, "test/{}": 1}, {}, "look like splits"),
        ({"train_set/{}": 2, "test_set/{}": 1, "samples": 1, "figures": 1}, {}, "look like splits"),
        ({"train/{}": 2, "car/red": 2}, {}, "one class beside 'car'"),
        ({"entrenamiento/{}": 2, "prueba/{}": 1}, {}, "could be splits or classes.*rename.*--split-column none"),
        ({"a/{}": 1, "b/{}": 1, "c/{}": 1, "samples": 1}, {}, "could be splits or classes"),
        ({"a/cat": 3, "a/dog": 3, "b/cat": 1, "b/dog": 1, "c/cat": 1, "c/dog": 1}, {}, "could be splits or classes"),
        ({}, {"data/train-00000-of-00001.parquet": "", "README.md": ""}, "give hfds//.* as the data"),
        (
            {"{}": 2},
            {"t.csv": "file,is_valid\na.jpg,True\nb.jpg,False\n"},
            "assign images to splits, but names no file",
        ),
        ({}, {"images.zip": ""}, r"Give .*images\.zip as the data"),
    ],
)
def test_misleading_layout_is_refused(counts, files, message, tmp_path):
    with pytest.raises(InputError, match=message):
        DatasetSplits(write_layout(tmp_path, counts, files)).load_training_and_validation()


def test_classes_with_the_same_subdirectories_are_read_once_settled(tmp_path):
    write_layout(tmp_path / "train", {"cat/{}": 1, "dog/{}": 1})
    for dataset in (DatasetSplits(tmp_path), DatasetSplits(tmp_path / "train", columns=ColumnNames(split="none"))):
        assert dataset.load_evaluation()[0].classes == ["cat", "dog"]


def test_unlabeled_validation_split_is_replaced_by_holdout(tmp_path, caplog):
    training, validation = DatasetSplits(
        write_layout(tmp_path, {"train/{}": 2, "val": 3})
    ).load_training_and_validation()
    assert validation.name == "held-out" and len(training) + len(validation) == 6
    assert "val has no class directories, so its images have no labels" in caplog.text


def test_split_is_selected_by_name(tmp_path):
    dataset = DatasetSplits(write_layout(tmp_path / "a", {"train_set/{}": 2, "test_set/{}": 1}))
    sizes = [list(map(len, dataset.load_evaluation(name))) for name in (None, "train", "Test_Set", "all")]
    assert sizes == [[3], [6], [3], [3, 6]]
    assert (
        len(DatasetSplits(write_layout(tmp_path / "b", {"train/{}": 2, "car/red": 4})).load_evaluation("car")[0]) == 4
    )
    with pytest.raises(InputError, match="has no val split; it has no splits"):
        DatasetSplits(tmp_path / "a/test_set/red").load_evaluation("val")
    with pytest.raises(InputError, match="not a directory"):
        DatasetSplits(tmp_path / "missing")


def test_reader_ignores_hidden_files_and_normalizes_unicode(tmp_path):
    clean = write_images(tmp_path / "clean", {"café": 3, "class10": 2, "class2": 2})
    messy = shutil.copytree(clean, tmp_path / "messy")
    (messy / "café").rename(messy / unicodedata.normalize("NFD", "café"))
    for name in (".DS_Store", "class2/._000.png", "class2/Thumbs.db", "notes.txt", "__MACOSX/class2/000.png"):
        (messy / name).parent.mkdir(parents=True, exist_ok=True)
        (messy / name).write_bytes(b"\0\1")
    shutil.copytree(clean / "class2", messy / ".ipynb_checkpoints")
    shutil.copytree(clean / "class2", messy / "class2/.ipynb_checkpoints")
    (messy / "empty").mkdir()
    (messy / "class10/loop").symlink_to(messy)
    actual, expected = (DatasetSplits(root).load_evaluation()[0] for root in (messy, clean))
    assert np.array_equal(compute_fingerprints(actual), compute_fingerprints(expected))
    assert np.array_equal(actual.labels, expected.labels)
    assert actual.classes == ["café", "class2", "class10"]  # timm's order


@pytest.mark.parametrize("data_version", [1, 2])
def test_undecodable_class_names_stay_distinct(data_version, tmp_path):
    names = [os.fsdecode(name.encode("cp1251")) for name in ("кот", "пёс")]
    write_images(tmp_path, {f"{split}/{name}": 1 for split in ("train", "val") for name in names})
    training, validation = DatasetSplits(tmp_path, data_version=data_version).load_training_and_validation()
    assert len(set(training.classes)) == 2 and training.labels.tolist() == validation.labels.tolist() == [0, 1]


def test_classes_that_differ_between_splits_are_named(tmp_path, caplog):
    write_images(tmp_path / "train", {"cat": 2, "dog": 2, "eel": 2})
    write_images(tmp_path / "val", {"cat": 1, "eel": 1})
    assert DatasetSplits(tmp_path).load_training_and_validation()[1].labels.tolist() == [0, 2]
    assert "lack these classes: 'dog'" in caplog.text
    write_images(tmp_path / "val", {"Dog": 1})
    with pytest.raises(InputError, match="val images: 'Dog'; only in the training images: 'dog'"):
        DatasetSplits(tmp_path).load_training_and_validation()
