"""Frozen networks that others trained. None of them is a module of a model, so no checkpoint or EMA holds a copy."""
