"""timm's backbone arguments, and `features_only` models."""

import copy
from functools import partial

import pytest
import timm
import torch
from timm.layers import BatchNormAct2d, GroupNorm1
from timm.utils import reparameterize_model
from torch import nn

from tests.reference.comparison import compute_relative_error
from timm_hdarts import Genotype, InputError, WeightsError, use_backend
from timm_hdarts.errors import FallbackError
from timm_hdarts.genotype.schema import CELL_NAMES, OPERATIONS, CellGenotype, Edge
from timm_hdarts.models.io import load_model, save_model

# Every operation, both on an input of the cell and on a node.
ALL_OPERATIONS_CELL = CellGenotype(
    tuple(tuple(Edge(operation, source) for operation in OPERATIONS) for source in (0, 1, 2)), (2, 3, 4)
)
ALL_OPERATIONS = Genotype(dict.fromkeys(CELL_NAMES, ALL_OPERATIONS_CELL))


def create_backbone(**arguments):
    return timm.create_model("hdarts_imagenet", **{"genotype": "darts_v2", "depth": 5, "channels": 4} | arguments)


@pytest.mark.parametrize(("output_stride", "reductions"), [(8, [2, 4, 8, 8, 8]), (16, [2, 4, 8, 16, 16])])
def test_subsampled_dilated_features_equal_strided_features(output_stride, reductions):
    arguments = {"genotype": ALL_OPERATIONS, "depth": 6, "features_only": True, "dtype": torch.float64}
    strided, dilated = create_backbone(**arguments), create_backbone(**arguments, output_stride=output_stride)
    dilated.load_state_dict(strided.state_dict())
    assert dilated.feature_info.reduction() == reductions
    images = torch.randn(1, 3, 128, 105, dtype=torch.float64)
    for index, (actual, expected) in enumerate(zip(dilated.eval()(images), strided.eval()(images), strict=True)):
        assert actual.shape[2] == 128 // reductions[index]
        step = 2 ** (index + 1) // reductions[index]
        assert compute_relative_error(actual[:, :, ::step, ::step], expected) < 1e-12


def test_dilated_network_supports_scripting_tracing_and_folding():
    model, images = create_backbone(genotype="amoebanet_a", output_stride=8).eval(), torch.randn(1, 3, 40, 40)
    folded = reparameterize_model(model)
    assert not any(isinstance(module, nn.BatchNorm2d) for module in folded.modules())
    for variant in (torch.jit.script(model), torch.fx.symbolic_trace(model), folded):
        torch.testing.assert_close(variant(images), model(images))


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"output_stride": 16}, "Dilated"),
        ({"act_layer": "gelu"}, "GELU"),
        ({"norm_layer": "groupnorm1"}, "GroupNorm1"),
        ({"norm_layer": BatchNormAct2d}, "BatchNormAct2d"),
    ],
)
def test_unsupported_layers_fall_back_with_reason(arguments, reason):
    model, images = create_backbone(**arguments).eval(), torch.randn(2, 3, 40, 40)
    with use_backend("fused", strict=True), pytest.raises(FallbackError, match=reason):
        model(images)
    with use_backend("portable"):
        expected = model.forward_features(images)
    assert torch.equal(model.forward_features(images), expected)
    assert compute_relative_error(reparameterize_model(model).forward_features(images), expected) < 1e-5


def test_overrides_replace_every_layer():
    model = create_backbone(norm_layer=GroupNorm1, act_layer=partial(nn.SiLU, inplace=True), bn_eps=0.5)
    model.add_aux_head()
    default = create_backbone(aux_head=True)
    for name, layer in default.named_modules():
        replacement = model.get_submodule(name)
        assert type(replacement) is {nn.ReLU: nn.SiLU, nn.BatchNorm2d: GroupNorm1}.get(type(layer), type(layer))
        assert getattr(replacement, "eps", 0.5) == 0.5
        assert not (isinstance(replacement, nn.SiLU) and replacement.inplace)


def test_fused_backend_applies_bn_momentum_and_bn_eps():
    model, reference, images = (
        create_backbone(bn_momentum=0.3, bn_eps=0.1),
        create_backbone(),
        torch.randn(4, 3, 40, 40),
    )
    reference.load_state_dict(model.state_dict())
    for layer in reference.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum, layer.eps = 0.3, 0.1
    with use_backend("portable"):
        expected = reference(images)
    with use_backend("fused", strict=True):
        assert compute_relative_error(model(images), expected) < 1e-4
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


def test_arguments_survive_saving(tmp_path):
    model = create_backbone(output_stride=8, act_layer="silu", norm_layer="batchnorm", bn_eps=0.1, bn_momentum=0.3)
    save_model(model, tmp_path / "model")
    loaded, images = load_model(tmp_path / "model"), torch.randn(2, 3, 40, 40)
    assert torch.equal(loaded(images), model(images))
    torch.testing.assert_close(loaded.state_dict(), model.state_dict())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"output_stride": 4}, "output_stride must be 8, 16 or 32"),
        ({"act_layer": "rleu"}, "act_layer='rleu' is not the name"),
        ({"norm_layer": "groupnorm"}, "norm_layer='groupnorm'.*divisible"),
        ({"bn_momentum": 2}, "bn_momentum must be"),
        ({"bn_eps": "small"}, "bn_eps must be"),
    ],
)
def test_invalid_argument_is_named(arguments, message):
    with pytest.raises(InputError, match=message):
        create_backbone(**arguments)


def test_features_only_model_loads_classifier_checkpoint(tmp_path):
    classifier, images = create_backbone(aux_head=True).eval(), torch.randn(1, 3, 40, 40)
    torch.save(classifier.state_dict(), tmp_path / "classifier.pth")
    arguments = {"features_only": True, "out_indices": (1, 3), "checkpoint_path": tmp_path / "classifier.pth"}
    backbone = create_backbone(**arguments).eval()
    expected = classifier.forward_intermediates(images, [1, 3], intermediates_only=True)
    torch.testing.assert_close(backbone(images), expected)
    with pytest.raises(WeightsError, match="another network"):
        create_backbone(genotype="snas", **arguments)
    with pytest.raises(RuntimeError, match=r"Unexpected key.*decoder"):
        backbone.load_state_dict(classifier.state_dict() | {"decoder.weight": images})


def test_return_layers_select_hidden_states_as_in_resnet():
    """transformers' TimmBackbone gets the hidden states by replacing `return_layers`."""
    backbone, images = create_backbone(features_only=True, out_indices=(1, 3)).eval(), torch.randn(1, 3, 32, 32)
    resnet = timm.create_model("test_resnet", features_only=True, out_indices=(1, 3)).eval()
    feature_maps = copy.deepcopy(backbone)(images)
    for model in (backbone, resnet):
        model.return_layers = {info["module"]: str(index) for index, info in enumerate(model.feature_info.info)}
    hidden_states = backbone(images)
    assert [state.shape[2:] for state in hidden_states] == [state.shape[2:] for state in resnet(images)]
    torch.testing.assert_close([hidden_states[1], hidden_states[3]], feature_maps)
