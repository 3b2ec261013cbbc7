"""Watches training for divergence, and goes back to the last good checkpoint without the batches that led to it.

Going back is a restart: the ranks remove the later checkpoints, write down what to skip, and exit. That is the same
for every strategy and trainer, and leaves nothing of the bad steps in memory.
"""

import hashlib
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, NoReturn

import torch

from launcher.agent import checkpoints, records
from launcher.settings import dotted
from launcher.settings.training import TrainerSettings
from launcher.workloads.stage_run import StageRun, WorkloadError
from launcher.workloads.training.checkpoint_store import CheckpointStore
from launcher.workloads.training.data_order import Cursor, Origin, Skips, spans_of
from launcher.workloads.training.leaps import PATIENCE, Leaps
from launcher.workloads.training.model_checks import DivergedError
from launcher.workloads.training.rollbacks import (
    Rollback,
    located,
    read_rollbacks,
    write_rollbacks,
)
from launcher.workloads.training.shrinking import leave_note
from launcher.workloads.training.world import World
from validations.parallelism import counted

STATE_KEY = "divergence"

_MOST_ROLLBACKS, _WITHIN_STEPS = 5, 1000
_MOST_SKIPPED = 1 / 3
_PATIENCE_AT_THE_END = PATIENCE // 2
_SHAPE_THE_LOSS = (
    *("trainer.max_steps", "trainer.max_epochs", "trainer.args", "rm", "dpo", "grpo", "ppo"),
    *("model.optim", "model.global_batch_size", "model.max_context_width", "model.config_overrides"),
)

Namer = Callable[[Sequence[int]], list[Origin]]
"""Returns the origins of positions in the stream. All ranks call it together."""


