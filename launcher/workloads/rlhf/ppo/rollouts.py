"""Defines what passes between PPO's two sides, and which prompts make up a step. It needs no torch."""

import math
from dataclasses import dataclass

from launcher.settings.rlhf import PpoSettings
from launcher.workloads.training.data_order import NO_SKIPS, Cursor, Skips


@dataclass(frozen=True)
class Episode:
    prompt: list[int]
    completion: list[int]
    """It includes the end token, if there was one."""
    log_probs: list[float]
    """Holds one for each token of the completion, under the weights that sampled it."""
    reference_log_probs: list[float]
    score: float
    is_cut_short: bool


@dataclass(frozen=True)
class Schedule:
    """Assigns prompts to steps. Positions count the prompts of an endless shuffled stream, for any number of ranks."""

    first_step: int
    """Counts the steps that earlier attempts have done."""
    first_position: int
    total_steps: int
    rollout_size: int
    piece_size: int
    skips: Skips = NO_SKIPS

    @classmethod
    def of(
        cls, settings: PpoSettings, prompts: int, first_step: int, position: int, skips: Skips = NO_SKIPS
    ) -> "Schedule":
        ppo, trainer = settings.ppo, settings.trainer
        assert ppo.rollout_size and ppo.generation_batch_size, "the stage works them out"
        end = ppo.episodes or trainer.max_epochs * prompts
        # A number of episodes is learned from in full, like a number of steps.
        skipped = -skips.between(0, position) if ppo.episodes else skips.between(position, end)
        left = max(0, math.ceil((end - position - skipped) / ppo.rollout_size))
        total = trainer.max_steps if trainer.max_steps and not ppo.episodes else first_step + left
        return cls(first_step, position, total, ppo.rollout_size, ppo.generation_batch_size, skips)

    @property
    def steps(self) -> range:
        """Returns the steps that are left."""
        return range(self.first_step + 1, self.total_steps + 1)

    def position_after(self, step: int) -> int:
        return (
            Cursor(self.first_position).after((step - self.first_step) * self.rollout_size, self.skips).done
        )

    def pieces(self, step: int, rank: int, ranks: int) -> list[list[int]]:
        """Returns one learner's prompts of a step, in the batches that are sampled at once."""
        size = self.rollout_size // ranks
        start = self.position_after(step - 1)
        share = [self.skips.nth(start, rank * size + ahead) for ahead in range(size)]
        return [share[at : at + self.piece_size] for at in range(0, size, self.piece_size)]
