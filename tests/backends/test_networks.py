"""The numerical results of complete networks on the CPU."""

import copy
import random
import shutil

import pytest
import torch
from torch import nn

from tests.backends.models import create_small_model, run_portable
from tests.helpers import ROOT, run_python
from tests.reference.comparison import compare_network, compute_relative_error, find_mismatches, get_gradients
from tests.reference.ties import separate_ties
from timm_hdarts import HdartsNet, use_backend


@pytest.mark.parametrize("seed", range(16))
def test_fused_network_matches_reference(seed):
    compare_network(seed, threads=1 + seed % 4)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.usefixtures("nan_filled_memory")
def test_fused_network_with_squeeze_excite_matches_reference(seed):
    compare_network(seed, threads=1 + seed, squeeze_excite=True)


@pytest.mark.parametrize("seed", range(4))
def test_portable_network_matches_reference(seed, kernel_calls):
    compare_network(seed, backend="portable", squeeze_excite=seed == 2)
    assert not kernel_calls


@pytest.mark.parametrize(
    "environment",
    [
        {"NUMBA_CPU_NAME": "generic", "HDARTS_LANES": "16", "NUMBA_THREADING_LAYER": "workqueue"},
        {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma", "NUMBA_NUM_THREADS": "3"},
    ],
    ids=["generic", "avx2"],
)
def test_other_processors_and_read_only_package_directory(environment, tmp_path):
    if "haswell" in environment.values() and torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("this CPU cannot run AVX2")
    shutil.copytree(ROOT / "timm_hdarts", tmp_path / "timm_hdarts", ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / "timm_hdarts/backends/cpu/__pycache__").touch()  # unlike permissions, this also blocks root
    script = "from tests.reference.comparison import *; compare_supernet(0, threads=2)\n"
    script += "for seed in (0, 1): compare_network(seed, threads=seed + 3, squeeze_excite=seed == 1)\n"
    script += "from tests.backends.test_operators import test_inference_matches_pytorch as check_inference\n"
    script += "for seed in range(8): check_inference(f'wide_{seed}', 1 + seed % 2)\n"
    script += "check_inference('squeeze_excite_cell', 1)"
    run_python(
        "-c",
        script,
        cwd=tmp_path,
        PYTHONPATH=str(ROOT),
        HOME=str(tmp_path),
        XDG_CACHE_HOME=str(tmp_path),
        **environment,
    )
    assert list(tmp_path.rglob("*run_stages*.nbc"))


@pytest.mark.usefixtures("nan_filled_memory")
def test_uninitialized_memory_does_not_affect_results():
    for seed in range(16, 22):
        compare_network(seed, threads=1 + seed % 4)


def assert_grads_match_portable(model):
    images = torch.randn(6, 3, 8, 8, dtype=torch.float64, requires_grad=True)

    def compute_logits(network, images):
        with torch.random.fork_rng():
            return network(images)

    separate_ties(
        lambda: compute_logits(model, images), [images, *filter(lambda x: x.requires_grad, model.double().parameters())]
    )
    results = []
    for backend in ("fused", "portable"):
        model_copy = copy.deepcopy(model).float()
        with use_backend(backend, strict=True):
            (logits := compute_logits(model_copy, images.detach().float())).square().sum().backward()
        results.append(get_gradients(model_copy) | {"logits": logits})
    assert not find_mismatches(*results)


def test_drop_path_samples_the_same_masks_in_both_backends():
    model, images = create_small_model(drop_path_rate=0.4), torch.randn(6, 3, 8, 8)
    assert not torch.equal(model(images), model(images))
    assert_grads_match_portable(model)


def test_batch_variance_is_accurate_with_large_mean():
    model = create_small_model()
    model.stem[0][0].weight.data.zero_()[:, :, 1, 1] = 1
    images = 300 + torch.randn(4, 3, 8, 8)
    assert compute_relative_error(model(images), copy.deepcopy(model).double()(images.double())) < 1e-3


def test_nan_propagates_to_logits():
    images = torch.randn(2, 3, 8, 8)
    images[0, 0, 3, 3] = torch.nan
    assert create_small_model().eval()(images).isnan().all(1).tolist() == [True, False]


@pytest.mark.parametrize("seed", range(4))
def test_partially_frozen_model_computes_only_required_grads(seed):
    rng, model = random.Random(seed), create_small_model(squeeze_excite=seed >= 2)
    for module in model.modules():
        module.training = rng.random() < 0.7
    for parameter in [*model.stem.parameters(), *model.cells.parameters()]:
        parameter.requires_grad = rng.random() < 0.3
    assert_grads_match_portable(model)


def test_features_preserve_input_memory_format():
    model, images = create_small_model().eval(), torch.randn(2, 3, 8, 8)
    for memory_format in (torch.contiguous_format, torch.channels_last):
        assert model.forward_features(images.contiguous(memory_format=memory_format)).is_contiguous(
            memory_format=memory_format
        )


def test_num_batches_tracked_matches_pytorch():
    model = create_small_model()
    model(torch.randn(2, 3, 8, 8))
    model.eval()(torch.randn(2, 3, 8, 8))
    assert {int(count) for name, count in model.named_buffers() if name.endswith("num_batches_tracked")} == {1}


def test_portable_backward_supports_narrow_channels_last_network():
    model, images = HdartsNet("darts_v2", depth=5, channels=2), torch.randn(8, 3, 12, 12)
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Conv2d) and layer.kernel_size == (1, 1)]
    assert {layer.stride for layer in layers} == {(1, 1)}  # with a stride, PyTorch corrupts the heap here
    run_portable(model, images.contiguous(memory_format=torch.channels_last)).sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
