"""From a command line to a typed config."""
