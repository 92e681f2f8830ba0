"""Each private upstream API behaves as this package assumes, and the package is right where one does not."""

import importlib.util
import itertools
import pkgutil
import sys
import textwrap
from collections import OrderedDict
from contextlib import nullcontext

import numba
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.modules import module as torch_module
from torch.utils.flop_counter import FlopCounterMode
from torch.utils.hooks import RemovableHandle

from tests.backends.models import create_small_model, run_portable
from tests.helpers import run_python
from timm_hdarts import FallbackError, HdartsNet, _compat, use_backend
from timm_hdarts.backends import dispatch
from timm_hdarts.backends.compiler import guards
from timm_hdarts.backends.runtime import targets

FOREACH_NAMES = ("add", "add_", "mul", "mul_", "div_", "copy_", "zero_")
# The private APIs that have a substitute, by their name in `_compat`.
REPLACEABLE_APIS = {
    **{f"foreach_{name}": f"torch._foreach_{name}" for name in FOREACH_NAMES},
    "flatten_dense_tensors": "torch._utils._flatten_dense_tensors",
    "unflatten_dense_tensors": "torch._utils._unflatten_dense_tensors",
    "get_dict_version": "torch._C._dynamo.guards.dict_version",
    "_TensorGuards": "torch._C._dynamo.guards.TensorGuards",
    "feature_take_indices": "timm.models._features.feature_take_indices",
    "FeatureGetterNet": "timm.models._features.FeatureGetterNet",
    "_register_finalizer": "multiprocessing.util.Finalize",
}
MISSING = object()


def import_compat(replacements):
    """Returns a copy of `_compat`, imported while each dotted path in `replacements` has its value or is MISSING."""
    module = importlib.util.module_from_spec(_compat.__spec__)
    with pytest.MonkeyPatch.context() as monkeypatch:
        for path, value in replacements.items():
            if value is MISSING:
                monkeypatch.delattr(path)
            else:
                monkeypatch.setattr(path, value)
        module.__spec__.loader.exec_module(module)
    return module


def return_constant(*_, **__):
    return 0


@pytest.fixture(scope="module", params=["installed", "missing", "misbehaving"])
def compat(request):
    """`_compat`, and copies of it for libraries in which each replaceable API is missing or does nothing."""
    if request.param == "installed":
        return _compat
    value = MISSING if request.param == "missing" else return_constant
    return import_compat(dict.fromkeys(REPLACEABLE_APIS.values(), value))


def test_package_imports_neither_numba_nor_triton():
    """Blocking both imports is stricter than reading `sys.modules`, where `import timm` already puts Triton."""
    run_python("-c", "import sys; sys.modules.update(numba=None, triton=None); import timm_hdarts._compat")


@pytest.mark.parametrize(("name", "expected"), [("foreach_add", 8.0), ("foreach_mul", 12.0)])
def test_out_of_place_foreach_operation(name, expected, compat):
    tensors = [torch.tensor(6.0)]
    assert getattr(compat, name)(tensors, 2.0)[0] == expected
    assert tensors[0] == 6


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("foreach_add_", [2.0], 8.0),
        ("foreach_mul_", [2.0], 12.0),
        ("foreach_div_", [torch.tensor(2.0)], 3.0),
        ("foreach_copy_", [[torch.tensor(2.0)]], 2.0),
        ("foreach_zero_", [], 0.0),
    ],
)
def test_in_place_foreach_operation(name, arguments, expected, compat):
    tensor = torch.tensor(6.0)
    getattr(compat, name)([tensor], *arguments)
    assert tensor == expected


def test_unflatten_reads_a_prefix_of_the_flattened_tensors(compat):
    tensors = [torch.randn(2, 3), torch.randn(4), torch.randn(5)]
    flat = compat.flatten_dense_tensors(tensors)
    assert torch.equal(flat, torch.cat([tensor.flatten() for tensor in tensors]))
    torch.testing.assert_close(list(compat.unflatten_dense_tensors(flat, tensors[:2])), tensors[:2])


def test_dispatch_mode_is_detected():
    assert _compat.count_dispatch_modes() == 0
    with FlopCounterMode(display=False):
        assert _compat.count_dispatch_modes() == 1


def test_functorch_transform_is_detected():
    def record_state(x):
        states.append(_compat.is_functorch_transform_active())
        return x

    states = []
    torch.vmap(record_state)(record_state(torch.ones(2)))
    assert states == [False, True]


