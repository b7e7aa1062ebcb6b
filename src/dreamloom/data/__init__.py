"""The episode store, its cached latents and the windows drawn from them."""
