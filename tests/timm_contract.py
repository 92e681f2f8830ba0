"""A pytest plugin that points timm's own tests/test_models.py at our models; `make contract` uses it."""

import os

import timm

from timm_hdarts.models.download import get_cache_path

MODELS = os.environ.get("CONTRACT_MODELS", "hdarts_cifar xnas_imagenet").split()
# timm picks the models for these by a fixed list of its own modules, which would silently omit our models.
REQUIRED = {"test_model_forward_intermediates", "test_prune_intermediate_layers_contract", "test_model_backward"}
# Weights from a URL are tested only if they are in the cache, so that the tests need no network.
UNCACHED = {
    name
    for name in timm.list_models(MODELS, pretrained=True)
    if (url := timm.get_pretrained_cfg(name).url) and not get_cache_path(url).exists()
}
if set(timm.list_models(MODELS, pretrained=True)) - UNCACHED:
    REQUIRED |= {"test_model_load_pretrained", "test_model_features_pretrained"}
    os.environ.pop("GITHUB_ACTIONS", None)  # timm omits both tests under this variable, to avoid downloads

_list_models = timm.list_models


def _list_selected_models(*arguments, module="", **options):
    names = [name for name in _list_models(*arguments, **options) if name.split(".")[0] in MODELS]
    return [name for name in names if not (options.get("pretrained") and name in UNCACHED)]


timm.list_models = _list_selected_models


def pytest_collection_modifyitems(items):
    def is_selected(item):
        return hasattr(item, "callspec") and str(item.callspec.params.get("model_name")).split(".")[0] in MODELS

    items[:] = filter(is_selected, items)
    assert {item.originalname for item in items} >= REQUIRED
