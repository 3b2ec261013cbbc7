"""Sweeps: `-m` makes a run for each point."""
