"""Learning rules, each with its objectives and its training stages."""
