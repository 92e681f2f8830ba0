import base64
import io
import re
import shutil

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from timm.data import ImageNetInfo

from tests.helpers import TINY_TRAINING, write_images
from timm_hdarts import api
from timm_hdarts.errors import InputError
from timm_hdarts.models.io import save_model
from timm_hdarts.training.distributed import DistributedContext
from timm_hdarts.training.evaluation import Evaluator, Validator
from timm_hdarts.training.predictions import collect_predictions, select_top_classes

CONTEXT = DistributedContext(torch.device("cpu"))


@pytest.fixture
def mislabeled_images(tmp_path):
    """Two images of the class red are labeled as blue."""
    root = write_images(tmp_path / "data", {"blue": 3, "green": 2, "red": 4}, seed=5)
    for name in ("000", "001"):
        shutil.move(root / f"red/{name}.png", root / f"blue/wrong{name}.png")
    return root


@pytest.fixture
def evaluator(trained_run_directory, mislabeled_images):
    return Evaluator(trained_run_directory, mislabeled_images, api.RunOptions(), CONTEXT)


def test_report_shows_the_mislabeled_images(trained_run_directory, mislabeled_images, tmp_path):
    accuracy = api.evaluate(trained_run_directory, mislabeled_images, batch_size=2, report=tmp_path / "r.html")
    assert accuracy.confusion_matrix == [[3, 0, 2], [0, 2, 0], [0, 0, 2]]
    figures = re.findall(r'jpeg;base64,(.*?)" alt="(.*?)".*\n.*</strong> ([\d.]+)%', (tmp_path / "r.html").read_text())
    assert {name for _, name, _ in figures} == {"blue/wrong000.png", "blue/wrong001.png"}
    assert float(figures[0][2]) >= float(figures[1][2])
    for content, name, _ in figures:
        thumbnail = np.asarray(Image.open(io.BytesIO(base64.b64decode(content))), float)
        assert np.abs(thumbnail - np.asarray(Image.open(mislabeled_images / name))).mean() < 12


def test_report_does_not_overwrite_another_file_type(trained_run_directory, mislabeled_images):
    with pytest.raises(InputError, match=r"must end in \.html"):
        api.evaluate(trained_run_directory, mislabeled_images, report=mislabeled_images / "blue/000.png")


def test_validator_scores_images_once_whether_or_not_it_has_validated(evaluator, mislabeled_images):
    batch_sizes = []
    evaluator.network.register_forward_hook(lambda _, inputs, logits: batch_sizes.append(len(logits)))
    arguments = evaluator.network, evaluator.loaders[0], np.arange(1, 9), 8
    validator = Validator(*arguments, CONTEXT, "fp32")
    accuracy, analysis = validator.compute_accuracy(), validator.analyze_errors()
    assert batch_sizes == [8] and analysis.accuracy == accuracy
    assert {mistake.image_name for mistake in analysis.mistakes} == {"blue/wrong000.png", "blue/wrong001.png"}

    # A collective would raise here, because there is no process group.
    resumed = Validator(*arguments, DistributedContext(CONTEXT.device, 0, 2), "fp32")
    assert resumed.analyze_errors() == resumed.analyze_errors() == analysis and batch_sizes == [8, 8]
    shutil.rmtree(mislabeled_images)
    assert [mistake.thumbnail for mistake in validator.analyze_errors().mistakes] == [None, None]


@pytest.mark.parametrize("world_size", [2, 11])
def test_process_results_sum_to_the_single_process_result(evaluator, world_size, monkeypatch):
    local_results = []
    monkeypatch.setattr(DistributedContext, "all_reduce_sum", lambda _, x: local_results.append(x) or x)
    for context in [CONTEXT, *(DistributedContext(CONTEXT.device, rank, world_size) for rank in range(world_size))]:
        collect_predictions(evaluator.network, evaluator.loaders[0], np.arange(9), 2, context, "fp32")
    torch.testing.assert_close(sum(local_results[1:]), local_results[0])


def save_constant_model(directory, class_count, predicted_index, classes=None):
    network = timm.create_model("test_resnet", num_classes=class_count)
    torch.nn.init.zeros_(network.fc.weight)
    network.fc.bias.data[predicted_index] = 1
    save_model(network, directory, {"input_size": (3, 16, 16)}, classes)
    return directory


@pytest.mark.parametrize("has_names", [True, False])
def test_imagenet_model_lists_only_the_classes_with_images(has_names, tmp_path, caplog):
    model = save_constant_model(tmp_path / "model", 1000, 217, ImageNetInfo().label_names() if has_names else None)
    accuracy = api.evaluate(model, write_images(tmp_path / "data", {"n01440764": 1, "n02102040": 3}))
    assert [(entry.name, entry.top1) for entry in accuracy.per_class] == [("n01440764", 0), ("n02102040", 100)]
    assert accuracy.confusion_matrix == [[0, 1], [0, 3]]
    assert "4 images ('n01440764' 1, 'n02102040' 3)" in caplog.text
    with pytest.raises(InputError, match=r"cannot be matched.*WordNet IDs"):
        api.evaluate(model, write_images(tmp_path / "numbered", {"0": 1, "1": 1}))


@pytest.mark.parametrize(
    ("classes", "labels"), [(["0", "90", "180"], [180, 180, 90]), (None, [2, 2, 0]), (None, [3, 3, 3, 3, 1, 2])]
)
def test_integer_labels_are_matched_to_the_model(classes, labels, tmp_path):
    np.savez(tmp_path / "data.npz", images=np.zeros((len(labels), 8, 8), np.uint8), labels=labels)
    model = save_constant_model(tmp_path / "model", 3, 2, classes)
    assert api.evaluate(model, tmp_path / "data.npz").top1 == pytest.approx(200 / 3)


def test_lowest_index_wins_a_tie():
    probabilities, indices = select_top_classes(torch.zeros(1, 100), 3)
    assert indices.tolist() == [[0, 1, 2]] and probabilities[0].tolist() == pytest.approx([0.01] * 3)


def test_run_resumed_after_its_last_checkpoint_reports_the_same_errors(trained_run_directory, images, tmp_path):
    directory = shutil.copytree(
        trained_run_directory, tmp_path / "run", ignore=shutil.ignore_patterns("model", "report.html")
    )
    api.train("hdarts_cifar", images, directory, api.TrainSettings(**TINY_TRAINING | {"epochs": 10}))
    actual, expected = (
        (path / "report.html").read_text().partition("Accuracy by class")[2]
        for path in (directory, trained_run_directory)
    )
    assert "Confusion matrix" in actual and actual == expected
