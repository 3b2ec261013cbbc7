"""Turns a recipe into a checked chain of jobs. This file imports nothing, since the agent loads it on bare nodes."""

__version__ = "0.3.0"
