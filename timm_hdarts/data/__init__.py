"""Datasets, from files to normalized batches on a device."""