class Guard:
    """All ranks must call each method together. They see the same figures, and so decide alike."""

    def __init__(
        self, run: StageRun[Any], world: World, store: CheckpointStore, saved: Mapping[str, Any]
    ) -> None:
        self._run, self._store, self._world = run, store, world
        self._settings: TrainerSettings = run.settings.trainer
        state = saved.get(STATE_KEY, {})
        self._judged = self._newest = int(saved.get("step", 0))
        self._good = int(state.get("good", self._newest))
        """The checkpoint of this step is the one to go back to, since the step after it had an ordinary loss."""
        self._leaps = Leaps(**state.get("leaps", {}))
        if state.get("basis") != self._basis and not self._leaps.high:
            self._leaps = Leaps(opening=self._leaps.opening)
        self._cursors = {step: Cursor(done, tuple(rest)) for step, done, rest in state.get("cursors", ())}
        self._pending: list[torch.Tensor] = []
        self._rollbacks: list[Rollback] = []
        self._namer: Namer | None = None
        self._figure, self._total = "loss", math.inf
        self._is_scaled = self._ends_short = False
        self.skips = Skips()

    def recall(self, resume_from: Path | None) -> None:
        """Agrees on what earlier attempts have skipped. Call it before the data is read, whose account shows that."""
        run, world = self._run, self._world
        found = self._earlier_rollbacks(resume_from) if world.rank == 0 else []
        self._rollbacks = [Rollback(**one) for one in world.gather(list(map(asdict, found)))[0]]
        world.on_writers(lambda: write_rollbacks(run.folder, self._rollbacks))
        self.skips = Skips(tuple(sorted((a, b) for one in self._rollbacks for a, b in one.positions)))
        is_there = world.is_writer and checkpoints.folder_for(run.checkpoint_dir, self._good).exists()
        was_gone_back_to = any(one.back_to == self._newest for one in self._rollbacks)
        if (self._good and not world.any(is_there)) or was_gone_back_to:
            self._good = self._newest

    def _earlier_rollbacks(self, resume_from: Path | None) -> list[Rollback]:
        own = read_rollbacks(self._run.folder)
        if resume_from:
            # A run that goes on from another's checkpoint has only that.
            return max(own, read_rollbacks(resume_from), key=len)
        # With no checkpoint, the data may have been mended before a `resume`.
        return [one for one in own if one.round == records.round_of(self._run.folder)]

    @property
    def _basis(self) -> str:
        """Returns a digest of the settings that `resume` may change, and with them the loss or its noise."""
        config = self._run.planned.saved()
        text = json.dumps([dotted.get(config, key) for key in _SHAPE_THE_LOSS], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def begin(
        self,
        total_steps: int,
        cursor: Cursor,
        namer: Namer | None,
        *,
        scales_loss: bool = False,
        ends_short: bool = False,
    ) -> None:
        """Without a `namer` the loop cannot skip, and divergence ends it.

        If it `ends_short`, its last step may have few examples, whose loss says too little to begin a leap.
        """
        self._total, self._namer = total_steps, namer
        self._is_scaled, self._ends_short = scales_loss, ends_short
        self._cursors[self._judged] = cursor

    def note(self, step: int, cursor: Cursor, loss: torch.Tensor, reward: torch.Tensor | None = None) -> None:
        """Notes where a step has left the stream, and this rank's loss, without waiting for its device.

        A policy's loss is about 0 whatever it does. So it need only be finite, and a fall of the `reward` is the leap.
        """
        self._cursors[step], self._figure = cursor, "loss" if reward is None else "reward"
        self._pending.append(loss.float() if reward is None else 0 * loss.float() - reward)

    def _look(self) -> None:
        """Judges the steps that were noted, one by one, so that the outcome does not depend on when it is called."""
        pending, self._pending, leaps = self._pending, [], self._leaps
        for total in self._world.sum(*torch.stack(pending).tolist()) if pending else ():
            self._judged = step = self._judged + 1
            before, lasted = self._describe(), len(leaps.high)
            is_short = self._ends_short and step >= self._total and not lasted
            threshold = None if is_short else self._settings.leap_threshold
            leaps.add(total / self._world.size, threshold, follows_a_skip=self._follows_a_skip(step))
            # Under fp16 an overflow is routine: the step is skipped and the loss scale lowered.
            if not (math.isfinite(total) or self._is_scaled):
                self._go_back(self._first_suspect(), step, f"the loss is not finite at step {step}")
            if len(leaps.high) >= (PATIENCE if step < self._total else _PATIENCE_AT_THE_END):
                self._go_back(self._first_suspect(), step, f"{self._describe()} and has not come back")
            if lasted and not leaps.high and self._follows_a_skip(step - lasted):
                self._go_back(step - lasted, step - 1, before, has_ended=True)
            if not leaps.high:
                self._good = self._newest
        oldest = self._judged - len(leaps.high) - 1
        self._cursors = {step: cursor for step, cursor in self._cursors.items() if step >= oldest}
        self._store.spare(self._good)

    def _follows_a_skip(self, step: int) -> bool:
        """Returns whether the step is the first after a skip. A leap there is the rest of the same stretch."""
        return bool(self._rollbacks) and self._rollbacks[-1].first_step == step

    def _first_suspect(self) -> int:
        """Returns the step before the leap, since its update may be what the leap shows."""
        began = self._judged - len(self._leaps.high) + 1
        return began if self._follows_a_skip(began) else began - 1

    def _describe(self) -> str:
        leaps, began = self._leaps, self._judged - len(self._leaps.high) + 1
        if not leaps.high or leaps.high[0] is None:
            return f"the loss is not finite at step {began}"
        sign, verb = (1, "leapt") if self._figure == "loss" else (-1, "fell")
        return f"the {self._figure} {verb} from {sign * leaps.level:.3g} to {sign * leaps.high[0]:.3g} at step {began}"

    @contextmanager
    def blaming(self, step: int, cursor: Cursor | None = None) -> Iterator[None]:
        """Looks, then goes back if the block finds this step's gradient or result not finite, on all ranks alike.

        A step that has yet to be noted brings its `cursor`.
        """
        self._cursors |= {step: cursor} if cursor else {}
        self._look()
        try:
            yield
        except DivergedError as error:
            self._go_back(self._first_suspect() if self._leaps.high else step, step, error.problem)

    def note_checkpoint(self, step: int) -> dict[str, Any]:
        """Returns the state for this step's checkpoint."""
        self._newest = step
        if step >= self._total and not self._leaps.high:
            self._good = step
            self._store.spare(step)
        cursors = [[number, one.done, one.waiting] for number, one in sorted(self._cursors.items())]
        state = {"good": self._good, "basis": self._basis, "leaps": asdict(self._leaps), "cursors": cursors}
        return {STATE_KEY: state}

    def before_publishing(self, step: int) -> None:
        """Fails if training has ruined the weights of this step. Warns of a leap that was too short to judge."""
        leaps, is_judged = self._leaps, self._figure == "loss" and self._settings.leap_threshold
        if is_judged and step == self._judged and leaps.is_ruined:
            raise DivergedError(
                f"the loss has crept up from {leaps.opening[0]:.3g} to {leaps.level:.3g}. "
                "There is no one step to go back to, so this takes a new launch"
            )
        if not self._leaps.high:
            self._store.spare(self._newest)
        elif step >= self._first_suspect() and self._world.rank == 0:
            kept = f", and checkpoint-{self._good} is from before it" if self._good else ""
            records.warn(
                f"{self._describe()}, too near the end to tell that from noise. "
                f"The published model is that of step {step}{kept}."
            )

    def _go_back(self, first: int, last: int, problem: str, *, has_ended: bool = False) -> NoReturn:
        run, world = self._run, self._world
        first = max(first, self._good + 1)
        self._store.discard_after(self._good)
        if not self._namer or not {first - 1, last} <= self._cursors.keys() or first > last:
            raise DivergedError(problem)
        rollback = self._rollback(first, last, has_ended, self._namer)
        if refusal := self._refusal(rollback):
            world.print(
                f"all records of the last batches: {json.dumps(rollback.records, ensure_ascii=False)}"
            )
            raise DivergedError(f"{problem}, and {refusal}. The last batches had {rollback.named}")
        place = f"step {self._good}" if self._good else "the start"
        message = (
            f"{problem}, so training goes back to {place} and skips the batches of "
            f"{counted(rollback.steps, 'step')} from step {first} on, with {rollback.named}"
        )
        run.require_newest_attempt()
        world.on_writers(lambda: write_rollbacks(run.folder, [*self._rollbacks, rollback]))
        if world.rank == 0:
            run.log_event("rollback", message, first, back_to=self._good, skipped_steps=rollback.steps)
        leave_note(run, world, rolled_back=True)
        raise WorkloadError(
            f"training has diverged, and goes back to {place} ({records.ROLLBACKS_FILE} has more)"
        )

    def _rollback(self, first: int, last: int, has_ended: bool, namer: Namer) -> Rollback:
        start, end, steps = self._cursors[first - 1], self._cursors[last], last - first + 1
        positions = start.until(end, self.skips)
        # A stretch that outlasts a skip may be long, so each further skip at that place is twice as long.
        earlier = sum(one.steps for one in self._this_round if one.first_step == first)
        further = 0 if has_ended else int(min(earlier, self._total - last))
        positions += end.until(end.after(further * len(positions) // steps, self.skips), self.skips)
        this_round = records.round_of(self._run.folder)
        return Rollback(
            this_round, self._good, first, steps + further, spans_of(positions), *located(namer(positions))
        )

    @property
    def _this_round(self) -> list[Rollback]:
        return [one for one in self._rollbacks if one.round == records.round_of(self._run.folder)]

    def _refusal(self, rollback: Rollback) -> str | None:
        if self._settings.on_divergence == "fail":
            return f"{self._run.key('trainer.on_divergence')} is fail"
        recent = [one for one in self._this_round if one.first_step > rollback.first_step - _WITHIN_STEPS]
        if len(recent) >= _MOST_ROLLBACKS:
            return f"it keeps happening: {len(recent)} rollbacks have not helped"
        if rollback.steps + sum(one.steps for one in self._this_round) > _MOST_SKIPPED * self._total:
            again = f"it keeps happening: after {counted(len(recent), 'rollback')}, " if recent else ""
            return f"{again}going back would skip more than a third of all steps"
        return None
