"""The evaluator and its benchmarks."""
