"""An independent DARTS implementation, and comparisons with it. The benchmarks use it as their baseline."""
