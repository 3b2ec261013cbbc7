"""Turns a typed config into a Plan, and checks it before the queue."""
