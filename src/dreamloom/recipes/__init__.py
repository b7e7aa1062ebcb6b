"""The packaged recipes, their wiring and loaded runs."""
