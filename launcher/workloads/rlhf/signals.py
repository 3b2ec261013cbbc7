"""Checks the training signals of preference and reinforcement learning.

Before the first update the policy is its own reference. Every log-ratio is then 0, which is what gives DPO its
loss of ln 2 (or its loss type's own value), and GRPO and PPO their KL of 0. Rewards are finite, and not all absent.
"""

import copy
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from torch import Tensor

from launcher.workloads.stage_run import WorkloadError
from launcher.workloads.training.session import Session

_NOISE_RATE = re.compile(r"dropout|drop(_rate|_prob)?$|^(input_)?jitter_noise$|^moe_jitter_eps$")
_PROBE_TOKENS = 32
# Sums run in fp32 at any precision, and their error grows with the root of their up to 2**20 terms.
_ERROR_OF_SUMS: float = 2**10 * torch.finfo(torch.float32).eps
_PROMPTS_TO_A_FIRST_REWARD = 32
_PROMPTS_BETWEEN_REWARDS = 2048


def remove_dropout(model: Any) -> None:
    """Turns off dropout, dropped layers and router noise, which would pass for a change of the policy.

    The config that is saved with the model keeps its rates.
    """
    for module in model.modules():
        if isinstance(module, torch.nn.modules.dropout._DropoutNd):
            module.p = 0.0
        vars(module).update(_zeroed_rates(module))
        config = vars(module).get("config")
        # Some layers, such as Falcon's attention, read their rate from the config at each call.
        is_layer = config is not None and not isinstance(module, transformers.PreTrainedModel)
        if is_layer and isinstance(config, transformers.PreTrainedConfig) and _zeroed_rates(config):
            module.config = copy.copy(config)
            vars(module.config).update(_zeroed_rates(config))


def _zeroed_rates(holder: object) -> dict[str, float]:
    rates = vars(holder).items()
    return {
        name: 0.0 for name, rate in rates if isinstance(rate, float) and rate and _NOISE_RATE.search(name)
    }


@torch.no_grad()
def largest_logit(model: Any, ids: Tensor) -> float:
    """Returns the model's largest absolute logit on the end of one row of tokens. Sharded ranks must all call it."""
    return float(model(input_ids=ids[None, -_PROBE_TOKENS:], use_cache=False).logits.abs().max())


def rounding_allowance(dtype: torch.dtype, device: torch.device, logit: float, tokens: float) -> float:
    """Returns how far rounding alone can part two computations of a log-probability, in the mean over `tokens`.

    Each of the two is off by up to one step of the number format at the size of the largest logit. A mean over
    few tokens gets more room, since rounding can send a single token to another expert.
    """
    uses_tf32 = device.type == "cuda" and torch.get_float32_matmul_precision() != "highest"
    step = float(torch.finfo(torch.float16 if dtype is torch.float32 and uses_tf32 else dtype).eps)
    return 2 * max(step, _ERROR_OF_SUMS) * max(1.0, logit) * (1 + 4 / math.sqrt(tokens))


def require_same_start(
    session: Session,
    section: str,
    log_ratios: Tensor,
    logit: float,
    *,
    other: str = "its reference",
    dtype: torch.dtype | None = None,
) -> None:
    """Fails unless `log_ratios`, one for each of this rank's tokens, are 0 but for rounding. All ranks call it.

    `section` is the key of the stage's own settings, and `dtype` the coarsest format that took part.
    """
    world, options = session.world, getattr(session.run.settings, section)
    total, tokens, logits = world.sum(float(log_ratios.float().abs().sum()), log_ratios.numel(), logit)
    if not tokens:
        return
    if not math.isfinite(total):
        raise WorkloadError(
            "the model's probabilities are not finite before the first update. Check its weights, or use a "
            "higher trainer.precision."
        )
    dtype = dtype or session.strategy.compute_dtype
    scale = logits / world.size / getattr(options, "temperature", 1.0)
    allowed = options.start_tolerance or rounding_allowance(dtype, world.device, scale, tokens)
    found = f"before the first update, the policy differs from {other} by {total / tokens:.2g} nats a token"
    if total / tokens > allowed:
        raise WorkloadError(
            f"{found}, where {allowed:.2g} is allowed, so training would follow a false signal. Look for noise "
            "in the model's training mode, or for an adapter that starts as a change (model.peft.args). "
            f"To accept it, raise {section}.start_tolerance."
        )
    world.print(f"{found}; {allowed:.2g} is allowed")


def finite_rewards(name: str, rewards: Any, completions: Sequence[object]) -> list[float | None]:
    """Checks that the reward `name` gave each completion a finite number, or None where it does not apply."""
    try:
        numbers = [None if reward is None else float(reward) for reward in rewards]
    except (TypeError, ValueError):
        numbers = []
    if len(numbers) != len(completions):
        raise WorkloadError(
            f"{name} returned {rewards!r:.80} for {len(completions)} completions. "
            "It must return a list with one number for each."
        )
    for number in numbers:
        if number is not None and not abs(number) <= torch.finfo(torch.float32).max:
            raise WorkloadError(
                f"{name} returned {number}, which leaves nothing to learn from the completions beside it. "
                "A reward must be finite: give a bad completion a low number, such as -1."
            )
    return numbers


@dataclass
class AbsentRewards:
    """Notices a reward that is None for every prompt, from the start or from some step on."""

    names: Sequence[str]
    is_resumed: bool
    _prompts_since: dict[str, int] = field(default_factory=dict)
    _given: set[str] = field(default_factory=set)

    def count(self, rewards: Tensor, prompts: int) -> None:
        """Counts a batch of `rewards`, which has a column for each name, and NaN for None."""
        for name, is_absent in zip(self.names, rewards.isnan().all(0).tolist(), strict=True):
            self._prompts_since[name] = self._prompts_since.get(name, 0) + prompts if is_absent else 0
            if not is_absent:
                self._given.add(name)

    def check(self, *, is_last_step: bool) -> None:
        for name, prompts in self._prompts_since.items():
            if self.is_resumed or name in self._given:
                is_absent = prompts >= _PROMPTS_BETWEEN_REWARDS
            else:
                is_absent = is_last_step or prompts >= _PROMPTS_TO_A_FIRST_REWARD
            if is_absent:
                raise WorkloadError(
                    f"{name} returned None for every completion of {prompts} prompts in a row, so nothing is "
                    "learned from it. Return a number; 0 serves where it does not apply."
                )
