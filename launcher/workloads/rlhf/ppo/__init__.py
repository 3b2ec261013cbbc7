"""Implements PPO: one core that makes experience and learns from it, run colocated or on Ray actors."""
