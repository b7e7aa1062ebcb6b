"""Frozen pretrained networks. None is a submodule of a model, so no checkpoint or EMA holds a copy."""
