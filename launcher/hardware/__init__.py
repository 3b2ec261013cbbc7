"""Describes the hardware of a node."""
