import logging

import pytest
import torch
from torch import nn

from tests import runners
from tests.backends.models import create_small_model, run_portable
from timm_hdarts import FallbackError, HdartsNet, use_backend
from timm_hdarts.backends import dispatch
from timm_hdarts.layers.drop_path import DeviceDropPath


def run_with_hook(model, images):
    model.cells[0].register_forward_hook(lambda *_: None)
    model(images)


def run_with_unknown_layer(model, images):
    model.cells[0].preprocess0[0] = nn.GELU()
    model(images)


def run_with_checkpointing(model, images):
    model.set_grad_checkpointing()
    model(images)


FALLBACKS = {
    "dtype torch.float64": lambda model, images: model.double()(images.double()),
    "CPU autocast": torch.autocast("cpu")(lambda model, images: model(images)),
    "a Cell module has a hook": run_with_hook,
    "GELU has no fused kernel": run_with_unknown_layer,
    "gradient checkpointing": run_with_checkpointing,
    "torch.func": lambda model, images: torch.vmap(model.eval())(images[None]),
    "create_graph=True": lambda model, images: torch.autograd.grad(
        model(images).sum(), model.stem[0][0].weight, create_graph=True
    ),
    "shape changes": lambda model, images: [model(images[:, :, size:]) for size in range(5)],
}


@pytest.mark.parametrize("reason", FALLBACKS)
def test_fallback_is_logged_once_and_raises_when_strict(reason, caplog):
    def run_model():
        FALLBACKS[reason](HdartsNet("darts_v2", depth=5, channels=2), torch.randn(2, 3, 8, 8))

    dispatch._log_fallback_once.cache_clear()
    with caplog.at_level(logging.INFO, "timm_hdarts"):
        with use_backend("portable", strict=True):
            run_model()
        assert not caplog.messages
        for _ in range(2):
            run_model()
    assert len(caplog.messages) == 1 and reason in caplog.messages[0]
    with use_backend("fused", strict=True), pytest.raises(FallbackError, match=reason):
        run_model()


@pytest.mark.parametrize(("command", "settings"), [("search", {"order": 2}), ("train", {"recipe": "strong"})])
def test_complete_run_never_falls_back(command, settings, images, tmp_path):
    with use_backend("fused", strict=True):
        assert runners.run_command(command, images, tmp_path, settings | {"epochs": 1}).result.exists()


def test_function_transforms_and_autocast_use_portable_backend(kernel_calls):
    model, images = create_small_model().eval(), torch.randn(2, 3, 8, 8)
    torch.testing.assert_close(torch.vmap(model)(images[:, None])[:, 0], run_portable(model, images))
    with torch.autocast("cpu", torch.bfloat16):
        assert model(images).dtype == torch.bfloat16
    assert not kernel_calls


def test_invalid_input_raises_pytorch_error():
    with pytest.raises(RuntimeError, match="3 channels"):
        create_small_model()(torch.randn(2, 4, 8, 8))
    with pytest.raises(ValueError, match="more than 1 value"):
        create_small_model()(torch.randn(1, 3, 4, 4))


def test_device_drop_path_is_fused_but_its_subclass_is_not():
    class CustomDropPath(DeviceDropPath):
        pass

    model, images, drop_path = create_small_model(), torch.randn(6, 3, 8, 8), DeviceDropPath(torch.ones(()))
    for cell in model.cells:
        cell.drop_path = drop_path
    with use_backend("fused", strict=True):
        logits = model(images)
        assert torch.equal(model(images), logits)
        drop_path.keep_prob.fill_(0.5)
        assert not torch.equal(model(images), logits)
        model.cells[0].drop_path = CustomDropPath(torch.ones(()))
        with pytest.raises(FallbackError, match="CustomDropPath has no fused kernel"):
            model(images)
