"""The CUDA kernels and their scheduler, as far as they can be checked without a GPU."""

import random
from itertools import combinations

import pytest
import torch

from tests.backends.kernel_cases import CASES, MIXING_COUNT
from tests.helpers import run_python
from timm_hdarts import use_backend
from timm_hdarts.backends import cuda
from timm_hdarts.backends.cuda.scheduler import Scheduler, allocate_buffer
from timm_hdarts.backends.runtime import targets
from timm_hdarts.backends.runtime.cuda_graph import supports_cuda_graphs


def compile_kernel(kernel, options, dtype, capability):
    import triton

    types = {"descriptor_ptr": "*i32", "descriptor_stride": "i32"}
    types |= dict.fromkeys(("activation_ptr", "grad_ptr", "weight_ptr"), f"*{dtype}")
    signature = {name: "constexpr" if name.isupper() else types.get(name, "*fp32") for name in kernel.arg_names}
    alignments = {(index,): [["tt.divisibility", 16]] for index, name in enumerate(signature) if name.endswith("_ptr")}
    constexprs = {name: value for name, value in options.items() if name.isupper()}
    source = triton.compiler.ASTSource(kernel, signature, constexprs, alignments)
    target = triton.backends.compiler.GPUTarget("cuda", capability, 32)
    return triton.compile(source, target, {name: value for name, value in options.items() if name.islower()})


@pytest.mark.parametrize(
    ("backend", "is_device_supported", "world_size", "expected"),
    [("fused", True, 1, True), ("fused", False, 1, False), ("portable", True, 1, False), ("fused", True, 2, False)],
)
def test_cuda_graphs_require_fused_kernels_and_one_process(
    backend, is_device_supported, world_size, expected, monkeypatch
):
    monkeypatch.setattr(cuda, "supports_device", lambda device: is_device_supported)
    with use_backend(backend):
        assert supports_cuda_graphs(torch.device("cuda", 0), world_size) is expected


def test_interpreted_kernels_match_pytorch():
    pytest.importorskip("triton")
    run_python("-m", "tests.backends.interpreted", TRITON_INTERPRET="1")


def test_kernel_cache_key_includes_descriptor_schemas():
    pytest.importorskip("triton")
    from timm_hdarts.backends.cuda.kernels.im2col import col2im_kernel

    assert col2im_kernel.cache_key  # collects the globals that the key covers
    assert any("Tap(row, column)" in repr(value) for value, _ in col2im_kernel.used_global_vals.values())


@pytest.mark.parametrize("capability", [86, 120])
@pytest.mark.parametrize(("dtype", "itemsize", "dot_precision"), [("fp32", 4, "tf32"), ("bf16", 2, "ieee")])
def test_largest_tiles_fit_geforce_shared_memory(capability, dtype, itemsize, dot_precision):
    pytest.importorskip("triton")
    from timm_hdarts.backends.cuda import tiling
    from timm_hdarts.backends.cuda.kernels import pointwise_conv

    specializations = [
        (pointwise_conv.pointwise_conv_forward_kernel, tiling.get_pointwise_forward_options(1024, 1024, itemsize))
    ]
    for out_channels in (32, 64, 1024):
        tile = tiling.get_pointwise_backward_options(1024, out_channels, itemsize, dot_precision)
        tile |= {"PER_IMAGE": True, "NEEDS_WEIGHT_GRAD": True}
        specializations.append((pointwise_conv.pointwise_conv_backward_kernel, tile))
    for kernel, tile in specializations:
        options = tile | {"APPLY_BN_RELU": True, "DOT_PRECISION": dot_precision}
        assert 0 < compile_kernel(kernel, options, dtype, capability).metadata.shared <= 99 * 1024, tile


def test_every_kernel_compiles(monkeypatch):
    """The interpreter accepts Python that Triton's compiler rejects."""
    pytest.importorskip("triton")
    from timm_hdarts.backends.cuda import launcher

    launches = {}
    monkeypatch.setattr(targets, "select_target", lambda images: targets.CudaTarget())
    monkeypatch.setattr(
        launcher._KernelLaunch, "__call__", lambda self, _: launches.setdefault(self.kernel, self.options)
    )
    images, mixing = (torch.rand(shape, requires_grad=True) for shape in ((2, 3, 8, 8), MIXING_COUNT))
    for name in ("weighted_sum_stride_2", "squeeze_excite_term"):
        CASES[name]().run_fused(images, mixing).sum().backward()
    assert len(launches) == 18
    for kernel, options in launches.items():
        assert compile_kernel(kernel, options, "fp32", 80).asm["cubin"]


@pytest.mark.parametrize("seed", range(20))
def test_scheduler_never_reuses_live_memory(seed):
    rng, scheduler = random.Random(seed), Scheduler(["a"], ["b", "c"])
    views, dependencies = [], {}
    for task in range(60):
        dependencies[task] = rng.sample(range(task), min(task, rng.randint(0, 3)))
        views.append(output := allocate_buffer("activation", rng.randint(1, 3)))
        descriptor = [task, output, *(views[source] for source in dependencies[task])]
        scheduler.add_task(rng.choice("abc"), {}, (1, 1), descriptor, [output])
    space_size = scheduler.plan_space("activation", [views[0].buffer])
    assert space_size < sum(view.buffer.size for view in views)

    def get_addresses(task):
        return set(range(views[task].absolute_offset, views[task].absolute_offset + views[task].buffer.size))

    writers = {}
    for wave in scheduler.build_launches():
        tasks = [row[0] for launch in wave for row in launch.descriptors.tolist()]
        assert not any(get_addresses(first) & get_addresses(second) for first, second in combinations(tasks, 2))
        previous_writers = writers
        writers = writers | {address: task for task in tasks for address in get_addresses(task)}
        for source in (source for task in tasks for source in dependencies[task]):
            assert all(previous_writers[address] == writers[address] == source for address in get_addresses(source))
    assert {writers[address] for address in get_addresses(0)} == {0}
    assert max(writers) < space_size
