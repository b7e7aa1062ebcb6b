"""The dreamloom command."""
