"""Stage 2, the world model."""
