"""The run folder and its record."""
