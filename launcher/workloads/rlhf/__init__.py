"""Holds the workloads that learn from preferences and rewards: reward models, DPO, GRPO and PPO."""
