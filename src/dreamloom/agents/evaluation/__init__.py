"""Benchmarks of an agent's play and of its world model's predictions."""
