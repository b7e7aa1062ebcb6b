"""The recipe `memory`."""
