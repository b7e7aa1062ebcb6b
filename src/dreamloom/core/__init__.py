"""Configs, errors, seeds, files and the types that every other package shares."""
