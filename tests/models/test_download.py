"""Weights from their authors' URL, which here is a loopback server with a checkpoint from the DARTS authors' code."""

import hashlib
import io
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import timm
import torch
from huggingface_hub import constants
from safetensors.torch import load_file

from tests.helpers import FIXTURES
from timm_hdarts import WeightsError, load_genotype
from timm_hdarts.interop.model_card import render_model_card
from timm_hdarts.models import download, pretrained, registry
from timm_hdarts.models.io import find_pretrained_weights, load_model, load_model_metadata, save_model

NAME = "loopback_cifar"
EXPECTED = load_file(FIXTURES / "darts_v2_cifar.expected.safetensors")


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        self.server.request_count += 1
        self.send_response(self.server.status)
        self.send_header("Content-Length", str(len(self.server.checkpoint)))
        self.end_headers()
        self.wfile.write(self.server.body)


@pytest.fixture(scope="module")
def registered_server():
    buffer = io.BytesIO()
    torch.save({"model": load_file(FIXTURES / "darts_v2_cifar.safetensors"), "acc": 98.0}, buffer)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server, pytest.MonkeyPatch.context() as monkeypatch:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        server.checkpoint = buffer.getvalue()
        server.url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(pretrained, "XNAS_DIRECTORY_URL", server.url)
        entry = pretrained.create_xnas_weights("weights.t7", hashlib.sha256(server.checkpoint).hexdigest(), "12.34%")
        monkeypatch.setitem(pretrained.PRETRAINED_WEIGHTS, f"{NAME}.cifar10", entry)
        arguments = {"stem": "cifar", "depth": 8, "channels": 4, "genotype": load_genotype("darts_v2")}
        registry._add_entrypoint(NAME, arguments, NAME)
        yield server
        server.shutdown()


@pytest.fixture
def server(registered_server, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    vars(registered_server).update(request_count=0, status=200, body=registered_server.checkpoint)
    registered_server.cache_path = tmp_path / "hub/checkpoints/timm_hdarts/weights.t7"
    return registered_server


def assert_authors_logits(model):
    logits = model.eval()(EXPECTED["input_times_4"].float() / 4)
    torch.testing.assert_close(logits, EXPECTED["logits"], rtol=0, atol=1e-4)


def test_checkpoint_is_downloaded_once_and_converted(server):
    for _ in range(2):
        model = timm.create_model(NAME, pretrained=True)
    assert_authors_logits(model)
    assert server.request_count == 1 and server.cache_path.read_bytes() == server.checkpoint
    assert model.pretrained_cfg["label_names"][0] == "airplane" and "state_dict" not in model.pretrained_cfg


@pytest.mark.parametrize("fault", ["truncated", "altered", "not found", "oversized"])
def test_failed_download_is_neither_used_nor_cached(fault, server, monkeypatch):
    bodies = {"truncated": server.checkpoint[:-100], "altered": server.checkpoint[:-1] + b"x"}
    server.body = bodies.get(fault, server.checkpoint)
    server.status = 404 if fault == "not found" else 200
    if fault == "oversized":
        monkeypatch.setattr(download, "MAX_DOWNLOAD_BYTES", 1000)
    with pytest.raises(WeightsError) as error:
        timm.create_model(NAME, pretrained=True)
    assert f"{server.url}/weights.t7" in str(error.value) and str(server.cache_path) in str(error.value)
    assert not server.cache_path.exists()


def test_offline_error_names_the_path_at_which_the_file_loads(server, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    path = tmp_path / "custom/timm_hdarts/weights.t7"
    with pytest.raises(WeightsError, match=f"put it at {path}"):
        timm.create_model(NAME, pretrained=True, cache_dir=tmp_path / "custom")
    path.write_bytes(server.checkpoint[:-1])
    with pytest.raises(WeightsError, match="another SHA-256"):
        timm.create_model(NAME, pretrained=True, cache_dir=tmp_path / "custom")
    path.write_bytes(server.checkpoint)
    assert_authors_logits(timm.create_model(NAME, pretrained=True, cache_dir=tmp_path / "custom"))
    assert server.request_count == 0


def test_damaged_cache_file_is_downloaded_again(server):
    server.cache_path.parent.mkdir(parents=True)
    server.cache_path.write_bytes(server.checkpoint[:1000])
    assert_authors_logits(timm.create_model(NAME, pretrained=True))


@pytest.mark.parametrize("arguments", [{"num_classes": 3}, {"features_only": True}, {"in_chans": 1}])
def test_adapted_model_gets_the_weights_and_credit(arguments, server):
    model = timm.create_model(NAME, pretrained=True, **arguments)
    expected = load_file(FIXTURES / "darts_v2_cifar.safetensors")["cells.7._ops.0.op.1.weight"]
    assert torch.equal(getattr(model, "model", model).cells[7].edges[0][1].weight, expected)
    assert "Nayman" in model.pretrained_cfg["description"]


def test_card_credits_authors_and_quotes_accuracy_only_for_their_weights(server, tmp_path):
    def render_card(name, **arguments):
        return render_model_card(
            load_model(name, **arguments), "a/b", load_model_metadata(name), find_pretrained_weights(name)
        )

    assert "top-1 12.34% on CIFAR-10, as its authors report" in render_card(NAME)
    save_model(load_model(NAME, num_classes=2), tmp_path / "tuned", classes=["x", "y"])
    card = render_card(tmp_path / "tuned")
    assert "Nayman" in card and "derived from those weights" in card and "12.34" not in card
    assert not {"license", "description", "origin_url"} & load_model(NAME, pretrained=False).pretrained_cfg.keys()
