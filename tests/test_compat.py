"""Each private upstream API still exists, and behaves as this package assumes."""

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.modules import module as torch_module
from torch.utils.flop_counter import FlopCounterMode

from tests.helpers import run_python
from timm_hdarts import _compat


def test_package_imports_neither_numba_nor_triton():
    """Blocking both imports is stricter than reading `sys.modules`, where `import timm` already puts Triton."""
    run_python("-c", "import sys; sys.modules.update(numba=None, triton=None); import timm_hdarts._compat")


@pytest.mark.parametrize(("name", "expected"), [("foreach_add", 8.0), ("foreach_mul", 12.0)])
def test_out_of_place_foreach_operation(name, expected):
    tensors = [torch.tensor(6.0)]
    assert getattr(_compat, name)(tensors, 2.0)[0] == expected
    assert tensors[0] == 6


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("foreach_add_", [2.0], 8.0),
        ("foreach_mul_", [2.0], 12.0),
        ("foreach_div_", [2.0], 3.0),
        ("foreach_copy_", [[torch.tensor(2.0)]], 2.0),
        ("foreach_zero_", [], 0.0),
    ],
)
def test_in_place_foreach_operation(name, arguments, expected):
    tensor = torch.tensor(6.0)
    getattr(_compat, name)([tensor], *arguments)
    assert tensor == expected


def test_unflatten_reads_a_prefix_of_the_flattened_tensors():
    tensors = [torch.randn(2, 3), torch.randn(4), torch.randn(5)]
    flat = _compat.flatten_dense_tensors(tensors)
    assert torch.equal(flat, torch.cat([tensor.flatten() for tensor in tensors]))
    torch.testing.assert_close(list(_compat.unflatten_dense_tensors(flat, tensors[:2])), tensors[:2])


def test_dispatch_mode_is_detected():
    assert _compat.count_dispatch_modes() == 0
    with FlopCounterMode(display=False):
        assert _compat.count_dispatch_modes() == 1


def test_functorch_transform_is_detected():
    def record_state(x):
        states.append((_compat.is_functorch_transform_active(), _compat.has_storage(x)))
        return x

    states = []
    torch.vmap(record_state)(record_state(torch.ones(2)))
    assert states == [(False, True), (True, False)]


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


def test_dict_version_changes_with_each_assignment():
    layer, versions = nn.BatchNorm2d(2), set()
    for index in range(100):  # enough for the interpreter to specialize the assignment
        layer.eps = index
        versions.add(_compat.get_dict_version(vars(layer)))
        versions.add(_compat.get_dict_version(vars(layer)))
    assert len(versions) == 100


def test_tensor_check_compares_metadata():
    check = _compat.create_tensor_check([torch.ones(2, 2)])
    assert check(torch.zeros(2, 2))
    others = [torch.ones(1, 2), torch.ones(2, 2).T, torch.ones(2, 2).int(), torch.ones(2, 2, device="meta"), None]
    assert not any(map(check, [*others, nn.Parameter(torch.ones(2, 2), requires_grad=False)]))


@pytest.mark.parametrize(("name", "value"), [("weight", nn.Parameter(torch.ones(2))), ("running_mean", torch.ones(2))])
def test_tensor_dict_reflects_later_assignment(name, value):
    layer = nn.BatchNorm2d(2)
    tensors = _compat.get_tensor_dict(layer, name)
    setattr(layer, name, value)
    assert tensors[name] is value


def test_feature_take_indices_returns_indices_and_maximum():
    assert _compat.feature_take_indices(4, 2) == ([2, 3], 3)
    assert _compat.feature_take_indices(4, [0, -2]) == ([0, 2], 2)


def test_numba_internals_are_available():
    import numba

    cgutils = _compat.import_numba_cgutils()
    for name in ("alloca_once", "get_or_insert_function", "pack_array", "terminate", "voidptr_t"):
        assert hasattr(cgutils, name)
    triple, features = _compat.get_numba_target()
    assert "-" in triple and all(feature[0] in "+-" for feature in features.split(",") if feature)
    assert numba.njit(**_compat.NUMBA_NO_RUNTIME_OPTIONS)(lambda x: x + 1)(1) == 2
