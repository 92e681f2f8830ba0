"""Atomic writes, logging and other helpers that have no dependencies in this package."""
