"""Holds the stage classes, each of which turns typed settings into a Job. A stage knows no cluster."""
