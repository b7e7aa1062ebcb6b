"""An autoencoder and a world model for the moving objects of a flat-colour screen."""
