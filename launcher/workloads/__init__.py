"""Runs inside the job. The only code that imports torch and its kin."""
