"""Derivation of a genotype from alphas."""
