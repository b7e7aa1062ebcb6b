"""Screens of flat colours as a few objects, found by counting and without gradients."""
