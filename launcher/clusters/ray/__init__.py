"""Submits a run to Ray as one job, whose driver places each stage when its turn has come."""
