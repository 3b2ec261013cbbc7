"""Holds the stages that pre-train and tune a model, and sizes their hardware."""
