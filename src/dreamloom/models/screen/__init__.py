"""An autoencoder, a world model and a policy for the sprites and the scenery of a flat-colour screen.

Stored weights load by attribute name, so the modules that handle prototypes keep `look` in theirs.
"""
