"""Stage 3, the actor-critic and its learning rule."""
