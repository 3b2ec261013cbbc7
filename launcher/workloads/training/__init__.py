"""Holds the workload of the training and tuning stages, and the parts that other trainers reuse."""
