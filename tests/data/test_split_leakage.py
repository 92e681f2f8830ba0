"""Generates datasets that name their test images in many ways, and checks that none of those is a training image."""

import csv
import random
from pathlib import Path

import pytest

from timm_hdarts import InputError
from timm_hdarts.data.splits import DatasetSplits

CLASS_SETS = [("cat", "dog"), ("0", "1", "2"), ("car", "train", "test tube")]
DIRECTORY_NAMES = [("train", "test"), ("TrainData", "val2017"), ("images/training", "images/valid")]
# The name of a split column, with the values of a training row and of a test row.
USUAL_COLUMNS = [
    ("split", "train", "test"),
    ("split", "trainval", "test"),
    ("Usage", "Training", "PrivateTest"),
    ("type", "TRAIN", "dev"),
    ("set", "train", "gallery"),
    ("is_valid", "False", "True"),
    ("is_test", "0", "1"),
    ("is_train", "yes", "no"),
]
UNSETTLED_COLUMNS = [("split", "0", "1"), ("split", "1", "0"), ("partition", "A", "B"), ("role", "fit", "test")]


def generate_dataset(root, rng):
    """Returns DATA, the labels of the training paths and of the test paths, and whether the rule settles the splits."""
    classes = rng.choice(CLASS_SETS)
    marker = rng.choice(["column", "column", "tables", "list", "directories"])
    layout = "splits" if marker == "directories" else rng.choice(["flat", "images", "classes", "splits"])
    has_class_directories = layout == "classes" or (layout == "splits" and rng.random() < 0.3)
    directories = {"splits": rng.choice(DIRECTORY_NAMES[: 3 - has_class_directories]), "images": ("images",) * 2}
    repeats_names = layout == "classes" and marker == "column" and rng.random() < 0.5
    samples = []
    for index in range(4 * len(classes)):
        label = classes[index % len(classes)]
        is_test = index >= 3 * len(classes)
        directory = Path(directories.get(layout, ("", ""))[is_test], label if has_class_directories else "")
        path = directory / f"{100 + index // (len(classes) if repeats_names else 1)}.png"
        (root / directory).mkdir(parents=True, exist_ok=True)
        (root / path).touch()
        samples.append((path, label, is_test))
    rng.shuffle(samples)
    format_path = rng.choice([str, lambda x: x.name, lambda x: x.stem, lambda x: root / x, lambda x: f"/old/host/{x}"])
    column = rng.choice(USUAL_COLUMNS + UNSETTLED_COLUMNS)
    rows = [
        {"image": format_path(path), "label": label, "fold": rng.randrange(3), column[0]: column[1 + is_test]}
        for path, label, is_test in samples
    ]
    test_rows = [row for row, sample in zip(rows, samples, strict=True) if sample[2]]
    training_rows = [row for row in rows if row not in test_rows]
    if layout != "splits" and rng.random() < 0.5:  # train.csv may also list the test rows
        training_rows = rows
    names = ["image", "label", *["fold"] * rng.randrange(2)]
    tables = {
        "column": [("labels.csv", [*names, column[0]], rows)],
        "tables": [("train.csv", names, training_rows), ("val.csv", names, test_rows)],
        "list": [("labels.csv", names, rows), ("splits/test.txt", ["image"], test_rows)],
        "directories": [("labels.csv", names, rows)],
    }[marker]
    if marker == "column" and not repeats_names and rng.random() < 0.3:
        tables = [("labels.csv", names, rows), ("meta/parts.csv", ["image", column[0]], rows)]
    for name, header, table_rows in tables:
        (root / name).parent.mkdir(exist_ok=True)
        with (root / name).open("w", newline="") as file:
            header = rng.sample(header, len(header))
            writer = csv.DictWriter(file, header, extrasaction="ignore", delimiter=rng.choice(",;\t"))
            writer.writeheader()
            writer.writerows(table_rows)
    data = root / "labels.csv" if len(tables) == 1 and rng.random() < 0.3 else root
    training, test = ({root / x: label for x, label, is_test in samples if is_test == y} for y in (False, True))
    return data, training, test, marker != "column" or column in USUAL_COLUMNS


def read_training_labels(data):
    dataset = DatasetSplits(data)
    subsets = dataset.load_evaluation("all")
    (subset,) = (subset for subset in subsets if subset.name in ("train", "traindata", "dataset"))
    paths = [Path(subset.reader.get_image_name(index)) for index in subset.indices]
    return {path: subset.classes[label] for path, label in zip(paths, subset.labels, strict=True)}


@pytest.mark.parametrize("seed", range(4))
def test_no_test_image_is_a_training_image(seed, tmp_path):
    for index in range(75):
        data, training, test, is_settled = generate_dataset(tmp_path / str(index), random.Random(f"{seed} {index}"))
        try:
            actual = read_training_labels(data)
        except InputError as error:
            assert not is_settled and "--split-column" in str(error)
        else:
            assert actual.keys().isdisjoint(test), data
            assert actual == training, data
