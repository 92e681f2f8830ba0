"""The record of the architecture in a state dict, under PyTorch's tools that overwrite buffers."""

import random

import pytest
import torch
from timm.utils import ModelEmaV2
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from tests.models.test_models import SAME_SHAPE_GENOTYPE, create_small_model
from tests.models.variable_genotypes import sample_variable_genotype
from timm_hdarts import WeightsError, api
from timm_hdarts.genotype.schema import CELL_NAMES, CellGenotype, Edge, Genotype


def truncate_values(wiring, values):
    """Lowers each of `values` by one wherever it occurs, as a moving average in floating point can."""
    return wiring - torch.isin(wiring, torch.tensor(values, dtype=torch.uint8)).byte()


@pytest.mark.parametrize("tool", ["AveragedModel", "ModelEmaV2", "to_empty"])
def test_state_dict_has_intact_wiring(tool):
    model = create_small_model()
    expected = model.wiring.clone()
    if tool == "AveragedModel":
        average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9), use_buffers=True)
        for _ in range(3):
            average.update_parameters(model)
        model = average.module
    elif tool == "ModelEmaV2":
        average = ModelEmaV2(model, decay=0.9)
        average.update(model)
        model = average.module
    else:
        model = create_small_model(device="meta").to_empty(device="cpu")
    assert torch.equal(model.state_dict()["wiring"], expected)


@pytest.mark.parametrize("seed", range(6))
def test_overwritten_wiring_loads_given_its_genotype(seed):
    rng = random.Random(seed)
    genotype = sample_variable_genotype(rng, max_nodes=3) if seed % 3 == 2 else "darts_v2"
    source, model = (create_small_model(genotype=genotype) for _ in range(2))
    damaged = [truncate_values(source.wiring, [2, *rng.sample(range(1, 10), 3)])]
    damaged += [torch.full_like(source.wiring, 255 * (seed % 2)), torch.randint_like(source.wiring, 256)]
    for wiring in damaged:
        model.load_state_dict(source.state_dict() | {"wiring": wiring})
        torch.testing.assert_close(model.state_dict(), source.state_dict())


def test_truncated_wiring_of_another_genotype_is_refused():
    weights = create_small_model(genotype=SAME_SHAPE_GENOTYPE).state_dict()
    with pytest.raises(WeightsError):
        create_small_model().load_state_dict(weights | {"wiring": truncate_values(weights["wiring"], [3])})


def test_valid_wiring_is_not_taken_for_a_truncated_one():
    def create_model(pooling):
        cell = CellGenotype(((Edge(pooling, 0), Edge(pooling, 1)),), (2,))
        return create_small_model(genotype=Genotype(dict.fromkeys(CELL_NAMES, cell)))

    model, weights = create_model("avg_pool_3x3"), create_model("max_pool_3x3").state_dict()
    assert torch.equal(truncate_values(model.wiring, [2]), weights["wiring"])
    with pytest.raises(WeightsError, match="max_pool_3x3"):
        model.load_state_dict(weights)


def test_convert_asks_for_genotype_of_overwritten_wiring(tmp_path):
    model = create_small_model()
    torch.save(model.state_dict() | {"wiring": truncate_values(model.wiring, [3])}, tmp_path / "ema.pt")
    with pytest.raises(WeightsError, match="--genotype"):
        api.convert(tmp_path / "ema.pt", tmp_path / "model")
    converted = api.convert(tmp_path / "ema.pt", tmp_path / "model", "darts_v2")
    torch.testing.assert_close(converted.state_dict(), model.state_dict())


@pytest.mark.parametrize("arguments", [{"squeeze_excite": True}, {"stem_channels": 5}])
def test_other_stem_or_squeeze_excite_is_refused_without_strict(arguments):
    models = create_small_model(), create_small_model(**arguments)
    for source, target in (models, reversed(models)):
        with pytest.raises(WeightsError, match=f"{next(iter(arguments))} is .* in the weights"):
            target.load_state_dict(source.state_dict(), strict=False)
