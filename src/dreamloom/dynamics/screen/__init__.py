"""The world model `screen`."""
