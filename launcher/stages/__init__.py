"""Stage classes: typed settings in, a Job out. A stage knows no cluster."""
