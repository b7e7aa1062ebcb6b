"""Representation autoencoders, and the flow transformers that generate their latents."""
