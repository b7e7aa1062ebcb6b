"""Network blocks and distributions."""
