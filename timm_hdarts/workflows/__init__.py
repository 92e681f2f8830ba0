"""Compositions of search and training."""
