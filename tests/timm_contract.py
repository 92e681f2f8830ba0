"""A pytest plugin that points timm's own tests/test_models.py at our models; `make contract` uses it."""

import os

import timm

import timm_hdarts  # noqa: F401

MODELS = os.environ.get("CONTRACT_MODELS", "hdarts_cifar hdarts_imagenet").split()
# timm picks the models for these by a fixed list of its own modules, which would silently omit our models.
REQUIRED = {"test_model_forward_intermediates", "test_prune_intermediate_layers_contract", "test_model_backward"}
if timm.list_models(MODELS, pretrained=True):
    REQUIRED |= {"test_model_load_pretrained", "test_model_features_pretrained"}
    os.environ.pop("GITHUB_ACTIONS", None)  # timm omits both tests under this variable, to avoid downloads

_list_models = timm.list_models


def _list_selected_models(*arguments, module="", **options):
    return [name for name in _list_models(*arguments, **options) if name.split(".")[0] in MODELS]


timm.list_models = _list_selected_models


def pytest_collection_modifyitems(items):
    def is_selected(item):
        return hasattr(item, "callspec") and str(item.callspec.params.get("model_name")).split(".")[0] in MODELS

    items[:] = filter(is_selected, items)
    assert {item.originalname for item in items} >= REQUIRED
