"""The training loop. It knows nothing of benchmarks."""
