"""Flow matching, in which t = 0 is data and t = 1 is noise."""
