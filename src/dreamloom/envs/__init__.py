"""Real environments behind the batched tensor interface."""
