"""One reader for each format of recordings, images and tables."""
