"""The architecture search: supernet, objective, alpha step, derivation and report."""
