"""A small autoencoder, and a flow MLP that predicts its latents."""
