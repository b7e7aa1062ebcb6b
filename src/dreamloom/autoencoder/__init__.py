"""Stage 1, from observations to latents and back."""
