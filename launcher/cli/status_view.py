"""A run's status in words."""

import time
from collections.abc import Mapping
from typing import Any

from launcher.agent.records import State
from launcher.cli.output import command_for, table
from launcher.runs.run import Run
from launcher.runs.status import RunStatus, StageStatus
from validations.types import format_duration

_BOOKKEEPING = {"step", "total_steps", "time", "attempt", "epoch", "learning_rate", "grad_norm"}
_FIRST = ("loss", "eval_loss", "perplexity", "reward")


def figures(metrics: Mapping[str, Any], most: int = 3) -> str:
    """Such as `step 40/200, loss 3.21`."""
    names = [name for name in dict.fromkeys((*_FIRST, *metrics)) if name not in _BOOKKEEPING]
    parts = [f"{name} {metrics[name]:.4g}" for name in names if isinstance(metrics.get(name), int | float)][
        :most
    ]
    if metrics.get("total_steps"):
        parts.insert(0, f"step {metrics.get('step')}/{metrics['total_steps']}")
    elif metrics.get("step"):
        parts.insert(0, f"step {metrics['step']}")
    return ", ".join(parts)


def elapsed(stage: StageStatus) -> str:
    end = stage.ended or (time.time() if stage.state is State.RUNNING else None)
    return format_duration(max(0, round(end - stage.started))) if stage.started and end else "-"


def describe_status(run: Run, status: RunStatus) -> str:
    rows = [
        (s.name, s.state, s.job_id or "-", s.attempts, elapsed(s), s.reason or figures(s.metrics))
        for s in status.stages
    ]
    lines = [f"{run.folder.name} on {run.record.cluster}: {status.state}", ""]
    lines.append(table(("stage", "state", "job", "attempts", "time", ""), rows))
    for stage in status.stages:
        if stage.state is State.FAILED and stage.last_lines:
            lines += ["", f"The last lines of {stage.name}:", *(f"  {line}" for line in stage.last_lines)]
            lines.append(f"The whole log: {command_for('logs', run.folder, stage.name)}")
    return "\n".join(lines)
