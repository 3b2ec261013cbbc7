"""Works out a training stage's steps as its trainer will, and what one of them holds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from launcher.planning.forecasting.history import Measured
from launcher.settings.speedups import COMPILED, FP8
from launcher.settings.token_batch import FEWEST_STEPS, recipe_rows_for
from launcher.stages.training.stage import Training
from validations.forecast import Range
from validations.memory.architecture import Architecture
from validations.rows import Rows
from validations.speed import Step

if TYPE_CHECKING:
    from launcher.planning.data.epochs import Epoch

UNSEEN_LENGTH = Range(0.1, 0.35, 1)
"""An example that cannot be read is taken to fill this share of the width."""


@dataclass(frozen=True)
class Batch:
    """Describes the steps of a stage on this data. `epoch` is None if the data cannot be read."""

    stage: Training
    epoch: "Epoch | None"

    @property
    def rows(self) -> Rows | None:
        rows, epoch = self.stage.rows, self.epoch
        if rows is None or epoch is None:
            return rows
        if epoch.has_labels:
            return None
        # Prepared data may bring another width than the plan knows of.
        rows = Rows.of(rows.tokens, epoch.width, rows.ranks, rows.most_in_a_pass)
        if not self.stage.settings.model.fit_tokens_per_step:
            return rows
        return recipe_rows_for(rows, round(epoch.examples * epoch.mean), math.ceil(max(epoch.lengths)))

    @property
    def size(self) -> int:
        """Returns the tokens of a step if it has rows, and otherwise its examples or completions."""
        stage = self.stage
        if rows := self.rows:
            return rows.tokens
        if stage.rows:
            return stage.settings.model.train_batch_size * stage.rows.ranks
        return getattr(getattr(stage.settings, "ppo", None), "rollout_size", None) or stage.global_batch

    @property
    def fixed_steps(self) -> tuple[int, str] | None:
        """Returns the steps and the key that sets them, unless the data decides."""
        if episodes := getattr(getattr(self.stage.settings, "ppo", None), "episodes", None):
            return math.ceil(episodes / self.size), "ppo.episodes"
        steps = self.stage.settings.trainer.max_steps
        return (steps, "trainer.max_steps") if steps else None

    @property
    def steps_in_an_epoch(self) -> Range | None:
        if (epoch := self.epoch) is None:
            return None
        if rows := self.rows:
            steps = epoch.examples * epoch.mean / (rows.tokens * epoch.filled_share(rows.width))
            return epoch.doubt_of_tokens * steps
        each = getattr(getattr(self.stage.settings, "grpo", None), "num_generations", 1)
        return epoch.doubt_of_examples * (epoch.examples * each / self.size)

    def steps_in_an_epoch_after(self, earlier: Sequence[Measured]) -> tuple[Range, str] | None:
        """Returns what a run on the same data has shown, and its name."""
        may_shrink = bool(self.stage.rows and self.stage.settings.model.fit_tokens_per_step)
        for one in sorted((one for one in earlier if one.epochs), key=lambda one: -one.epochs):
            then = one.steps / one.epochs
            if not self.rows:
                return Range.around(then * one.work.batch / self.size), one.run
            # The job may have lowered the batch that was planned.
            if one.work.batch == self.size or not (may_shrink and then < 2 * FEWEST_STEPS):
                steps = then * one.work.batch / self.size
                steps = max(steps, min(then, FEWEST_STEPS)) if may_shrink else steps
                return Range.around(steps, 1.03 if one.epochs > 0.5 else 1.2), one.run
        return None

    @property
    def is_length_a_guess(self) -> bool:
        """Says whether a step's tokens depend on examples that cannot be read."""
        return not (self.epoch or self.rows or self.stage.joins_documents)

    @property
    def _sides(self) -> int:
        return 2 if self.stage.record_shape == "pair" else 1

    @property
    def _length(self) -> float:
        if self.epoch:
            return self.epoch.mean
        room = self.stage.width - getattr(getattr(self.stage, "sampling", None), "max_new_tokens", 0)
        return max(1, room) * (UNSEEN_LENGTH.middle if self.is_length_a_guess else 1)

    @property
    def tokens(self) -> float:
        return self.size if self.rows else self.size * self._sides * self._length

    def step(self, model: Architecture) -> Step:
        stage, rows, epoch = self.stage, self.rows, self.epoch
        ranks, names = stage.layout.data_parallel, stage.speedups.names
        attended = epoch.attended if epoch else self._length
        micro_batch = stage.settings.model.train_batch_size
        return Step(
            stage.load(model),
            sequences=rows.each_rank * ranks if rows else self.size * self._sides,
            tokens=rows.width if rows else self._length,
            attended=attended,
            passes=rows.passes if rows else math.ceil(self.size / (ranks * micro_batch)),
            devices=stage.layout.processes,
            updates=getattr(getattr(stage.settings, "ppo", None), "epochs", 1),
            is_compiled=COMPILED in names,
            in_fp8=FP8 in names,
        )

    @property
    def validation(self) -> float:
        """Returns the steps that take as long as one validation, which has no backward pass."""
        stage, epoch, rows = self.stage, self.epoch, self.rows
        if epoch is None:
            return 0.0
        model, limit = stage.settings.model, stage.settings.trainer.limit_val_batches
        each = epoch.mean if rows else 1
        in_a_pass = rows.each_pass * rows.width if rows else model.train_batch_size
        in_a_pass_of_all = stage.layout.data_parallel * ((model.val_batch_size or 0) * each or in_a_pass)
        held_out = min(epoch.held_out * each, math.inf if limit is None else limit * in_a_pass_of_all)
        return held_out / self.size / (1 if stage.record_shape == "prompt" else 3)


def whole_steps(epochs: float, in_an_epoch: Range) -> Range:
    return Range(*(max(1, math.ceil(round(epochs * steps, 6))) for steps in in_an_epoch.figures))
