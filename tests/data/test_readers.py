import os
import pickle
import pickletools
import struct

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import CIFAR10, MNIST, ImageFolder

from tests import runners
from tests.helpers import assert_same_run
from timm_hdarts import InputError
from timm_hdarts.data.cache import preprocess_dataset
from timm_hdarts.data.columns import ColumnNames
from timm_hdarts.data.config import DataConfig
from timm_hdarts.data.splits import DatasetSplits

PIXELS = np.random.default_rng(0).integers(0, 256, (20, 12, 12), dtype=np.uint8)


def assert_pixels_match(subset):
    assert (preprocess_dataset(subset, DataConfig((3, 12, 12)), True).pixels == PIXELS[: len(subset), ..., None]).all()


def test_torchvision_dataset_with_repeated_class_name(tmp_path, monkeypatch):
    (raw := tmp_path / "MNIST/raw").mkdir(parents=True)
    for prefix, count in (("train", 20), ("t10k", 10)):
        (raw / f"{prefix}-images-idx3-ubyte").write_bytes(
            struct.pack(">4i", 2051, count, 12, 12) + PIXELS[:count].tobytes()
        )
        (raw / f"{prefix}-labels-idx1-ubyte").write_bytes(
            struct.pack(">2i", 2049, count) + bytes(range(10)) * (count // 10)
        )
    monkeypatch.setattr(MNIST, "classes", ["crane", "crane", *"abcdefgh"])
    training, validation = DatasetSplits("torch/mnist", tmp_path).load_training_and_validation()
    assert (len(training), validation.labels.tolist()) == (20, list(range(10)))
    assert training.classes[:3] == ["crane (0)", "crane (1)", "a"]
    assert_pixels_match(training)
    with pytest.raises(InputError, match="Unknown torchvision dataset"):
        DatasetSplits("torch/nothing", tmp_path).load_training()


@pytest.mark.parametrize("label_columns", [["label"], ["labels"], ["fine", "coarse"]])
def test_hugging_face_columns_are_found_by_type(label_columns, tmp_path):
    datasets = pytest.importorskip("datasets")
    features = {"img": datasets.Image()} | dict.fromkeys(label_columns, datasets.ClassLabel(names=["x", "y"]))
    for split, count in (("train", 6), ("test", 2)):
        columns = {"img": list(map(Image.fromarray, PIXELS[:count]))} | dict.fromkeys(
            label_columns, [0, 1] * (count // 2)
        )
        datasets.Dataset.from_dict(columns, datasets.Features(features)).to_parquet(tmp_path / f"data/{split}.parquet")
    dataset = DatasetSplits(f"hfds/{tmp_path / 'data'}", tmp_path / "cache")
    if len(label_columns) > 1:
        with pytest.raises(InputError, match=r"2 columns of type ClassLabel, 'fine', 'coarse'.*--label-column"):
            dataset.load_training()
        dataset = DatasetSplits(dataset.name, tmp_path / "cache", columns=ColumnNames(label="coarse"))
    training, validation = dataset.load_training_and_validation()
    assert (training.classes, len(training), validation.labels.tolist()) == (["x", "y"], 6, [0, 1])
    assert_pixels_match(training)


def test_npz_arrays(tmp_path):
    arrays = {"train_images": PIXELS, "train_labels": np.arange(20)[:, None] % 3}
    np.savez(tmp_path / "a.npz", **arrays, val_images=PIXELS[:2], val_labels=[2, 1])
    training, validation = DatasetSplits(tmp_path / "a.npz").load_training_and_validation()
    assert (training.classes, validation.labels.tolist()) == (["0", "1", "2"], [2, 1])
    assert_pixels_match(training)
    for changes, message in (
        ({"train_images": PIXELS / 255}, "must be uint8"),
        ({"train_labels": np.eye(20, dtype=int)}, "one class index"),
        ({"train_labels": np.array([print] * 20)}, "allow_pickle"),
    ):
        np.savez(tmp_path / "a.npz", **arrays | changes)
        with pytest.raises(InputError, match=message):
            DatasetSplits(tmp_path / "a.npz").load_training()


@pytest.mark.parametrize(
    ("image_name", "label_name"), [("x_{}", "y_{}"), ("X_{}", "Y_{}"), ("{}_data", "{}_targets"), ("{}_x", "{}_y")]
)
def test_npz_array_names_and_unlabeled_split(image_name, label_name, tmp_path, caplog):
    arrays = {image_name.format(split): PIXELS[:4, None] for split in ("train", "val", "test")}
    arrays |= {label_name.format("train"): ["b", "a", "b", "a"], label_name.format("test"): ["b"] * 4}
    np.savez(tmp_path / "a.npz", **arrays)
    training, validation = DatasetSplits(tmp_path / "a.npz").load_training_and_validation()
    assert (training.classes, training.labels.tolist()) == (["a", "b"], [1, 0, 1, 0])
    assert (validation.name, validation.labels.tolist()) == ("test", [1] * 4)
    assert f"{image_name.format('val')} in {tmp_path / 'a.npz'} has no label array" in caplog.text
    assert_pixels_match(training)


def test_npz_without_splits(tmp_path):
    np.savez(tmp_path / "a.npz", images=PIXELS, labels=np.arange(20) % 2)
    training, validation = DatasetSplits(tmp_path / "a.npz").load_training_and_validation()
    assert (len(training) + len(validation), validation.name) == (20, "held-out")


def test_hugging_face_split_names_and_text_labels(caplog):
    datasets = pytest.importorskip("datasets")

    def create_split(kinds):
        columns = {"id": range(len(kinds)), "photo": list(map(Image.fromarray, PIXELS[: len(kinds)])), "kind": kinds}
        return datasets.Dataset.from_dict(columns)

    splits = {"test": [None, None], "dev": ["dog"], "Train2017": ["dog", "cat", "dog", None]}
    splits = datasets.DatasetDict({name: create_split(kinds) for name, kinds in splits.items()})
    training, validation = DatasetSplits(splits).load_training_and_validation()
    assert (training.classes, training.labels.tolist()) == (["cat", "dog"], [1, 0, 1])
    assert (validation.name, validation.labels.tolist()) == ("dev", [1])
    assert "the test split of the DatasetDict has no labels" in caplog.text and "1 of the train2017" in caplog.text
    assert_pixels_match(training)
    with pytest.raises(InputError, match=r"'train_a' and 'train_b' .* could both be the train split"):
        DatasetSplits({"train_a": splits["Train2017"], "train_b": splits["Train2017"]}).load_training()


CIFAR_PIXELS = np.random.default_rng(1).integers(0, 256, (12, 3072), dtype=np.uint8)
CIFAR_LABELS = [0, 1, 2, 2, 1, 0, 1, 1, 0, 2, 2, 1]
CIFAR_BATCHES = {**{f"data_batch_{x + 1}": slice(2 * x, 2 * x + 2) for x in range(5)}, "test_batch": slice(10, 12)}


def dump_as_python_2(value):
    """Python 2 wrote each bytes object with the string opcodes, which have the same arguments."""
    content = bytearray(pickle.dumps(value, protocol=3))
    for opcode, _, position in pickletools.genops(bytes(content)):
        content[position] = {"SHORT_BINBYTES": ord("U"), "BINBYTES": ord("T")}.get(opcode.name, content[position])
    return bytes(content)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("protocol", ["python 2", 2, 4, 5])
def test_cifar10_python_version_matches_torchvision(protocol, order, tmp_path, monkeypatch):
    (directory := tmp_path / "cifar-10-batches-py").mkdir()
    files = {
        name: {"labels": CIFAR_LABELS[rows], "data": CIFAR_PIXELS[rows].copy(order), "filenames": [b"a", b"b"]}
        for name, rows in CIFAR_BATCHES.items()
    }
    files["batches.meta"] = {"num_cases_per_batch": 2, "label_names": ["truck", "cat", "ship"], "num_vis": 3072}
    for name, value in files.items():
        content = dump_as_python_2(value) if protocol == "python 2" else pickle.dumps(value, protocol)
        (directory / name).write_bytes(content)
    monkeypatch.setattr("torchvision.datasets.cifar.check_integrity", lambda *_: True)
    for subset, is_training in zip(DatasetSplits(tmp_path).load_training_and_validation(), (True, False), strict=True):
        expected = CIFAR10(tmp_path, is_training)
        assert (subset.classes, subset.labels.tolist()) == (expected.classes, expected.targets)
        assert np.array_equal(subset.reader.images, expected.data)


def test_cifar_binary_versions_and_coarse_labels(tmp_path):
    records = np.column_stack([np.array(CIFAR_LABELS) // 2, CIFAR_LABELS, CIFAR_PIXELS]).astype(np.uint8)
    batch = {"data": CIFAR_PIXELS[:10], "fine_labels": CIFAR_LABELS[:10], "coarse_labels": records[:10, 0].tolist()}
    files = {
        **{f"cifar-10-batches-bin/{name}.bin": records[rows, 1:].tobytes() for name, rows in CIFAR_BATCHES.items()},
        "cifar-10-batches-bin/batches.meta.txt": b"c\nb\na\n\n",
        "cifar-100-binary/train.bin": records[:10].tobytes(),
        "cifar-100-binary/fine_label_names.txt": b"c\nb\na\n",
        "cifar-100-binary/coarse_label_names.txt": b"x\ny\n",
        "cifar-100-python/train": dump_as_python_2(batch),
        "cifar-100-python/meta": dump_as_python_2(
            {b"fine_label_names": [b"c", b"b", b"a"], b"coarse_label_names": [b"x", b"y"]}
        ),
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    for directory in tmp_path.iterdir():
        (subset,) = DatasetSplits(directory).load_evaluation("train")
        assert (subset.classes, subset.labels.tolist()) == (["c", "b", "a"], CIFAR_LABELS[:10])
        assert subset.reader.open_image(7)[0].getpixel((1, 2)) == tuple(CIFAR_PIXELS[7, 2 * 32 + 1 :: 1024])
        if "100" in directory.name:
            (subset,) = DatasetSplits(directory, columns=ColumnNames(label="coarse_labels")).load_evaluation("train")
            assert (subset.classes, subset.labels.tolist()) == (["x", "y"], records[:10, 0].tolist())
    with pytest.raises(InputError, match="give one of them"):
        DatasetSplits(tmp_path).load_training()


def test_cifar_pickle_is_not_executed(tmp_path):
    class MakesDirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "executed"),)

    (tmp_path / "meta").write_bytes(pickle.dumps({"fine_label_names": ["a", "b"]}))
    for content in (pickle.dumps({"data": MakesDirectory(), "fine_labels": [0]}), pickle.dumps(CIFAR_PIXELS)[:999]):
        (tmp_path / "train").write_bytes(content)
        with pytest.raises(InputError, match="train is not a valid CIFAR file"):
            DatasetSplits(tmp_path).load_training()
    assert not (tmp_path / "executed").exists()


@pytest.mark.parametrize(
    "dataset",
    [
        TensorDataset(torch.from_numpy(PIXELS[:, None]) / 255, torch.arange(20) % 2),
        [(pixels, index % 2) for index, pixels in enumerate(PIXELS)],
        [{"image": Image.fromarray(pixels), "label": str(index % 2)} for index, pixels in enumerate(PIXELS)],
    ],
    ids=["float tensors", "arrays", "mappings"],
)
def test_torch_dataset_items(dataset, caplog):
    splits = DatasetSplits({"train": dataset, "val": TensorDataset(torch.zeros(2, 3, 4, 4))})
    (subset,) = splits.load_evaluation("all")
    assert (subset.classes, subset.labels.tolist()) == (["0", "1"], [0, 1] * 10)
    assert "the val split of the dict has no labels" in caplog.text
    assert_pixels_match(subset)


def test_torch_datasets_train_as_their_directory_does(images, tmp_path):
    datasets = {split: ImageFolder(images / split, transforms.ToTensor()) for split in ("train", "test")}
    for data, name in ((datasets, "datasets"), (images, "directory")):
        runners.run_command("train", data, tmp_path / name, {"epochs": 1})
    assert_same_run(tmp_path / "datasets", tmp_path / "directory")
    assert DatasetSplits(Subset(datasets["train"], [0, 1])).load_evaluation()[0].classes == datasets["train"].classes


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (transforms.RandomCrop(4), "item 0 of the ImageFolder: .* remove the dataset's random transforms"),
        (transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.5, 0.2)]), "remove the dataset's normaliz"),
        (str, "must be a PIL image, a tensor or an array, not str"),
    ],
)
def test_unusable_torch_dataset_is_refused(transform, message, images):
    torch.manual_seed(0)
    with pytest.raises(InputError, match=message):
        DatasetSplits(ImageFolder(images / "train", transform)).load_training()
