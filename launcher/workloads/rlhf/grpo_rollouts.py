"""Gives GRPO's trainer its completions. One rollout may serve several steps."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from launcher.workloads.generation import Completion
from launcher.workloads.rlhf.ppo.sequences import mask_of, table
from launcher.workloads.rlhf.sampling.sampler import Sampler
from launcher.workloads.training.session import Session

Prompts = list[list[int]]

_NOT_DECODING = ("pad_token_id", "bos_token_id", "eos_token_id")


def decoding_of(generation_kwargs: dict[str, Any]) -> dict[str, Any]:
    """Returns those of TRL's settings for generating that ask for anything."""
    asked = {name: value for name, value in generation_kwargs.items() if value is not None}
    unset = (*_NOT_DECODING, *(["repetition_penalty"] if asked.get("repetition_penalty") == 1 else []))
    return {name: value for name, value in asked.items() if name not in unset}


@dataclass(frozen=True)
class Share:
    """Holds this rank's completions of one step."""

    prompts: Prompts
    completions: list[Completion]
    old_log_probs: list[list[float]] | None = None
    """If the step comes later in its rollout, these are the trainer's own from when it was sampled."""

    def for_trl(self) -> dict[str, Any]:
        log_probs = [one.log_probs for one in self.completions]
        return {
            "prompt_ids": self.prompts,
            "completion_ids": [one.ids for one in self.completions],
            "logprobs": log_probs if all(log_probs) else None,
        }


@dataclass
class Rollouts:
    """All ranks must call each method together."""

    session: Session
    sampler: Sampler
    log_probs_of: Callable[[torch.Tensor, torch.Tensor, int], torch.Tensor]
    """It gets tokens, their mask, and the length of the completions at their end."""
    _waiting: deque[Share] = field(default_factory=deque)

    def for_validation(self, prompts: Prompts) -> Share:
        return Share(prompts, self._sample(prompts, len(prompts)))

    def for_step(self, prompts: Prompts, later: Callable[[], list[Prompts]]) -> Share:
        """Returns the share of these prompts. If it starts a rollout, `later` gives those of its further steps."""
        if not self._waiting:
            steps, size = [prompts, *later()], len(prompts)
            sampled = self._sample([prompt for own in steps for prompt in own], size)
            for number, own in enumerate(steps):
                completions = sampled[number * size : (number + 1) * size]
                old = list(self._log_probs(own, completions)) if number else None
                self._waiting.append(Share(own, completions, old))
        assert self._waiting[0].prompts == prompts, "a step was sampled ahead for other prompts than its own"
        return self._waiting.popleft()

    def _sample(self, prompts: Prompts, at_once: int) -> list[Completion]:
        # The session has seeded this step and rank.
        seed = int(torch.randint(2**62, ()))
        return self.sampler.sample(prompts, self.session.weights_step, seed, at_once)

    @torch.no_grad()
    def _log_probs(self, prompts: Prompts, completions: list[Completion]) -> Iterator[list[float]]:
        size, device = self.session.run.settings.model.train_batch_size, self.session.world.device
        for first in range(0, len(prompts), size):
            asked, answers = (
                prompts[first : first + size],
                [one.ids for one in completions[first : first + size]],
            )
            ids, attended = (
                torch.cat([padded(asked, device, "left"), padded(answers, device)], 1)
                for padded in (table, mask_of)
            )
            rows = self.log_probs_of(ids, attended.long(), max(map(len, answers))).tolist()
            yield from (row[: len(answer)] for row, answer in zip(rows, answers, strict=True))
