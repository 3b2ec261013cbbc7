"""Lets any training loop be interrupted and lose nothing. It handles seeds, checkpoints, healing and the output.

    session = Session.start(run)
    ... build the model with StartingModel, then its optimiser ...
    session.strategy.verify(model, wrapped)
    session.disk_space.before_first_step(model, total)
    session.restore(model, optimizer, scheduler)
    session.guard.begin(total, cursor, namer)
    session.begin_training(model, micro_batch)
    for step in range(session.first_step + 1, total + 1):
        session.begin_step(step)
        ... train on the next positions that are not in session.guard.skips ...
        session.guard.note(step, cursor, loss)
        if session.end_step(step, total):
            session.save(step, model, tokenizer, optimizer, scheduler)
        if session.is_pausing:
            break
    session.finish(model, tokenizer)

All ranks must call each method together. `ManagedTrainer` does all this for transformers' and TRL's trainers.
"""

import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers

from launcher.agent.records import DATA_FILE, ROLLBACKS_FILE, SELECTION_FILE
from launcher.settings.training import ModelSettings, Precision
from launcher.workloads import heartbeats
from launcher.workloads.models import untuned
from launcher.workloads.stage_run import StageRun
from launcher.workloads.training import saved_model, shrinking, tensor_files
from launcher.workloads.training.checkpoint_clock import CheckpointClock
from launcher.workloads.training.checkpoint_store import STATE_FILE, CheckpointStore
from launcher.workloads.training.disk_space import DiskSpace
from launcher.workloads.training.divergence import Guard
from launcher.workloads.training.fewer_nodes import note_nodes
from launcher.workloads.training.meter import Meter
from launcher.workloads.training.model_checks import ModelChecks
from launcher.workloads.training.publishing import Publisher
from launcher.workloads.training.selection import Selection, best_step_of
from launcher.workloads.training.slow_ranks import SlowRanks
from launcher.workloads.training.strategies import ExpertParallel, FullySharded, Strategy, TensorParallel
from launcher.workloads.training.world import World, set_numerics

TRACE_FILE = "trace.json.gz"
MERGED_BASE = "merged_base"
"""Names the folder that holds, until the stage has finished, the merged adapter that it started from."""


def choose_strategy(settings: ModelSettings, world: World, precision: Precision) -> Strategy:
    if settings.uses_deepspeed:
        from launcher.workloads.training.zero import Zero

        zero = Zero(settings, world, precision)
        zero.check_node()
        return zero
    if settings.expert_model_parallel_degree > 1:
        return ExpertParallel(settings, world, precision)
    if settings.tensor_model_parallel_degree > 1:
        return TensorParallel(settings, world, precision)
    return (FullySharded if settings.strategy == "fsdp" else Strategy)(settings, world, precision)


