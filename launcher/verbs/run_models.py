"""Finds the model that a run made, and the one that it started from."""

import json
from dataclasses import dataclass
from pathlib import Path

from launcher.agent import checkpoints
from launcher.clusters.registry import cluster_of
from launcher.runs.run import Run
from launcher.workloads import history
from validations.errors import UsageError

_CONFIGS = ("config.json", "adapter_config.json", "bottleneck_config.json")


def holds_a_model(folder: Path) -> bool:
    return any((folder / name).exists() for name in _CONFIGS)


def model_of(run: Run, stage: str | None, checkpoint: str | None) -> Path:
    """Returns the newest model of the run: a stage's output, or its checkpoint while there is none.

    `checkpoint` is a step, `last` or `best`.
    """
    names = [run.stage(stage).name] if stage else run.stage_names[::-1]
    # A reward model gives no answers, so it comes last.
    for name in sorted(names, key=lambda name: run.stage(name).stage_class == "RewardModel"):
        folder = run.folder / name
        if not checkpoint and holds_a_model(folder / "output"):
            return folder / "output"
        whole = {str(checkpoints.step_of(one)): one for one in checkpoints.complete(folder / "checkpoints")}
        if whole and checkpoint == "best":
            from launcher.workloads.training.selection import best_step_of

            if not (best := best_step_of(list(whole.values())[-1])):
                raise UsageError(f"--checkpoint: {name} kept no best one, as it does not monitor val_loss.")
            checkpoint = str(best)
        if whole and checkpoint not in (None, "last", *whole):
            raise UsageError(
                f"--checkpoint: {name} has none of step {checkpoint}. It has: {', '.join(whole)}."
            )
        if whole:
            return whole.get(checkpoint or "", list(whole.values())[-1])
    if stage and (run.folder / stage / "output" / "results.json").exists():
        raise UsageError(f"--stage: {stage} makes no model. Name the stage that it scored.")
    what = "checkpoint" if checkpoint else "model or checkpoint"
    cure = "`status` shows how far it is" if cluster_of(run).shares_files else "`fetch` brings its outputs"
    raise UsageError(f"{run.folder / (stage or '')} has no {what} on this machine. {cure}.")


@dataclass(frozen=True)
class Origin:
    parent: str | None
    """The stage that made the model started from this one."""
    first: str | None
    """The run's first trainer started from this one."""
    revision: str | None
    trust_remote_code: bool

    @classmethod
    def of(cls, folder: Path) -> "Origin":
        stages = history.lineage(folder)
        trainers = [
            s for s in stages if s.trains and s.folder.parent == stages[0].folder.parent and s.model_taken()
        ]
        trainers = trainers or [stage for stage in stages if stage.trains][:1]
        if not trainers:
            return cls(None, None, None, False)
        first, provenance = trainers[-1], trainers[-1].folder / "output" / "provenance.json"
        base = json.loads(provenance.read_bytes())["base"] if provenance.exists() else None
        revision = (base or {}).get("commit") or first.setting("model.revision")
        trusts = any(stage.setting("model.trust_remote_code") for stage in stages)
        return cls(trainers[0].model_taken(), first.model_taken(), revision, trusts)
