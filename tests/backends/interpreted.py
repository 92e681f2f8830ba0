"""Runs the Triton kernels on the CPU, in a process that test_triton.py starts with TRITON_INTERPRET=1."""

import importlib
import pkgutil

from triton.runtime.interpreter import InterpretedFunction

from tests.backends.kernel_cases import CASES, check_case
from timm_hdarts.backends.cuda import kernels, launcher, tiling
from timm_hdarts.backends.runtime import targets

EVAL_MODE_CASES = ("conv_with_bias", "sep_conv_3x3_stride_1", "weighted_sum_stride_2", "squeeze_excite_term")


def find_all_kernels():
    modules = [
        importlib.import_module(f"{kernels.__name__}.{info.name}") for info in pkgutil.iter_modules(kernels.__path__)
    ]
    return {
        function
        for module in modules
        for name, function in vars(module).items()
        if isinstance(function, InterpretedFunction) and name.endswith("_kernel")
    }


def main():
    targets.select_target = lambda images: targets.CudaTarget()
    tiling.get_tiles_per_program = lambda *_, **__: 2  # as on large feature maps
    tiling.SQUEEZE_EXCITE_OPTIONS = {"BLOCK_M": 32}  # two tiles for each image
    launched_kernels, launch = set(), launcher._KernelLaunch.__call__
    launcher._KernelLaunch.__call__ = lambda self, spaces: (launched_kernels.add(self.kernel), launch(self, spaces))
    for name in CASES:
        check_case(name, training=True)
    for name in EVAL_MODE_CASES:
        check_case(name, training=False)
    assert launched_kernels == find_all_kernels()


if __name__ == "__main__":
    main()
