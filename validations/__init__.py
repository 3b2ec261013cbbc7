"""Holds the config types and rules that stages and back ends share. It imports nothing from `launcher`."""
