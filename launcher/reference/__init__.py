"""Derives the key reference, the JSON Schema for editors, and shell completions from the settings models."""
