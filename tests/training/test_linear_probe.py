from dataclasses import replace

import pytest
import timm
import torch
from torch.nn import functional

from timm_hdarts import HdartsNet, api
from timm_hdarts.data.cache import preprocess_dataset
from timm_hdarts.data.config import DataConfig
from timm_hdarts.data.loader import Loader
from timm_hdarts.training import linear_probe
from timm_hdarts.training.distributed import DistributedContext
from timm_hdarts.training.linear_probe import fit_logistic_regression, initialize_classifier

CPU = DistributedContext(torch.device("cpu"))
FINETUNE = api.RECIPES["finetune"]
TINY_VIT = {"img_size": 32, "depth": 1, "embed_dim": 24, "num_classes": 3}
MODELS = {
    "hdarts": lambda: HdartsNet("darts_v2", depth=5, channels=4, num_classes=3),
    "convolutional_classifier": lambda: timm.create_model("dla46_c", num_classes=3),
    "no_batch_norm": lambda: timm.create_model("test_vit", **TINY_VIT),
    "two_classifiers": lambda: timm.create_model("deit_tiny_distilled_patch16_224", **TINY_VIT),
    "two_layers_in_one_classifier": lambda: timm.create_model("repvit_m0_9", num_classes=3, depth=(1, 1, 1, 1)),
}


@pytest.fixture(scope="module")
def loader(images):
    subset = api.RunOptions().open_dataset(images).load_training_and_validation(None)[0]
    return Loader(preprocess_dataset(subset, DataConfig((3, 36, 36)), True), [0.5] * 3, [0.25] * 3, CPU.device, 0)


def compute_logits(model, loader):
    images, labels = next(loader.load_batches([torch.arange(len(loader.dataset.subset)).numpy()]))
    return model(images[..., 2:-2, 2:-2]), labels


@pytest.mark.parametrize("has_bias", [True, False])
@pytest.mark.parametrize("scale", [1e-3, 50])
def test_regression_is_a_stationary_point_at_any_scale(scale, has_bias):
    labels = torch.randint(3, (60,))
    embeddings = scale * (torch.randn(60, 5) + labels[:, None] + 2)
    weight, bias = fit_logistic_regression(embeddings, labels, 3, 0.1, has_bias)
    residuals = functional.linear(embeddings, weight, bias).softmax(1) - (0.9 * functional.one_hot(labels) + 0.1 / 3)
    std = (embeddings - has_bias * embeddings.mean(0)).std()
    assert (residuals.T @ embeddings / std / 60 + 2e-2 * std * weight).abs().max() < 2e-3
    assert (residuals.mean(0) if has_bias else bias).abs().max() < 1e-3


def test_constant_embeddings_give_the_class_frequencies():
    embeddings = torch.rand(7).expand(12, 7)
    weight, bias = fit_logistic_regression(embeddings, torch.tensor([0] * 9 + [1] * 3), 2)
    probabilities = functional.linear(1.001 * embeddings[0], weight, bias).softmax(0)
    assert probabilities.tolist() == pytest.approx([0.75, 0.25], abs=1e-2)


@pytest.mark.parametrize("name", MODELS)
def test_probe_fits_the_classes_and_changes_only_the_classifier(name, loader):
    model = MODELS[name]()
    initial = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    initialize_classifier(model, loader, (32, 32), 20, FINETUNE, CPU, "fp32")
    logits, labels = compute_logits(model, loader)
    assert torch.equal(logits.argmax(1), labels)
    assert functional.cross_entropy(logits, labels) < 0.2
    changed = [key for key, tensor in model.state_dict().items() if not torch.equal(tensor, initial[key])]
    assert len(changed) == (4 if name.startswith("two") else 2)


def test_probe_uses_batch_statistics_unless_they_are_frozen(loader):
    model = timm.create_model("test_resnet", num_classes=3)
    initialize_classifier(model, loader, (32, 32), 12, replace(FINETUNE, freeze_batch_norm=False), CPU, "fp32")
    logits, labels = compute_logits(model.train(), loader)
    assert functional.cross_entropy(logits, labels) < 0.2


def test_probe_reads_at_most_max_images(loader, monkeypatch):
    monkeypatch.setattr(linear_probe, "MAX_IMAGES", 15)
    model = MODELS["no_batch_norm"]()
    batch_sizes = []
    model.register_forward_pre_hook(lambda _, arguments: batch_sizes.append(len(arguments[0])))
    initialize_classifier(model, loader, (32, 32), 7, FINETUNE, CPU, "fp32")
    assert batch_sizes == [8, 7]
    logits, labels = compute_logits(model, loader)
    assert torch.equal(logits.argmax(1), labels)


def test_classifier_above_max_classes_starts_at_zero(loader, monkeypatch):
    monkeypatch.setattr(linear_probe, "MAX_CLASSES", 2)
    model = MODELS["no_batch_norm"]()
    initialize_classifier(model, loader, (32, 32), 8, FINETUNE, CPU, "fp32")
    assert not compute_logits(model, loader)[0].any()


@pytest.mark.parametrize("rank", [0, 1])
def test_each_process_embeds_its_share(rank, loader, monkeypatch):
    reduced = []
    monkeypatch.setattr(DistributedContext, "all_reduce_sum", lambda _, tensor: reduced.append(tensor) or tensor)
    monkeypatch.setattr(DistributedContext, "broadcast_tensors", lambda *_: None)
    model = MODELS["no_batch_norm"]()
    for context in (CPU, DistributedContext(CPU.device, rank, 2)):
        initialize_classifier(model, loader, (32, 32), 10, FINETUNE, context, "fp32")
    expected, actual = reduced
    expected[1 - rank :: 2] = 0
    torch.testing.assert_close(actual, expected)
