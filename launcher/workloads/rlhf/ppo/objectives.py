"""Computes PPO's rewards, advantages and losses. A tensor has a row for each completion and a column for each token.

`mask` is true from the first token up to the end token. Whatever stands elsewhere, even NaN, has no effect.
"""

import torch
from torch import Tensor


def token_rewards(scores: Tensor, log_ratios: Tensor, mask: Tensor, kl_coef: float) -> Tensor:
    """Returns each token's KL penalty, with the score added at the last token."""
    rewards = torch.where(mask, -kl_coef * log_ratios, 0)
    return rewards.scatter_add(1, mask.sum(1, keepdim=True) - 1, scores[:, None])


def advantages_and_returns(
    rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, gae_lambda: float
) -> tuple[Tensor, Tensor]:
    """Computes generalised advantage estimates. The value after the last token is 0."""
    rewards, values = torch.where(mask, rewards, 0), torch.where(mask, values, 0)
    td_errors = rewards + gamma * torch.nn.functional.pad(values[:, 1:], (0, 1)) - values
    advantages, later = torch.zeros_like(values), torch.zeros_like(values[:, 0])
    for token in reversed(range(values.shape[1])):
        advantages[:, token] = later = td_errors[:, token] + gamma * gae_lambda * later
    return advantages, advantages + values


def policy_loss(
    log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, mask: Tensor, clip_range: float
) -> tuple[Tensor, Tensor]:
    """Returns the clipped loss summed over the tokens, and the number of tokens at which clipping took effect."""
    ratios, advantages = (log_probs - old_log_probs)[mask].exp(), advantages[mask]
    plain, clipped = -advantages * ratios, -advantages * ratios.clamp(1 - clip_range, 1 + clip_range)
    return torch.maximum(plain, clipped).sum(), (clipped > plain).sum()


def value_loss(
    values: Tensor, old_values: Tensor, returns: Tensor, mask: Tensor, clip_range: float
) -> Tensor:
    """Returns the clipped squared error, summed over the tokens."""
    values, old_values, returns = values[mask], old_values[mask], returns[mask]
    clipped = old_values + (values - old_values).clamp(-clip_range, clip_range)
    return torch.maximum((values - returns) ** 2, (clipped - returns) ** 2).sum() / 2
