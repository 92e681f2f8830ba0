"""Checkpoints in the layouts of XNAS and FairDARTS, made from the outputs of the DARTS authors' code."""

import re

import onnxruntime
import pytest
import torch
from safetensors.torch import load_file

from tests.helpers import FIXTURES
from tests.interop.test_convert import load_directory
from timm_hdarts import WeightsError, api, load_genotype, use_backend

WEIGHTS = load_file(FIXTURES / "darts_v2_imagenet.safetensors")
EXPECTED = load_file(FIXTURES / "darts_v2_imagenet.expected.safetensors")
IMAGES = EXPECTED["input_times_4"].float() / 4
REDUCTION_INDICES = (2, 5)
# The output and hidden channels of the first six of the eight cells.
SE_SIZES = [(16, 4), (16, 4), (32, 4), (32, 4), (32, 4), (64, 8)]


def convert_weights(weights, directory, genotype="darts_v2"):
    torch.save({"state_dict": weights}, directory / "w.pt")
    api.convert(directory / "w.pt", directory / "model", genotype)
    return load_directory(directory / "model")


def create_se_weights(sizes):
    weights = {}
    for index, (channels, hidden_channels) in enumerate(sizes):
        weights[f"cells_SE.{index}.fc.0.weight"] = torch.randn(hidden_channels, channels)
        weights[f"cells_SE.{index}.fc.2.weight"] = torch.randn(channels, hidden_channels)
    return weights


def test_xnas_layout_keeps_squeeze_excite_through_config_and_onnx(tmp_path):
    (tmp_path / "plain").mkdir()
    reference, se_weights = convert_weights(WEIGHTS, tmp_path / "plain"), create_se_weights(SE_SIZES)
    for index in range(len(SE_SIZES)):
        fc1, fc2 = (se_weights[f"cells_SE.{index}.fc.{layer}.weight"] for layer in (0, 2))
        reference.cells[index].register_forward_hook(
            lambda _, __, x, fc1=fc1, fc2=fc2: x * ((x.mean((2, 3)) @ fc1.T).relu() @ fc2.T).sigmoid()[..., None, None]
        )
    with use_backend("portable"), torch.no_grad():
        expected = reference(IMAGES)
        torch.testing.assert_close(convert_weights(WEIGHTS | se_weights, tmp_path)(IMAGES), expected)
    assert (expected - EXPECTED["logits"]).abs().max() > 1e-3
    api.export_onnx(tmp_path / "model", tmp_path / "m.onnx")
    logits = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"images": IMAGES.numpy()})[0]
    torch.testing.assert_close(torch.from_numpy(logits), expected, rtol=0, atol=1e-4)


def test_stem_width_is_inferred(tmp_path):
    """Channels that are always zero widen the stem from 4 to 8 without changing the logits."""
    weights = dict(WEIGHTS)
    for name, tensor in WEIGHTS.items():
        if name.startswith("stem"):
            tensor = torch.cat([tensor, torch.zeros_like(tensor)])
        if tensor.ndim == 4 and re.match(r"stem0\.3|stem1|cells\.0\.preprocess|cells\.1\.preprocess0", name):
            tensor = torch.cat([tensor, torch.zeros_like(tensor)], dim=1)
        weights[name] = tensor
    model = convert_weights(weights, tmp_path)
    assert (model.channels, model.stem_channels) == (4, 8)
    torch.testing.assert_close(model(IMAGES), EXPECTED["logits"], rtol=0, atol=1e-4)


def test_fairdarts_layout_with_an_empty_node(tmp_path):
    states = [0, 1, 2, 4, 5, 6]  # node 3 has no edges
    cells = load_genotype("darts_v2").cells
    triples = {
        kind: [(edge.operation, states[2 + index // 2], states[edge.source]) for index, edge in enumerate(cell.edges)]
        for kind, cell in (("normal", cells["low_normal"]), ("reduce", cells["low_reduce"]))
    }

    def rename_edge(match):
        _, node, source = triples["reduce" if int(match[1]) in REDUCTION_INDICES else "normal"][int(match[2])]
        return f"cells.{match[1]}._ops.{node}.{source}.0."

    weights = {re.sub(r"cells\.(\d+)\._ops\.(\d+)\.", rename_edge, name): tensor for name, tensor in WEIGHTS.items()}
    genotype = {kind: edges[::-1] for kind, edges in triples.items()}
    genotype |= {"normal_concat": range(2, 7), "reduce_concat": range(2, 7)}
    logits = convert_weights(weights, tmp_path, genotype)(IMAGES)
    torch.testing.assert_close(logits, EXPECTED["logits"], rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"attention.weight": torch.zeros(2)}, "lack with any genotype, such as attention.weight"),
        ({"stem0.0.weight": torch.zeros(2, 3, 7, 7)}, "stem is neither"),
        (create_se_weights([(16, 2)]), "squeeze-and-excitation has other positions or widths"),
        ({"cells.1.preprocess1.op.1.weight": torch.zeros(8, 16, 1, 1)}, "reduction cells are not at"),
    ],
)
def test_error_does_not_blame_a_correct_genotype(changes, message, tmp_path):
    with pytest.raises(WeightsError, match=message) as error:
        convert_weights(WEIGHTS | changes, tmp_path)
    assert "do not fit this genotype" not in str(error.value)
