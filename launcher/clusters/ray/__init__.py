"""Submits a run to Ray as one job, whose driver places the stages in turn."""
