"""DIAMOND (Alonso et al., 2024): a diffusion model of pixels, a model of rewards and endings, and an actor-critic."""
