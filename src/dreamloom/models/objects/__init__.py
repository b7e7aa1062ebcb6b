"""An autoencoder and a world model for the moving objects of a flat-colour screen.

Stored weights load by attribute name, so the sprite atlas is `album`, and its prototypes are `looks`.
"""
