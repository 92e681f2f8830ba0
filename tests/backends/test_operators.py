"""Each operation of the fused backend by itself, forward and backward. test_triton.py runs the same cases."""

import random
from functools import partial

import pytest
import torch
from torch import nn

from tests.backends.kernel_cases import CASES, CHANNELS, MIXING_COUNT, Case, check_case, randomize_batch_norms
from timm_hdarts import use_backend
from timm_hdarts.backends.cpu import executable
from timm_hdarts.backends.cpu.kernels.registry import KERNELS
from timm_hdarts.layers.operations import FactorizedReduce, create_conv_bn


@pytest.mark.parametrize("create_graph", [False, True], ids=["kernels", "create_graph"])
@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
@pytest.mark.parametrize("name", CASES)
def test_operation_matches_pytorch(name, training, create_graph):
    check_case(name, training, create_graph)


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith(("sep_conv", "dil_conv"))])
def test_depthwise_rows_of_whole_tiles_match_pytorch(name):
    check_case(name, training=True, image_size=(3, 16))


def create_wide_case(seed, block_count):
    """Returns two layers with a random number of channels in between, and `block_count` blocks of 8 after them."""
    rng = random.Random(seed)
    in_channels, channels = rng.randint(3, 150), 8 * block_count - 2 * rng.randrange(4)
    layer = rng.choice(
        [
            partial(create_conv_bn, in_channels, channels, 1),
            partial(create_conv_bn, in_channels, channels, 3, rng.choice([1, 2])),
            partial(FactorizedReduce, in_channels, 2 * channels),
        ]
    )
    return Case(nn.Sequential(create_conv_bn(CHANNELS, in_channels, 1), layer()))


INFERENCE_CASES = CASES | {
    f"wide_{seed}": partial(create_wide_case, seed, block_count)
    for seed, block_count in enumerate([*range(4, 14), *range(4, 14), 25])
}
# Without a BatchNorm, the padded lanes of the first output are not zero.
INFERENCE_CASES["unnormalized_input"] = lambda: Case(
    nn.Sequential(*create_conv_bn(CHANNELS, 10, 1), nn.Conv2d(10, 13, 1, bias=False), *create_conv_bn(13, 48, 1))
)


@pytest.mark.parametrize("batch_size", [1, 3])
@pytest.mark.parametrize("name", INFERENCE_CASES)
@pytest.mark.usefixtures("nan_filled_memory")
@torch.no_grad()
def test_inference_matches_pytorch(name, batch_size):
    torch.manual_seed(0)
    model = randomize_batch_norms(INFERENCE_CASES[name]().eval())
    images, mixing = torch.randn(batch_size, 3, 61, 46), torch.rand(MIXING_COUNT)
    with use_backend("fused", strict=True):
        actual = model.run_fused(images, mixing)
    expected = model.double()(images.double(), mixing.double()).float()
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_skipping_zeros_preserves_nan():
    model, images = Case(create_conv_bn(CHANNELS, 64, 1)).eval(), torch.randn(1, 3, 4, 4)
    images[0, 0, 1, 2] = torch.nan
    with use_backend("fused", strict=True):
        assert torch.equal(model.run_fused(images, None).isnan(), images.sum(1).isnan().expand(1, 64, 4, 4))


@pytest.mark.parametrize("batch_size", [1, 2])
@torch.no_grad()
def test_inference_pools_the_input_directly(batch_size):
    model, images = Case(nn.AvgPool2d(3, 1, 1, count_include_pad=False)), torch.randn(batch_size, 3, 9, 6)
    model.source = nn.Identity()
    with use_backend("fused", strict=True):
        torch.testing.assert_close(model.run_fused(images, None), model(images, None))


def test_cases_call_every_cpu_kernel(monkeypatch):
    opcodes, execute_stages = set(), executable.execute_stages
    monkeypatch.setattr(
        executable,
        "execute_stages",
        lambda calls, *arguments: (opcodes.update(calls[:, 0]), execute_stages(calls, *arguments)),
    )
    for name in CASES:
        check_case(name, training=True)
    for create_case in INFERENCE_CASES.values():
        with torch.no_grad():
            create_case().eval().run_fused(torch.randn(1, 3, 4, 4), torch.rand(MIXING_COUNT))
    assert opcodes == set(range(len(KERNELS)))
