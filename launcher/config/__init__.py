"""Composes the config with Hydra, applies the user's overrides, and validates the result."""
