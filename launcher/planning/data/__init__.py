"""Reads local data as the job will, so that its faults show before the queue."""