@dataclass
class Session:
    run: StageRun[Any]
    """Its settings are, or extend, `TrainingSettings`."""
    world: World
    strategy: Strategy
    store: CheckpointStore
    resume_from: Path | None
    saved: dict[str, Any]
    """Holds that checkpoint's state.json. What the loop gave to `save` is under `loop`."""
    selection: Selection | None = None
    """There is one if the stage keeps its best checkpoint or stops early. The loop gives it each validation."""
    trains: bool = True
    is_pausing: bool = False
    checks: ModelChecks = field(init=False)
    """Whoever builds the model sets this."""
    _step: int = 0
    _is_over: bool = False
    _saved_step: int = 0

    def __post_init__(self) -> None:
        self._clock = CheckpointClock(self.run, self.world.size)
        self._slow_ranks = SlowRanks(self.run, self.world)
        self.guard = Guard(self.run, self.world, self.store, self.saved)

    @classmethod
    def start(cls, run: StageRun[Any]) -> "Session":
        trainer, model = run.settings.trainer, run.settings.model
        # `accelerate launch` passes its own choices on in these; the recipe's are the ones that count.
        for name in ("ACCELERATE_USE_FSDP", "ACCELERATE_USE_DEEPSPEED", "ACCELERATE_MIXED_PRECISION"):
            os.environ.pop(name, None)
        transformers.logging.disable_progress_bar()
        if model.uses_deepspeed and trainer.accelerator != "gpu":
            os.environ["DS_ACCELERATOR"] = "cpu"
        world = World.join(trainer, run.shared_storage, needs_group=model.uses_deepspeed)
        is_sharded = model.strategy == "fsdp" or model.tensor_model_parallel_degree > 1
        # PPO has a loop of its own, with no loss scaler.
        can_scale_loss = not is_sharded and not hasattr(run.settings, "ppo")
        strategy = choose_strategy(
            model, world, set_numerics(trainer, world.device, can_scale_loss=can_scale_loss)
        )
        keep = run.settings.exp_manager.checkpoint_callback_params.save_top_k
        store = CheckpointStore(run, world, keep, best_step_of)
        folder, saved = store.newest(), {}
        if folder:
            saved = json.loads((folder / STATE_FILE).read_text(encoding="utf-8"))
            world.print(f"resuming from {folder}, after step {saved['step']}")
        if world.rank == 0:
            (run.folder / SELECTION_FILE).unlink(missing_ok=True)
            note_nodes(run, saved.get("step", 0))
        session = cls(run, world, strategy, store, folder, saved, Selection.of(run, world, saved))
        session.guard.recall(folder)
        if session.best_step and session.best_step != session.first_step:
            # Damage is better found now than after the last step.
            store.best(session.best_step)
        return session

    @classmethod
    def without_checkpoints(cls, run: StageRun[Any], strategy: Strategy) -> "Session":
        """Makes a session for a process that needs the stage's model or data, but does not train."""
        return cls(
            run, strategy.world, strategy, CheckpointStore(run, strategy.world, 0), None, {}, trains=False
        )

    @cached_property
    def meter(self) -> Meter:
        is_traced = self.run.settings.trainer.profile and self.world.rank == 0
        return Meter(self.world, self.run.folder / "logs" / TRACE_FILE if is_traced else None)

    @property
    def first_step(self) -> int:
        """Returns the number of steps that were done before this attempt."""
        return int(self.saved.get("step", 0))

    @property
    def whole_checkpoint(self) -> Path | None:
        """Returns the checkpoint to resume from, if it makes the weights that the stage began with needless."""
        model = self.run.settings.model
        is_whole = "start" in self.saved and not (model.peft.peft_type or model.uses_deepspeed)
        return self.resume_from if is_whole else None

    @property
    def disk_space(self) -> DiskSpace:
        return DiskSpace(self.run, self.strategy, self.first_step)

    @property
    def best_step(self) -> int | None:
        return self.selection.progress.best_step if self.selection else None

    def has_saved(self, step: int) -> bool:
        """Returns whether a later attempt could start from this step, once any write in the background has ended."""
        return step in (self.first_step, self._saved_step)

    @property
    def weights_step(self) -> int:
        """Returns the step whose weights the model holds."""
        return self._step or self.first_step

    def begin_training(self, model: Any, micro_batch: int, unit: str = "example") -> None:
        """Says that all is loaded. From here on, a lack of memory is healed with a smaller micro-batch."""
        if self.world.rank == 0:
            shrinking.note_limits(self.run, self.first_step, micro_batch, unit)
        shrinking.offer_smaller(self.run, self.world, model, micro_batch)

    def begin_step(self, step: int) -> None:
        """Seeds the step. Seed, rank and step are the whole random state, so any number of ranks can resume."""
        words = f"{self.run.settings.model.seed}/{self.strategy.data_rank}/{step}"
        transformers.set_seed(int.from_bytes(hashlib.sha256(words.encode()).digest()[:4]))
        self.meter.begin_step()

    def end_step(self, step: int, total_steps: int) -> bool:
        """Returns whether to take a checkpoint now. Sets `is_pausing`, on all ranks at the same step."""
        self.run.heartbeat()
        self._step = step
        policy = self.run.settings.exp_manager.checkpoint_callback_params
        leads = self.world.rank == 0
        warned, late, failed, probes = self.world.sum(
            self.run.stop_requested(),
            leads and self._clock.is_late,
            self.store.has_failed,
            leads and self._slow_ranks.is_due,
        )
        if failed:
            self.store.wait()
        self._is_over = step >= total_steps
        self.is_pausing = warned > 0 and step < total_steps
        self.meter.end_step(is_last=self._is_over or self.is_pausing)
        if probes:
            self._slow_ranks.probe(step, self.meter.seconds("data_wait"))
        is_due = policy.every_n_train_steps and step % policy.every_n_train_steps == 0
        is_wanted = is_due or late or (step >= total_steps and policy.save_last)
        return bool(warned or (policy.save_top_k and is_wanted))

    def log(self, step: int, **figures: float) -> None:
        """Logs the figures. To those of a training step, it adds the meter's."""
        if self.world.rank == 0:
            is_training = "learning_rate" in figures
            self.run.log_metrics(step, **figures, **self.meter.figures() if is_training else {})
            shown = (f"{name} {value:.4g}" for name, value in figures.items() if name != "total_steps")
            total = f"/{figures['total_steps']}" if "total_steps" in figures else ""
            self.world.print(f"step {step}{total}: {', '.join(shown)}")

    def save(
        self,
        step: int,
        model: Any,
        tokenizer: Any,
        optimizer: Any,
        scheduler: Any,
        loop: dict[str, Any] | None = None,
        write_more: Callable[[Path], object] = lambda folder: None,
        companions: Mapping[str, tuple[Any, Any]] | None = None,
    ) -> None:
        """Takes a checkpoint. `loop` is the loop's own state as JSON, such as its position in the data.

        `companions` are further models with their optimisers, each saved in a folder of its name.
        """
        began = time.perf_counter()
        with self.guard.blaming(step):
            provenance = self.checks.provenance(model, step)
        snapshot = self.strategy.snapshot(model, optimizer)
        others = {name: self.strategy.snapshot(*pair) for name, pair in (companions or {}).items()}
        state = {
            "format": 1,
            "step": step,
            "seed": self.run.settings.model.seed,
            "learning_rates": [float(group["lr"]) for group in optimizer.param_groups],
            "schedule": scheduler.state_dict(),
            "optimizer": snapshot.scalars,
            "loop": loop or {},
            "start": self.checks.start(model),
            "companions": {name: other.scalars for name, other in others.items()},
            **(self.selection.state() if self.selection else {}),
            **self.guard.note_checkpoint(step),
        }

        def write_common(folder: Path) -> None:
            (folder / STATE_FILE).write_text(json.dumps(state, indent=1), encoding="utf-8")
            saved_model.describe(model, tokenizer, folder)
            if not saved_model.is_adapted(model):
                untuned.of(model).keep_in(folder)
            provenance.write(folder)
            for name in (DATA_FILE, ROLLBACKS_FILE):
                with suppress(FileNotFoundError):
                    shutil.copyfile(self.run.folder / name, folder / name)
            write_more(folder)

        parts = {
            str(Path(name, folder)): tensor_files.own_pieces(tensors)
            for name, part in {"": snapshot, **others}.items()
            for folder, tensors in (
                (tensor_files.WEIGHTS, part.weights),
                (tensor_files.OPTIMIZER, part.moments),
            )
        }
        self.store.save(step, parts, write_common, may_go_on=not (self.is_pausing or self._is_over))
        self.meter.add("checkpoint", began)
        self._saved_step = step
        if note := self._clock.note_checkpoint(time.perf_counter() - began):
            self.world.print(note)

    def restore(self, model: Any, optimizer: Any, scheduler: Any, companion: str = "") -> None:
        """Restores any checkpoint; always call it before the first step. A companion follows the model's schedule."""
        if not companion:
            self.checks.before_first_step(model, is_blank=bool(self.whole_checkpoint))
        if self.resume_from is None:
            return
        scalars = self.saved["companions"][companion] if companion else self.saved["optimizer"]
        self.strategy.restore(model, optimizer, self.resume_from / companion, scalars)
        if not companion:
            self.checks.after_restoring(model, self.resume_from)
            if self.whole_checkpoint:
                self.checks.recall_start(model, self.saved["start"])
        if isinstance(scheduler, torch.optim.lr_scheduler.LambdaLR):
            # A function of the step, so it follows the present settings and any grouping of the parameters.
            scheduler.last_epoch = self.saved["schedule"]["last_epoch"]
            factors = (factor(scheduler.last_epoch) for factor in scheduler.lr_lambdas)
            rates = scheduler._last_lr = [a * b for a, b in zip(scheduler.base_lrs, factors, strict=True)]
        else:
            scheduler.load_state_dict(self.saved["schedule"])
            rates = self.saved["learning_rates"]
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = rate

    def restore_best(self, model: Any) -> bool:
        """Puts the best step's weights into the model, and returns whether those are others than it had."""
        if self.best_step is None or self.best_step == self.weights_step:
            return False
        folder = self.store.best(self.best_step)
        with heartbeats.while_computing(self.run):
            self.strategy.restore_weights(model, folder)
        self.checks.after_restoring(model, folder)
        self._step = self.best_step
        return True

    def finish(self, model: Any, tokenizer: Any) -> None:
        """Pauses, or else checks the weights, publishes output/ from rank 0, and loads it as a later stage will."""
        self.store.wait(frees_memory=True)
        if self.is_pausing:
            self.world.print("paused: the job is about to be ended, and the next attempt goes on from here")
            self.run.mark_paused()
        else:
            with self.guard.blaming(self.weights_step):
                provenance = self.checks.provenance(model, self.weights_step)
            self.guard.before_publishing(self.weights_step)
            # No micro-batch makes room for what follows.
            shrinking.leave_note(self.run, self.world)
            self.checks.require_change(model)
            Publisher(self.checks, model, tokenizer).publish(provenance)
            if self.world.is_writer:
                for name in (MERGED_BASE, untuned.FOLDER):
                    shutil.rmtree(self.run.folder / name, ignore_errors=True)
        self.world.leave()
