"""The recipes `rae` and `generate`: an autoencoder and a generator for a set of pictures."""