def test_forward_ad_is_detected():
    assert not _compat.is_forward_ad_active()
    with forward_ad.dual_level():
        assert _compat.is_forward_ad_active()


@pytest.mark.parametrize("hook_type", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_hook_is_detected(hook_type, monkeypatch):
    monkeypatch.setattr(torch_module, "_global_is_full_backward_hook", None)  # removing a hook does not reset it
    model = nn.Sequential(nn.Sequential(nn.ReLU()), nn.Tanh())
    assert vars(model)[_compat.SUBMODULES_ATTRIBUTE] == {"0": model[0], "1": model[1]}
    hook_dicts = [vars(model[0][0])[name] for name in _compat.HOOK_ATTRIBUTES]
    assert not any(hook_dicts)
    with getattr(model[0][0], f"register_{hook_type}_hook")(lambda *_: None):
        assert any(hook_dicts)
    assert not _compat.has_global_module_hooks()
    with getattr(torch_module, f"register_module_{hook_type}_hook")(lambda *_: None):
        assert _compat.has_global_module_hooks()


def test_dict_version_changes_with_each_assignment(compat):
    layer, versions = nn.BatchNorm2d(2), set()
    for index in range(100):  # enough for the interpreter to specialize the assignment
        layer.eps = index
        versions.add(compat.get_dict_version(vars(layer)))
    assert len(versions) == 100


def test_tensor_check_compares_metadata(compat):
    check = compat.create_tensor_check([torch.ones(2, 2)])
    assert check(torch.zeros(2, 2)) is (compat is _compat)
    others = [torch.ones(1, 2), torch.ones(2, 2).T, torch.ones(2, 2).int(), torch.ones(2, 2, device="meta"), None]
    assert not any(map(check, [*others, nn.Parameter(torch.ones(2, 2), requires_grad=False)]))


@pytest.mark.parametrize(("name", "value"), [("weight", nn.Parameter(torch.ones(2))), ("running_mean", torch.ones(2))])
def test_tensor_dict_reflects_later_assignment(name, value):
    layer = nn.BatchNorm2d(2)
    tensors = _compat.get_tensor_dict(layer, name)
    setattr(layer, name, value)
    assert tensors[name] is value


def test_feature_take_indices_returns_indices_and_maximum(compat):
    assert compat.feature_take_indices(4, None) == ([0, 1, 2, 3], 3)
    assert compat.feature_take_indices(4, 2) == ([2, 3], 3)
    assert compat.feature_take_indices(4, (0, -2)) == ([0, 2], 2)
    for indices in (0, 5, [4], [-5]):
        with pytest.raises(AssertionError, match="out of range"):
            compat.feature_take_indices(4, indices)


def test_process_finalizer_runs_once_its_owner_is_collected(compat):
    owner, calls = nn.Module(), []
    compat.register_process_finalizer(owner, lambda: calls.append(1))
    assert calls == []
    del owner
    assert calls == [1]


def test_dataset_without_a_fingerprint_is_hashed():
    datasets = pytest.importorskip("datasets")
    copies = [datasets.Dataset.from_dict({"label": labels}) for labels in ([0, 1], [0, 1], [0, 2])]
    for dataset in copies:
        del dataset._fingerprint
    first, same, other = map(_compat.get_dataset_fingerprint, copies)
    assert first == same != other


def test_numba_internals_are_available():
    cgutils = _compat.import_numba_cgutils()
    for name in ("alloca_once", "get_or_insert_function", "pack_array", "terminate", "voidptr_t"):
        assert hasattr(cgutils, name)
    triple, features = _compat.get_numba_target()
    assert "-" in triple and all(feature[0] in "+-" for feature in features.split(",") if feature)
    assert numba.njit(**_compat.NUMBA_NO_RUNTIME_OPTIONS)(lambda x: x + 1)(1) == 2


def test_installed_libraries_need_no_substitute():
    """A probe that always failed would give right results, and lose the speed unnoticed."""
    substituted = {
        name for name, path in REPLACEABLE_APIS.items() if getattr(_compat, name) is not pkgutil.resolve_name(path)
    }
    assert substituted <= ({"get_dict_version"} if sys.version_info >= (3, 13) else set())
    assert _compat.UNUSABLE_APIS == []


def test_cached_plan_sees_eval_when_dict_versions_miss_attribute_assignment(monkeypatch):
    def get_size_version(dictionary):
        """Changes when an entry is added or removed, but not when one is replaced."""
        if sizes.get(id(dictionary), (None,))[0] != len(dictionary):
            sizes[id(dictionary)] = len(dictionary), next(counter)
        return sizes[id(dictionary)][1]

    sizes, counter = {}, itertools.count()
    compat = import_compat({REPLACEABLE_APIS["get_dict_version"]: get_size_version})
    monkeypatch.setattr(guards, "get_dict_version", compat.get_dict_version)
    model, images = create_small_model(), torch.randn(2, 3, 8, 8)
    with use_backend("fused", strict=True):
        for _ in range(3):
            model(images)
        torch.testing.assert_close(model.eval()(images), run_portable(model, images))


def test_tensor_guards_that_ignore_strides_are_not_used():
    class ShapeGuards:
        def __init__(self, tensor, **_):
            self.check = lambda other: type(other) is type(tensor) and other.shape == tensor.shape

    compat = import_compat({REPLACEABLE_APIS["_TensorGuards"]: ShapeGuards})
    assert not compat.create_tensor_check([torch.ones(2, 2)])(torch.ones(2, 2).T)


def discard_hook(*_, **__):
    return RemovableHandle(OrderedDict())


@pytest.mark.parametrize(
    ("path", "value", "reason"),
    [
        ("torch._C._len_torch_dispatch_stack", MISSING, "dispatch modes"),
        ("torch._C._len_torch_dispatch_stack", return_constant, "dispatch modes"),
        ("torch._C._are_functorch_transforms_active", MISSING, "torch.func"),
        ("torch._C._are_functorch_transforms_active", return_constant, "torch.func"),
        ("torch.autograd.forward_ad._current_level", MISSING, "forward-mode"),
        ("torch.autograd.forward_ad.dual_level", nullcontext, "forward-mode"),
        ("torch.nn.modules.module._global_backward_hooks", MISSING, "global module hooks"),
        ("torch.nn.modules.module.register_module_forward_hook", discard_hook, "global module hooks"),
        ("torch.nn.Module.register_forward_hook", discard_hook, "children of a module"),
    ],
)
def test_fused_backend_falls_back_without_a_required_api(path, value, reason, monkeypatch):
    unusable_apis = import_compat({path: value}).UNUSABLE_APIS
    monkeypatch.setattr(dispatch, "UNUSABLE_APIS", unusable_apis)
    model, images = HdartsNet("darts_v2", depth=5, channels=2).eval(), torch.randn(2, 3, 8, 8)
    assert torch.equal(model(images), run_portable(model, images))
    with use_backend("fused", strict=True), pytest.raises(FallbackError, match=reason):
        model(images)


def test_package_is_right_without_private_apis():
    script = f"""
        import pkgutil, timm, torch
        for path in {list(REPLACEABLE_APIS.values())}:
            owner, name = path.rsplit(".", 1)
            if name != "Finalize":  # multiprocessing itself needs it
                delattr(pkgutil.resolve_name(owner), name)
        from tests.reference.comparison import compare_network
        compare_network(2)
        model = timm.create_model("hdarts_cifar", depth=5, channels=2, features_only=True, out_indices=(0, -2)).eval()
        images = torch.randn(2, 3, 8, 8)
        features = model(images)
        assert [x.shape[1:] for x in features] == [(8, 8, 8), (16, 4, 4)] and model.feature_info.channels() == [8, 16]
        torch.testing.assert_close(torch.jit.script(model)(images), features)
    """
    run_python("-c", textwrap.dedent(script))


def test_cpu_target_falls_back_if_numba_cannot_compile(monkeypatch):
    from timm_hdarts.backends.cpu import call_table, simd

    monkeypatch.delattr(simd.cgutils, "alloca_once")
    monkeypatch.setattr(call_table, "compile_kernels", lambda: numba.njit(lambda: simd.swap_float_mode(-1))())
    monkeypatch.setattr(targets, "_load_cpu_kernels", targets._load_cpu_kernels.__wrapped__)
    model, images = create_small_model().eval(), torch.randn(2, 3, 8, 8)
    assert torch.equal(model(images), run_portable(model, images))
    with use_backend("fused", strict=True), pytest.raises(FallbackError, match=r"Numba cannot compile.*alloca_once"):
        model(images)
