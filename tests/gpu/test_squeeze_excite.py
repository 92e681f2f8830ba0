"""The CUDA kernels of squeeze-and-excitation. Once these pass, set `targets.SQUEEZE_EXCITE_VERIFIED_ON_GPU`."""

import copy

import pytest
import torch

from tests.gpu.helpers import assert_rounding_error_is_comparable, create_batch, disable_tf32, requires_cuda
from tests.reference.comparison import compare_network, compute_relative_error
from timm_hdarts import HdartsNet, use_backend
from timm_hdarts.backends.runtime import targets
from timm_hdarts.training.distributed import DistributedContext
from timm_hdarts.training.recipes import RECIPES
from timm_hdarts.training.step import TrainingStep

pytestmark = requires_cuda


@pytest.fixture(autouse=True)
def _enable_kernels(monkeypatch):
    monkeypatch.setattr(targets, "SQUEEZE_EXCITE_VERIFIED_ON_GPU", True)


def create_xnas_network():
    return HdartsNet("xnas", "imagenet", 14, 46, stem_channels=56, squeeze_excite=True).cuda()


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.usefixtures("nan_filled_allocations")
def test_network_matches_reference(seed):
    with disable_tf32():
        compare_network(seed, "cuda", squeeze_excite=True)


@pytest.mark.parametrize("precision", ["fp32", "tf32", "bf16", "fp16"])
@pytest.mark.usefixtures("nan_filled_allocations")
def test_full_size_rounding_error_is_comparable_to_pytorch(precision):
    assert_rounding_error_is_comparable(create_xnas_network(), *create_batch(13, 224), [], precision)


@pytest.mark.parametrize("batch_size", [1, 5])
@pytest.mark.usefixtures("nan_filled_allocations")
@torch.no_grad()
def test_replayed_feature_maps_match_float64(batch_size):
    model = create_xnas_network().eval()
    model_fp64 = copy.deepcopy(model).double()
    for _ in range(3):  # a launch, a capture and a replay
        images, _ = create_batch(batch_size, 224)
        with disable_tf32(), use_backend("fused", strict=True):
            actual = model.forward_intermediates(images, intermediates_only=True)
        expected = model_fp64.forward_intermediates(images.double(), intermediates_only=True)
        assert all(compute_relative_error(x, y.cpu()) < 1e-4 for x, y in zip(actual, expected, strict=True))


def test_captured_training_steps_match_with_and_without_the_fallback(monkeypatch):
    model = HdartsNet("darts_v2", depth=5, channels=4, squeeze_excite=True).cuda()
    batches = [create_batch(16) for _ in range(4)]
    initial_parameters = torch.nn.utils.parameters_to_vector(model.parameters())
    updates = []
    for is_verified in (True, False):
        monkeypatch.setattr(targets, "SQUEEZE_EXCITE_VERIFIED_ON_GPU", is_verified)
        model_copy = copy.deepcopy(model)
        step = TrainingStep(model_copy, RECIPES["fast"], DistributedContext(torch.device("cuda", 0)))
        with disable_tf32(), use_backend("fused", strict=is_verified):
            for batch, lr in zip(batches, (1e-4, 1e-4, 2e-4, 1e-2), strict=True):
                step(*batch, lr)
        updates.append((torch.nn.utils.parameters_to_vector(model_copy.parameters()) - initial_parameters).cpu())
    assert compute_relative_error(*updates) < 0.05
