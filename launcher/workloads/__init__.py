"""Holds what runs inside a job. No other code imports torch and its kin."""
