"""The fused backend.

A module's `forward` is the portable backend, in PyTorch operators. Its `lower` describes the same function in an
intermediate representation (IR), which is compiled to Numba kernel calls or to Triton kernel launches.

Each layer imports only the layers after it: `dispatch`, `runtime`, the targets `cpu` and `cuda`, and `compiler`.
"""
