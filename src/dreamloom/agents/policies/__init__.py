"""Policies that work with any world model."""
