import copy
import json

import pytest
import timm
import torch
from safetensors.torch import load_file, save_file
from timm.models import group_parameters, save_for_hf
from timm.utils import ModelEmaV3, reparameterize_model
from torch import nn

import timm_hdarts
from tests.helpers import PUBLISHED, run_python
from tests.reference.comparison import compute_relative_error
from timm_hdarts import InputError, WeightsError, load_genotype
from timm_hdarts.models.complexity import compute_complexity, inspect_genotype

DARTS = load_genotype("darts_v2")
# The same tensor shapes as DARTS, with another genotype.
SAME_SHAPE_GENOTYPE = load_genotype(DARTS.to_json().replace("max_pool", "avg_pool", 1))


def create_small_model(name="hdarts_cifar", **arguments):
    return timm.create_model(name, **{"genotype": DARTS, "depth": 5, "channels": 4} | arguments)


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_genotypes_have_exact_counts(name):
    inspection, published = inspect_genotype(name), PUBLISHED[name]
    assert (vars(inspection.cifar), vars(inspection.imagenet)) == (published["cifar"], published["imagenet"])
    assert inspection.within_budget == (name != "nasnet_a")
    for kind in ("cifar", "imagenet"):
        model = timm.create_model(f"{name}_{kind}", device="meta")
        assert sum(parameter.numel() for parameter in model.parameters()) == published[kind]["params"]
    for cell_name, cell in inspection.genotype.cells.items():
        assert [list(edge) for edge in cell.edges] == published[cell_name.split("_")[1]]


@pytest.mark.parametrize("name", ["hdarts_imagenet", "hdarts_imagenet_c48"])
def test_default_imagenet_models_fit_mobile_budget(name):
    model = timm.create_model(name)
    assert (model.depth, model.channels) == (14, 48)
    assert compute_complexity(model, (3, 224, 224)).mult_adds < 600e6


@pytest.mark.parametrize(
    ("name", "size"), [("hdarts_cifar", (1, 1)), ("hdarts_cifar", (13, 38)), ("hdarts_imagenet", (75, 33))]
)
def test_auxiliary_head_accepts_any_input_size(name, size):
    model = create_small_model(name, in_chans=2, num_classes=7, aux_head=True)
    images = torch.randn(3, 2, *size)
    logits, aux_logits = model.forward_with_aux(images)
    assert logits.shape == aux_logits.shape == (3, 7)
    torch.testing.assert_close(logits, model(images))


@pytest.mark.parametrize(("name", "size", "stride"), [("hdarts_cifar", 8, 3), ("hdarts_imagenet", 7, 2)])
def test_auxiliary_pool_matches_paper_at_standard_sizes(name, size, stride):
    features = torch.randn(2, 3, size, size)
    torch.testing.assert_close(
        create_small_model(name, aux_head=True).aux_head.pool(features), nn.functional.avg_pool2d(features, 5, stride)
    )


