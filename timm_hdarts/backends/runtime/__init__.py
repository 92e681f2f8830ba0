"""Caches compiled graphs, and runs them under autograd and in CUDA graphs."""
