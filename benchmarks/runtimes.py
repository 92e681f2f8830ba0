"""The deployment runtimes that inference is compared with. Each runs a static ONNX export on PyTorch's threads."""

import io
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from timm_hdarts import use_backend


def _load_onnxruntime(content: bytes) -> Callable[[Any], Any]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    return lambda images: session.run(None, {"images": images})[0]


def _load_openvino(content: bytes) -> Callable[[Any], Any]:
    import openvino

    core = openvino.Core()
    config = {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "INFERENCE_PRECISION_HINT": "f32"}
    request = core.compile_model(core.read_model(io.BytesIO(content)), "CPU", config).create_infer_request()
    return lambda images: request.infer([images], share_inputs=True)[0]


RUNTIMES = {"onnxruntime": _load_onnxruntime, "openvino": _load_openvino}


def create_runtime_step(name: str, model: nn.Module, images: Tensor) -> Callable[[], Any]:
    """Returns one inference call, after checking its logits against those of `model`."""
    buffer, images = io.BytesIO(), images.contiguous()
    with use_backend("portable"), torch.no_grad():
        expected = model(images)
        torch.onnx.export(model, (images,), buffer, dynamo=False, input_names=["images"])
    infer, array = RUNTIMES[name](buffer.getvalue()), images.numpy()
    torch.testing.assert_close(torch.from_numpy(infer(array)), expected, rtol=1e-3, atol=1e-3)
    return lambda: infer(array)
