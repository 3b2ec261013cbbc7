"""Holds the stages that evaluate, convert and export a trained model."""
