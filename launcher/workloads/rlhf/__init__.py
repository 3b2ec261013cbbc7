"""Learning from preferences and rewards: reward models, DPO, GRPO and PPO."""
