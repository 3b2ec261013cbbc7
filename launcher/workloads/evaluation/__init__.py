"""Holds the workloads of the stage `evaluation`: loss, generation and the harness."""
