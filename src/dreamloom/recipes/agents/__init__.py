"""The recipes `atari` and `control`: an agent and its world model."""
