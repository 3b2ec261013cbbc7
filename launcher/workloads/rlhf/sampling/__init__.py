"""Samples the rollouts of GRPO and PPO from the policy as it is now."""
