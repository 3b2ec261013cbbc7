"""Turns a recipe into a checked chain of jobs. Imports nothing here: the agent loads this on bare nodes."""

__version__ = "0.2.0"
