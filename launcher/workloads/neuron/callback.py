"""Adds to optimum-neuron's loop what the launcher promises: metrics, checkpoints, pausing and resuming."""

import json
import math
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import torch_xla.core.xla_model as xm
from transformers import TrainerCallback

from launcher.agent import checkpoints
from launcher.agent.records import DATA_FILE
from launcher.settings.training import TrainingSettings
from launcher.workloads.neuron import rank_state
from launcher.workloads.stage_run import StageRun, WorkloadError
from launcher.workloads.training.checkpoint_clock import CheckpointClock

_STATE_FILE = "state.json"
# The first step makes the optimiser's state, so only the later ones have the graphs of all the rest.
_STEPS_TO_EXTRACT = 3


def is_extracting() -> bool:
    """Says whether neuron_parallel_compile is extracting graphs. Nothing is computed then, so nothing is recorded."""
    return os.environ.get("NEURON_EXTRACT_GRAPHS_ONLY") == "1"


def rank() -> int:
    return int(os.environ["RANK"])


class StageCallback(TrainerCallback):
    def __init__(self, run: StageRun[TrainingSettings]) -> None:
        """Finds the checkpoint to resume from. All ranks must call it."""
        self.run, self.is_pausing = run, False
        self._clock = CheckpointClock(run, int(os.environ["WORLD_SIZE"]))
        self.first_step = self.position = 0
        if not is_extracting():
            found = checkpoints.newest(run.checkpoint_dir) if rank() == 0 else None
            self.first_step = xm.mesh_reduce("first step", checkpoints.step_of(found) if found else 0, max)
        if self.first_step:
            saved = json.loads((self._folder(self.first_step) / _STATE_FILE).read_text(encoding="utf-8"))
            if saved.get("layout") != self._layout:
                raise WorkloadError(
                    f"{self._folder(self.first_step)} is split as {saved.get('layout')}, but this job as "
                    f"{self._layout}. Put the settings back, or launch a new run."
                )
            self.position = saved["position"]

    @property
    def _layout(self) -> dict[str, int]:
        degree = self.run.settings.model.tensor_model_parallel_degree
        return {"ranks": int(os.environ["WORLD_SIZE"]), "tensor_degree": degree}

    def _folder(self, step: int) -> Path:
        return checkpoints.folder_for(self.run.checkpoint_dir, step)

    def _own_file(self, step: int) -> Path:
        return self._folder(step) / f"rank-{rank()}.safetensors"

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if not self.first_step:
            return
        saved = rank_state.read(self._own_file(self.first_step))
        with torch.no_grad():
            for name, value in _trained(parts["model"]).items():
                value.copy_(saved["weights"][name])
        parts["optimizer"].load_state_dict(saved["optimizer"])
        parts["lr_scheduler"].load_state_dict(saved["schedule"])
        state.global_step = self.first_step

    def on_step_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        step = state.global_step
        if is_extracting():
            control.should_training_stop |= step >= _STEPS_TO_EXTRACT
            return
        self.run.heartbeat()
        self.position += self.run.settings.model.global_batch_size or 0
        policy = self.run.settings.exp_manager.checkpoint_callback_params
        is_late = rank() == 0 and self._clock.is_late
        urgency = xm.mesh_reduce("urgency", 2 if self.run.stop_requested() else int(is_late), max)
        is_due = urgency or (policy.every_n_train_steps and step % policy.every_n_train_steps == 0)
        # The trainer takes a step before it looks at the count, so the last one's result is only published.
        if step < state.max_steps and (urgency == 2 or (policy.save_top_k and is_due)):
            began = time.monotonic()
            self._save(step, parts)
            self._clock.note_checkpoint(time.monotonic() - began)
            self.is_pausing = urgency == 2
            control.should_training_stop |= self.is_pausing

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if is_extracting() or "loss" not in logs:
            return
        if state.is_world_process_zero:
            figures = {name: value for name, value in logs.items() if isinstance(value, int | float)}
            figures.pop("epoch", None)
            self.run.log_metrics(state.global_step, **figures, total_steps=state.max_steps)
        if not math.isfinite(logs["loss"]):
            raise WorkloadError(f"training has diverged at step {state.global_step}. Lower model.optim.lr.")

    def _save(self, step: int, parts: dict[str, Any]) -> None:
        folder = self._folder(step)
        folder.mkdir(parents=True, exist_ok=True)
        own = {
            "weights": _trained(parts["model"]),
            "optimizer": parts["optimizer"].state_dict(),
            "schedule": parts["lr_scheduler"].state_dict(),
        }
        rank_state.write(self._own_file(step), own)
        xm.rendezvous("written")
        if rank() == 0:
            self.run.require_newest_attempt()
            described = {"format": 1, "step": step, "position": self.position, "layout": self._layout}
            (folder / _STATE_FILE).write_text(json.dumps(described), encoding="utf-8")
            with suppress(FileNotFoundError):
                shutil.copyfile(self.run.folder / DATA_FILE, folder / DATA_FILE)
            checkpoints.seal(folder, step)
            if (keep := self.run.settings.exp_manager.checkpoint_callback_params.save_top_k) >= 0:
                checkpoints.prune(self.run.checkpoint_dir, step, max(keep, 1))
        xm.rendezvous("sealed")


def _trained(model: Any) -> dict[str, torch.Tensor]:
    return {name: value for name, value in model.named_parameters() if value.requires_grad}
