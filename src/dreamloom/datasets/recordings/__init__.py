"""Readers of videos, robot and RL data sets, and their import into an episode store."""
