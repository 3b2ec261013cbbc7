"""Reads the configs of model types. Each reader mirrors that model's classes in transformers."""
