"""The autoencoder `screen`."""
