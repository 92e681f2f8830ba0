"""Exports a statically quantized ONNX file, and measures what the quantization costs."""

import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from timm_hdarts.data.identity import match_images
from timm_hdarts.data.loader import Loader
from timm_hdarts.data.splits import DataSource
from timm_hdarts.errors import HdartsError, InputError
from timm_hdarts.interop.classifier import create_session, wrap_session
from timm_hdarts.interop.onnx import require_exportable, serialize_network
from timm_hdarts.reporting.error_analysis import Accuracy
from timm_hdarts.training.config import RunOptions, Settings
from timm_hdarts.training.distributed import DistributedContext, select_device
from timm_hdarts.training.evaluation import Evaluator
from timm_hdarts.training.predictions import summarize_subsets
from timm_hdarts.utils.logging import logger
from timm_hdarts.utils.outputs import ONNX_MODEL, write_output_file

MAX_CALIBRATION_IMAGES = 256
_BATCH_SIZE = 8  # calibration may hold all activations of a batch at once


@dataclass(frozen=True)
class Quantization:
    """The result of `export_int8`. Both accuracies are ONNX Runtime's, on the same images.

    Attributes:
        float_accuracy: The accuracy of the float32 graph.
        int8_accuracy: The accuracy of the written file.
        float_bytes: The size of the float32 graph.
        int8_bytes: The size of the written file.
        calibration_images: The number of training images that set the ranges of the activations.
    """

    float_accuracy: Accuracy
    int8_accuracy: Accuracy
    float_bytes: int
    int8_bytes: int
    calibration_images: int


def export_int8(
    model: str | os.PathLike[str],
    file: str | os.PathLike[str],
    data: DataSource,
    *,
    limit: int | None = None,
    options: RunOptions | None = None,
) -> Quantization:
    """Like `export_onnx`, with 8-bit weights and activations. It runs on the CPU.

    Args:
        model: A model directory, a run directory, `hf-hub:USER/REPO` or a timm name with pretrained weights.
        file: The .onnx file to write.
        data: The dataset. Its training images calibrate the graph, and those that `evaluate` takes measure it.
        limit: The maximum number of images of each split.
        options: The workers, and the options that locate and read `data`.
    """
    require_exportable(file)
    Settings(limit=limit)
    context = DistributedContext(select_device("cpu"))
    evaluator = Evaluator(model, data, options or RunOptions(), context, limit=limit)
    training = evaluator.dataset.load_training()[0]
    calibration = evaluator.create_loader(training.subsample(min(limit or len(training), MAX_CALIBRATION_IMAGES)))
    calibration = _separate_calibration_images(evaluator, calibration)
    float_content = serialize_network(evaluator.network, evaluator.bit_depth)[0]
    int8_content = _quantize_graph(float_content, calibration)
    float_accuracy, int8_accuracy = (
        summarize_subsets(
            evaluator.score_images(wrap_session(create_session(x)), _BATCH_SIZE), evaluator.excluded_count
        )
        for x in (float_content, int8_content)
    )
    write_output_file(file, int8_content, ONNX_MODEL)
    sizes = len(float_content), len(int8_content)
    return Quantization(float_accuracy, int8_accuracy, *sizes, len(calibration.dataset.subset))


def _separate_calibration_images(evaluator: Evaluator, calibration: Loader) -> Loader:
    """Returns the calibration images, and leaves none of them in `evaluator`.

    The two overlap if the dataset has no splits, and the model had another holdout or was trained on other images.
    """
    images = evaluator.loaders[0].dataset
    is_scored = match_images(calibration.dataset.hashes, images.hashes)
    if is_scored.any() and not is_scored.all():  # the images that the model has not seen are the scarce ones
        return evaluator.create_loader(calibration.dataset.subset.select(~is_scored))
    is_shared = match_images(images.hashes, calibration.dataset.hashes)
    if is_shared.all():
        raise InputError(f"all {len(is_shared):,} {images.subset.name} images are also calibration images")
    if is_shared.any():
        logger.info(f"{is_shared.sum():,} calibration images are left out of the accuracy.")
        evaluator.loaders = [evaluator.create_loader(images.subset.select(~is_shared))]
    return calibration


def _quantize_graph(content: bytes, calibration: Loader) -> bytes:
    import onnx
    from onnxruntime import quantization

    logger.info(f"Calibrating on {len(calibration.dataset.subset):,} training images.")
    indices = np.arange(len(calibration.dataset.subset))
    batches = np.split(indices, range(_BATCH_SIZE, len(indices), _BATCH_SIZE))
    inputs = ({"images": images.contiguous().numpy()} for images, _ in calibration.load_batches(batches))
    with tempfile.TemporaryDirectory() as directory, _isolate_root_logger():
        float_path, folded_path, int8_path = (Path(directory, f"{name}.onnx") for name in ("float", "folded", "int8"))
        float_path.write_bytes(content)
        try:
            quantization.quant_pre_process(float_path, folded_path, skip_symbolic_shape=True)
            quantization.quantize_static(
                folded_path,
                int8_path,
                SimpleNamespace(get_next=lambda: next(inputs, None)),
                activation_type=quantization.QuantType.QUInt8,
                per_channel=True,
                reduce_range=True,  # with all 8 bits of a weight, the kernels for x86 CPUs without VNNI saturate
            )
        except (HdartsError, OSError):
            raise
        except Exception as error:  # the quantizer raises many types for a graph that it does not support
            raise HdartsError(f"ONNX Runtime cannot quantize this model: {str(error)[:1000]}") from None
        quantized = onnx.load(int8_path)
    # Preprocessing imports every operator domain of ONNX Runtime, which other runtimes need not know.
    domains = {node.domain for node in quantized.graph.node}
    for opset in [opset for opset in quantized.opset_import if opset.domain not in domains]:
        quantized.opset_import.remove(opset)
    return quantized.SerializeToString()


@contextmanager
def _isolate_root_logger() -> Iterator[None]:
    """The quantizer calls `logging.info`, which installs a handler if the root logger has none."""
    logging.root.addHandler(handler := logging.NullHandler())
    try:
        yield
    finally:
        logging.root.removeHandler(handler)
