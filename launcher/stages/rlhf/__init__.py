"""Holds the stages that train on preferences and rewards."""
