"""An autoencoder, a world model and a policy for the sprites and the scenery of a flat-colour screen."""
