"""Holds the stages' typed settings and the formats of data files, which the launcher and the jobs both read."""
