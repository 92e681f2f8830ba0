"""Exports a model to ONNX, and checks the file with ONNX Runtime."""

import io
import json
import logging
import os
import warnings
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

import torch
from timm.utils import reparameterize_model
from torch import Tensor, nn

from timm_hdarts.backends.dispatch import use_backend
from timm_hdarts.data.config import MAX_IMAGE_SIZE
from timm_hdarts.errors import HdartsError, InputError
from timm_hdarts.interop.classifier import MISSING_EXTRA_MESSAGE, create_session, describe_network, wrap_session
from timm_hdarts.models.io import load_model, load_model_metadata
from timm_hdarts.utils.outputs import ONNX_MODEL, check_output_file, write_output_file

TOLERANCE = 1e-3
_EXPORT_OPTIONS: dict[str, Any] = {"input_names": ["images"], "output_names": ["logits"], "verbose": False}
_TRACING_OPSET = 18


def export_onnx(model: str | os.PathLike[str], file: str | os.PathLike[str]) -> float:
    """Writes an ONNX graph from a batch of normalized `images` to `logits`. Returns its error relative to PyTorch.

    Args:
        model: A model directory, a run directory, `hf-hub:USER/REPO` or a timm name with pretrained weights.
        file: The .onnx file to write.
    """
    require_exportable(file)
    content, error = serialize_network(load_model(model).eval(), load_model_metadata(model).bit_depth)
    write_output_file(file, content, ONNX_MODEL)
    return error


def require_exportable(file: str | os.PathLike[str]) -> None:
    """Checks the output `file` and the optional dependencies, before any work is done."""
    if not has_onnx_extra():
        raise InputError(MISSING_EXTRA_MESSAGE)
    check_output_file(file, ONNX_MODEL)


def has_onnx_extra() -> bool:
    return all(map(find_spec, ("onnx", "onnxruntime", "onnxscript")))


def serialize_network(network: Any, bit_depth: int | None) -> tuple[bytes, float]:
    """Returns the content of a checked ONNX file, and the error of its logits relative to PyTorch's.

    Args:
        network: A timm model on the CPU, in eval mode.
        bit_depth: See `ModelMetadata.bit_depth`.
    """
    metadata = describe_network(network, bit_depth)
    input_size = metadata["preprocessing"]["input_size"]
    if max(input_size[1:]) > MAX_IMAGE_SIZE:
        raise InputError(f"the model's input size is {input_size}; the limit is {MAX_IMAGE_SIZE} pixels a side")
    images = torch.randn(3, *input_size, generator=torch.Generator().manual_seed(0))
    with use_backend("portable"), warnings.catch_warnings(action="ignore"):
        with torch.no_grad():
            expected = network(images)
        folded = reparameterize_model(network)

        def check_graph(graph: Any) -> tuple[bytes, float]:
            """Uses another batch size than the export did, which detects a size that was recorded as a constant."""
            for key, value in metadata.items():
                graph.metadata_props.add(key=key, value=json.dumps(value))
            content = graph.SerializeToString()
            error = float((wrap_session(create_session(content))(images) - expected).norm() / expected.norm())
            if not error <= TOLERANCE:
                raise HdartsError(f"ONNX Runtime's logits differ from PyTorch's by {error:.1e}, so no file was written")
            return content, error

        # The TorchScript exporter is over ten times as fast, but it is deprecated and supports fewer operators.
        with suppress(Exception):
            return check_graph(_export_with_torchscript(folded, images[:2]))
        return check_graph(_export_with_dynamo(folded, images[:2]))


def _export_with_torchscript(network: nn.Module, images: Tensor) -> Any:
    import onnx

    buffer: Any = io.BytesIO()
    axes = {name: {0: "batch"} for name in ("images", "logits")}
    torch.onnx.export(
        network, (images,), buffer, dynamo=False, dynamic_axes=axes, opset_version=_TRACING_OPSET, **_EXPORT_OPTIONS
    )
    return onnx.load_from_string(buffer.getvalue())


def _export_with_dynamo(network: nn.Module, images: Tensor) -> Any:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it lists optional packages that it could also convert
    program = torch.onnx.export(network, (images,), dynamo=True, dynamic_shapes=({0: "batch"},), **_EXPORT_OPTIONS)
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    return program.model_proto
