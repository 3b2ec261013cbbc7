"""Estimates how much of a device's memory a training step needs, by arithmetic and without torch."""
