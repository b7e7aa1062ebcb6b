"""Reading RAEv2's YAML files. Each key is honoured, named in a warning as not honoured, or refused."""
