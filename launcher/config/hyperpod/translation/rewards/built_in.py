"""Gives `grpo.function` a file to name for the rewards that verl has built in."""

from launcher.workloads.rlhf.verl_rewards import by_data_source, gsm8k

__all__ = ["by_data_source", "gsm8k"]
