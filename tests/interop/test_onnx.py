import json
import logging
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
import timm
import torch
from PIL import Image

from timm_hdarts import api
from timm_hdarts.data.cache import compute_hashes
from timm_hdarts.errors import HdartsError
from timm_hdarts.interop import onnx as onnx_export
from timm_hdarts.interop import quantization
from timm_hdarts.models.io import save_model
from timm_hdarts.workflows.predict import predict


class ConstantBatchNetwork(torch.nn.Conv2d):
    """Tracing records `int(x.shape[0])` as a constant, while `torch.export` keeps the size symbolic."""

    num_classes = 2

    def __init__(self):
        super().__init__(3, 2, 4)
        self.pretrained_cfg = {"input_size": (3, 4, 4)}

    def forward(self, x):
        return super().forward(x).reshape(int(x.shape[0]) if torch.jit.is_tracing() else x.shape[0], -1)


def test_export_uses_dynamo_only_if_the_traced_graph_is_wrong(trained_run_directory, tmp_path, monkeypatch):
    network = ConstantBatchNetwork().eval()
    content = onnx_export.serialize_network(network, None)[0]
    images = torch.randn(5, 3, 4, 4)
    logits = onnxruntime.InferenceSession(content).run(None, {"images": images.numpy()})[0]
    np.testing.assert_allclose(logits, network(images).detach(), atol=1e-5)
    assert b"site-packages" not in content
    monkeypatch.delattr(onnx_export, "_export_with_dynamo")
    assert api.export_onnx(trained_run_directory, tmp_path / "m.onnx") < 1e-5


def test_int8_reports_the_accuracy_of_the_written_file(trained_run_directory, images, tmp_path, monkeypatch):
    calibration_names, quantize_graph = [], quantization._quantize_graph

    def record_calibration(content, loader):
        subset = loader.dataset.subset
        calibration_names.extend(map(subset.reader.get_image_name, subset.indices))
        return quantize_graph(content, loader)

    monkeypatch.setattr(quantization, "_quantize_graph", record_calibration)
    monkeypatch.setattr(logging.root, "handlers", [])
    data = shutil.copytree(images, tmp_path / "data")
    shutil.move(data / "test/red/000.png", data / "test/blue/wrong.png")
    result = quantization.export_int8(trained_run_directory, tmp_path / "m.onnx", data)
    assert sorted(calibration_names) == sorted(map(str, data.glob("train/*/*"))) and not logging.root.handlers
    assert result.float_accuracy == api.evaluate(trained_run_directory, data)
    assert result.int8_accuracy.confusion_matrix == [[5, 0, 1], [0, 4, 0], [0, 0, 3]]
    assert result.int8_bytes == (tmp_path / "m.onnx").stat().st_size
    for actual, expected in zip(
        *(predict(x, data / "test") for x in (tmp_path / "m.onnx", trained_run_directory)), strict=True
    ):
        assert actual.probabilities == pytest.approx(expected.probabilities, abs=0.05)

    stored = onnx.load(tmp_path / "m.onnx")
    onnx.checker.check_model(stored)
    assert [opset.domain for opset in stored.opset_import] == [""]
    filters = [tensor for tensor in stored.graph.initializer if len(tensor.dims) == 4]
    assert filters and all(tensor.data_type == onnx.TensorProto.INT8 for tensor in filters)
    assert json.loads({x.key: x.value for x in stored.metadata_props}["classes"]) == ["blue", "green", "red"]


def test_int8_accuracy_excludes_calibration_images(images, tmp_path):
    network = timm.create_model("test_resnet", num_classes=3)
    save_model(network, tmp_path / "model", {"input_size": (3, 12, 12)}, ["blue", "green", "red"])
    result = quantization.export_int8(tmp_path / "model", tmp_path / "m.onnx", images / "train")
    assert result.calibration_images + result.int8_accuracy.images == 48
    assert result.int8_bytes < result.float_bytes / 2


def test_int8_keeps_the_holdout_of_a_model_with_another_split(images, tmp_path):
    training = api.RunOptions().open_dataset(images / "train").load_training()[0]
    hashes = compute_hashes(api.RunOptions().open_dataset(images / "train").load_evaluation()[0])
    unseen = compute_hashes(training)[:3]
    network = timm.create_model("test_resnet", num_classes=3)
    record = np.setdiff1d(hashes, unseen)
    save_model(network, tmp_path / "model", {"input_size": (3, 12, 12)}, training.classes, None, record)
    result = quantization.export_int8(tmp_path / "model", tmp_path / "m.onnx", images / "train")
    assert (result.calibration_images, result.int8_accuracy.images) == (len(training) - 3, 3)


def test_foreign_or_damaged_onnx_file_is_named_in_error(trained_run_directory, tmp_path):
    Image.new("RGB", (4, 4)).save(tmp_path / "a.png")
    api.export_onnx(trained_run_directory, tmp_path / "m.onnx")
    stored = onnx.load(tmp_path / "m.onnx")
    stored.ClearField("metadata_props")
    for content, message in [(stored.SerializeToString(), "lacks 'preprocessing'"), (b"text", "cannot load")]:
        (tmp_path / "m.onnx").write_bytes(content)
        with pytest.raises(HdartsError, match=message):
            predict(tmp_path / "m.onnx", tmp_path / "a.png")
