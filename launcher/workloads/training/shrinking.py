"""Tells the agent what to try should this attempt run out of memory, and tells the user when that has happened."""

from dataclasses import asdict, replace
from typing import Any

from launcher.agent import healing
from launcher.agent.causes import OF_MEMORY
from launcher.agent.events import read_events
from launcher.agent.files import write_json
from launcher.settings.training import ModelSettings, TrainerSettings
from launcher.workloads.memory_limits import MemoryLimits
from launcher.workloads.stage_run import StageRun
from launcher.workloads.training.world import World
from validations.parallelism import counted

_KIND = "out_of_memory"


def leave_note(run: StageRun[Any], world: World, **note: object) -> None:
    """Replaces this attempt's note to the agent. All ranks call it, so none can fail before it is written."""

    def write() -> None:
        run.require_newest_attempt()
        write_json(run.folder / healing.NOTE_FILE, {"attempt": run.attempt, **note})

    world.run_all(write if world.rank == 0 else lambda: None)


def offer_smaller(run: StageRun[Any], world: World, model: Any, at_once: int) -> None:
    """Call it once everything is loaded: from here on, the micro-batch of `at_once` decides the memory."""
    trainer: TrainerSettings = run.settings.trainer
    # Beside a GPU, the host's memory does not depend on the micro-batch.
    causes = OF_MEMORY if world.device.type == "cpu" else OF_MEMORY[:1]
    if trainer.on_out_of_memory == "fail":
        leave_note(run, world, causes=causes, refusal=f"{run.key('trainer.on_out_of_memory')} is fail")
    else:
        smaller = _smaller(run, model, at_once)
        leave_note(run, world, causes=causes, smaller=smaller and asdict(smaller))


def _smaller(run: StageRun[Any], model: Any, at_once: int) -> MemoryLimits | None:
    settings: ModelSettings = run.settings.model
    if at_once > 1 or (settings.val_batch_size or 1) > 1:
        return replace(run.limits, at_once=max(1, at_once // 2))
    can_recompute = (
        getattr(model, "supports_gradient_checkpointing", False)
        and settings.peft.peft_type != "prefix_tuning"
        and not {"activation_checkpointing", "gradient_checkpointing"} & set(run.settings.trainer.args)
    )
    is_left = can_recompute and settings.activation_checkpointing is not True
    return replace(run.limits, recomputes=True) if is_left else None


def note_limits(run: StageRun[Any], step: int, at_once: int, unit: str) -> None:
    """Records limits that are new, and reminds the log of older ones. Call it on rank 0."""
    if not run.limits.are_set:
        return
    layout = f"a micro-batch of {counted(at_once, unit)}{', recomputation' if run.limits.recomputes else ''}"
    earlier = [event.get("limits") for event in read_events(run.folder) if event["kind"] == _KIND]
    if earlier[-1:] == [asdict(run.limits)]:
        print(f"keeps {layout}, since an earlier attempt ran out of memory", flush=True)
    else:
        message = (
            f"ran out of memory, and goes on from step {step + 1} with {layout} and the same global batch"
        )
        run.log_event(_KIND, message, step, limits=asdict(run.limits))
