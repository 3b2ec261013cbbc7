"""Follows the validation loss, to keep the best checkpoint and to stop early."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from launcher.agent import checkpoints
from launcher.agent.files import write_json
from launcher.agent.records import SELECTION_FILE, warn
from launcher.settings.experiment import ExperimentSettings
from launcher.workloads.stage_run import StageRun, WorkloadError
from launcher.workloads.training.checkpoint_store import STATE_FILE
from launcher.workloads.training.world import World

STATE_KEY = "selection"
"""A checkpoint's state.json holds its `Progress` under this key."""
LOSS = "eval_loss"

_VALIDATIONS = 20
_TIMINGS = ("_runtime", "_per_second", "_time")


@dataclass
class Progress:
    """Holds what the validations have shown so far. It is the same on all ranks."""

    examples: int | None = None
    """Each validation covers this many examples."""
    step: int | None = None
    """The newest validation was of this step."""
    start_loss: float | None = None
    best_step: int | None = None
    best_loss: float | None = None
    loss_to_beat: float | None = None
    """This is the loss of the last validation that improved by more than `min_delta`."""
    misses: int = 0
    """This many validations have followed that one."""


def best_step_of(checkpoint: Path) -> int | None:
    """Returns the step whose checkpoint a run that resumes from this one may have to publish."""
    try:
        state = json.loads(checkpoints.read_file(checkpoint, STATE_FILE) or b"")
    except ValueError:
        return None
    return Progress(**state.get(STATE_KEY, {})).best_step


def default_interval(total_steps: int) -> int:
    return math.ceil(total_steps / _VALIDATIONS)


@dataclass
class Selection:
    """Decides which step is published, and when to stop. All ranks must call each method together."""

    run: StageRun[Any]
    world: World
    progress: Progress

    @classmethod
    def of(cls, run: StageRun[Any], world: World, saved: Mapping[str, Any]) -> "Selection | None":
        """Goes on from a checkpoint's state.json. Returns None if the stage just publishes its last step."""
        settings: ExperimentSettings = run.settings.exp_manager
        if not settings.selection_key:
            return None
        progress = Progress(**saved.get(STATE_KEY, {}))
        if not settings.keeps_best:
            progress.best_step = progress.best_loss = None
        return cls(run, world, progress)

    @property
    def _settings(self) -> ExperimentSettings:
        settings: ExperimentSettings = self.run.settings.exp_manager
        return settings

    @property
    def is_out_of_patience(self) -> bool:
        patience = self._settings.patience
        return patience is not None and self.progress.misses >= patience

    def state(self) -> dict[str, Any]:
        return {STATE_KEY: asdict(self.progress)}

    def begin(self, examples: int, interval: int) -> None:
        """Checks that validation covers some examples, and the same ones as in earlier attempts."""
        key, before = self.run.key, self.progress.examples
        if not examples:
            raise WorkloadError(
                f"{key(self._settings.selection_key or '')} needs validation data, and there is none. "
                f"Set {key('model.data.val_dir')}, or hold some out with val_share."
            )
        if before not in (None, examples):
            raise WorkloadError(
                f"validation now covers {examples} examples and not {before}, so its loss cannot be compared with "
                f"the earlier ones. Resume with the ranks as they were, or set {key('trainer.limit_val_batches')} "
                f"and {key('model.val_batch_size')} so that all ranks together cover {before}."
            )
        self.progress.examples = examples
        self.world.print(f"validating every {interval} steps")

    def note(self, step: int, loss: float, has_changed: Callable[[], bool]) -> None:
        """Takes in a validation's loss. Rank 0's counts, so that no rounding can part the ranks."""
        progress, loss = self.progress, self.world.gather(loss)[0]
        progress.step = step
        if step == 0:
            progress.start_loss = loss if math.isfinite(loss) else None
            return
        # A warm-up begins with the rate 0, which leaves the starting model. That is never a candidate.
        if progress.loss_to_beat is None and not has_changed():
            return
        if not math.isfinite(loss):
            raise WorkloadError(
                f"training has diverged: the validation loss is not finite at step {step}. "
                "Lower model.optim.lr, or use a longer warm-up or a higher precision."
            )
        min_delta = self._settings.early_stopping_callback_params.min_delta or 0
        if progress.loss_to_beat is None or loss < progress.loss_to_beat - min_delta:
            progress.loss_to_beat, progress.misses = loss, 0
        else:
            progress.misses += 1
        if self._settings.keeps_best and (progress.best_loss is None or loss < progress.best_loss):
            progress.best_step, progress.best_loss = step, loss
            self.world.print(f"step {step} has the lowest validation loss so far, {loss:.4g}")

    def report(self, last_step: int, total_steps: int, figures: Mapping[str, float]) -> None:
        """Says what was published and why training ended. `figures` are the published model's. Call it on rank 0."""
        progress, loss = self.progress, figures[LOSS]
        step = progress.best_step or last_step
        which = "the best" if progress.best_step else "the last"
        summary = f"published step {step}, {which}, with a validation loss of {loss:.4g}"
        if last_step < total_steps:
            min_delta = self._settings.early_stopping_callback_params.min_delta
            by = f" by more than {min_delta:g}" if min_delta else ""
            span = "one validation" if progress.misses == 1 else f"{progress.misses} validations"
            summary += f"; stopped early at step {last_step} of {total_steps}, as the loss had not fallen{by} in {span}"
        else:
            summary += f"; trained all {total_steps} steps"
        self.run.require_newest_attempt()
        write_json(
            self.run.folder / SELECTION_FILE,
            {
                "published_step": step,
                "last_step": last_step,
                "stopped_early": last_step < total_steps,
                "summary": summary,
                "figures": {
                    name: value
                    for name, value in figures.items()
                    if name.startswith("eval_") and not name.endswith(_TIMINGS) and math.isfinite(value)
                },
            },
        )
        self.world.print(summary)
        if progress.start_loss is not None and loss >= progress.start_loss:
            warn(
                f"training did not improve on the starting model: its validation loss was {progress.start_loss:.4g}, "
                f"and that of the published step {step} is {loss:.4g}. Keep using the starting model, or try a lower "
                f"{self.run.key('model.optim.lr')}, a shorter {self.run.key('trainer.val_check_interval')} "
                "or more data."
            )
