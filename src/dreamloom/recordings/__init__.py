"""Reading recordings in the forms that people have them, into an episode store."""
