"""The commands `atari100k` and `control100k`."""
