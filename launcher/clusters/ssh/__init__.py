"""Reaches another machine through the system's `ssh`."""
