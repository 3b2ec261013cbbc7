"""Builds the commands of the programs that start a stage's ranks: torchrun, accelerate, DeepSpeed and Ray."""
