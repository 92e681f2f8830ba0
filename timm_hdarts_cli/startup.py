"""Imports the package once a command needs it."""

import gc
import importlib
import sys


def import_package() -> None:
    """Imports `timm_hdarts`, and excludes the objects that importing creates from garbage collection.

    PyTorch and timm create hundreds of thousands of objects that live as long as the process. Traversing them during
    the import, at each later full collection and at exit would take over a second.
    """
    if "timm_hdarts" in sys.modules:
        return
    gc.disable()
    try:
        importlib.import_module("timm_hdarts")
        gc.freeze()
    finally:
        gc.enable()
