"""Derives the keys' descriptions, the JSON Schema for editors, and shell completions from the settings models."""
