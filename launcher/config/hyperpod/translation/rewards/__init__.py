"""Holds the rewards that verl has built in. This folder travels with a run, as that of a user's function does."""