def test_drop_path_skips_only_identities():
    cells = create_small_model().cells
    assert cells[0].droppable == [edge.operation != "skip_connect" for edge in DARTS.cells["low_normal"].edges]
    reduce = DARTS.to_dict()
    reduce["cells"]["low_reduce"]["nodes"][0][0] = ["skip_connect", 0]  # at stride 2 this has weights
    assert create_small_model(genotype=reduce).cells[1].droppable[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"depth": 4}, "depth.*from 5"),
        ({"channels": 7}, "even"),
        ({"aux_head": "no"}, "true or false"),
        ({"drop_path_rate": 1}, "below 1"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(InputError, match=message):
        create_small_model(**arguments)


def test_boolean_arguments_accept_strings():
    assert create_small_model(aux_head="false").aux_head is None
    assert create_small_model(aux_head="True").aux_head is not None


def test_missing_weights_error_names_commands():
    with pytest.raises(WeightsError, match=r"hdarts train.*hdarts convert.*hf-hub:"):
        timm.create_model("hdarts_imagenet", pretrained=True)


def test_register(tmp_path):
    (tmp_path / "g.json").write_text(SAME_SHAPE_GENOTYPE.to_json())
    for _ in range(2):
        assert timm_hdarts.register("mine", tmp_path / "g.json") == ("mine_cifar", "mine_imagenet")
    assert timm.create_model("mine_imagenet", device="meta").genotype == SAME_SHAPE_GENOTYPE
    for name in ("mine", "hdarts", "my-net"):
        with pytest.raises(InputError):
            timm_hdarts.register(name, "snas")


@pytest.mark.parametrize("strict", [True, False])
def test_weights_refuse_other_genotype(strict):
    model = create_small_model(genotype=SAME_SHAPE_GENOTYPE)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(WeightsError, match=r"(?s)cell low_reduce is.*max_pool_3x3.*genotype='darts_v2', depth=5"):
        model.load_state_dict(create_small_model().state_dict(), strict=strict)
    torch.testing.assert_close(model.state_dict(), before)
    with pytest.raises(WeightsError, match="depth is 6 in the weights, but 7"):
        create_small_model(depth=7).load_state_dict(create_small_model(depth=6).state_dict(), strict=strict)


@pytest.mark.parametrize("arguments", [{"num_classes": 3}, {"features_only": True}, {"in_chans": 1}])
def test_fine_tuning_loads_and_checks_weights(arguments, tmp_path):
    source = create_small_model(aux_head=True)
    save_file(source.state_dict(), tmp_path / "w.safetensors")
    pretrained = {"pretrained": True, "pretrained_cfg_overlay": {"file": str(tmp_path / "w.safetensors")}}
    model = create_small_model(**pretrained, **arguments)
    assert torch.equal(getattr(model, "model", model).cells[4].edges[0][1].weight, source.cells[4].edges[0][1].weight)
    with pytest.raises(WeightsError, match="low_reduce"):
        create_small_model(genotype=SAME_SHAPE_GENOTYPE, **pretrained, **arguments)


def test_architecture_error_names_arguments_that_load_the_weights():
    weights = create_small_model(depth=6, channels=2).state_dict()
    with pytest.raises(WeightsError, match="genotype='darts_v2', depth=6, channels=2, stem_channels=6,"):
        create_small_model(genotype=SAME_SHAPE_GENOTYPE).load_state_dict(weights)


def test_ema_and_averaged_weights_load():
    model, ema = create_small_model(), ModelEmaV3(create_small_model())
    ema.update(model)
    averaged = {
        name: (value.double() + model.state_dict()[name]).float() / 2 for name, value in ema.module.state_dict().items()
    }
    create_small_model(aux_head=True).load_state_dict(averaged)
    averaged["wiring"] = (averaged["wiring"] + create_small_model(genotype=SAME_SHAPE_GENOTYPE).wiring) / 2
    with pytest.raises(WeightsError, match="average over different genotypes"):
        model.load_state_dict(averaged)


@pytest.mark.parametrize("name", ["hdarts_cifar", "hdarts_imagenet"])
def test_reparameterize_folds_every_batch_norm(name):
    model, images = create_small_model(name, genotype="amoebanet_a"), torch.randn(4, 3, 37, 40)
    for _ in range(20):
        model(3 * images + 1)
    folded = reparameterize_model(model.eval())
    assert not any(isinstance(module, nn.BatchNorm2d) for module in folded.modules())
    for backend in ("fused", "portable"):
        with timm_hdarts.use_backend(backend, strict=True):
            assert compute_relative_error(folded.forward_features(images), model.forward_features(images)) < 1e-5


def test_compilers_and_tracers_match_eager():
    model, images = create_small_model().eval(), torch.randn(2, 3, 9, 12)
    variants = [
        torch.jit.script(model),
        torch.fx.symbolic_trace(model),
        torch.compile(model, fullgraph=True, backend="aot_eager"),
        torch.export.export(model, (images,)).module(),
    ]
    for variant in variants:
        torch.testing.assert_close(variant(images), model(images))
    features = create_small_model(features_only=True).eval()
    torch.testing.assert_close(torch.jit.script(features)(images), features(images))


def test_gradient_checkpointing_preserves_gradients():
    model, images = create_small_model().double(), torch.randn(2, 3, 8, 8).double()
    expected = torch.autograd.grad(model(images).square().sum(), model.parameters())
    model.set_grad_checkpointing()
    torch.testing.assert_close(torch.autograd.grad(model(images).square().sum(), model.parameters()), expected)


def test_coarse_groups_are_levels():
    model = create_small_model(depth=8)
    groups = group_parameters(model, model.group_matcher(coarse=True), reverse=True)
    assert [groups[f"cells.{index}.preprocess1.1.weight"] for index in range(8)] == [1, 1, 2, 2, 2, 3, 3, 3]


def save_with_timm(tmp_path, **changes):
    (tmp_path / "secret-name.json").write_text(SAME_SHAPE_GENOTYPE.to_json())
    model = create_small_model(genotype=str(tmp_path / "secret-name.json"), aux_head=True).eval()
    save_for_hf(model, tmp_path / "saved", safe_serialization=True)
    config = json.loads((tmp_path / "saved/config.json").read_text())
    config["model_args"] |= changes
    (tmp_path / "saved/config.json").write_text(json.dumps(config))
    return model, f"local-dir:{tmp_path / 'saved'}"


def test_timm_export_has_genotype_and_no_path(tmp_path):
    model, name = save_with_timm(tmp_path)
    assert "secret-name" not in (tmp_path / "saved/config.json").read_text()
    images = torch.randn(2, 3, 8, 8)
    assert torch.equal(timm.create_model(name, pretrained=True).eval()(images), model(images))
    assert load_file(tmp_path / "saved/model.safetensors")["wiring"].dtype == torch.uint8


def test_stored_config_cannot_name_a_file_or_exhaust_memory(tmp_path):
    refused = {
        "never a path": {"genotype": str(tmp_path / "secret-name.json")},
        "the limit is": {"channels": 2048, "depth": 30},
    }
    for message, changes in (refused | {"depth must be": {"depth": 10**9}}).items():
        with pytest.raises(InputError, match=message):
            timm.create_model(save_with_timm(tmp_path, **changes)[1], pretrained=True)


def test_import_loads_no_heavy_dependency():
    script = "import sys, timm_hdarts_cli; print('torch' in sys.modules); import timm_hdarts; print(*sys.modules)"
    cli_loads_torch, *modules = run_python("-c", script).stdout.split()
    assert cli_loads_torch == "False"
    assert "timm_hdarts.models.registry" in modules and not {"numba", "fvcore", "matplotlib"} & set(modules)
