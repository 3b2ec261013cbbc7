"""Describes the status of a run or a sweep, in words or as JSON."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from launcher.agent import budget
from launcher.agent.healing import NOTHING_LEFT
from launcher.agent.records import State
from launcher.cli.graph_view import reuse_note
from launcher.cli.output import command_for, echo, print_json, table
from launcher.runs.headline import BOOKKEEPING, EFFICIENCY, rank
from launcher.runs.outcomes import Figures, is_of_the_base
from launcher.runs.run import Run
from launcher.runs.status import RunStatus, StageStatus
from validations.types import format_duration

_NOT_SHOWN = BOOKKEEPING | EFFICIENCY | {"learning_rate", "grad_norm"}
_NEXT_BEST = ("accuracy", "exact_match", "f1", "pearson", "rougeL", "mse", "margin", "perplexity")
_MOST_ATTEMPTS = 10
_MOST_EVENTS = 10
_MOST_RESULTS = 20


def print_run_status(run: Run, status: RunStatus, as_json: bool) -> None:
    if as_json:
        print_json(as_data(status) | {"name": run.record.name, "run_dir": str(run.folder)})
    else:
        echo(describe_status(run, status))


def as_data(status: RunStatus) -> dict[str, Any]:
    return asdict(status) | asdict(status.tally)


def figures(metrics: Mapping[str, Any]) -> str:
    """Returns the step and the three most telling figures, such as `step 40/200, loss 3.21`."""
    names = [
        name
        for name, value in metrics.items()
        if name not in _NOT_SHOWN and isinstance(value, int | float) and not is_of_the_base(name, metrics)
    ]
    names.sort(key=lambda name: (rank(name, metrics), [*_NEXT_BEST, name].index(name)))
    parts = [f"{name} {_number(metrics[name])}" for name in names[:3]]
    if metrics.get("total_steps"):
        parts.insert(0, f"step {metrics.get('step')}/{metrics['total_steps']}")
    elif metrics.get("step"):
        parts.insert(0, f"step {metrics['step']}")
    return ", ".join(parts)


def _number(value: float | None) -> str:
    if value is None:
        return "not finite"
    return f"{value:.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


def elapsed(stage: StageStatus) -> str:
    return "-" if (seconds := stage.seconds) is None else format_duration(round(seconds))


def remark(stage: StageStatus) -> str:
    """Returns what follows a stage's state: why it is in it, or else where its result is from and its figures."""
    origin = stage.reused_from and reuse_note(stage.reused_from)
    return ", ".join(filter(None, [origin, stage.reason or figures(stage.metrics)]))


def describe_status(run: Run, status: RunStatus) -> str:
    rows = [
        (s.name, s.state, s.job_id or "-", s.attempts, elapsed(s), s.tally.useful_text, remark(s))
        for s in status.stages
    ]
    lines = [f"{run.folder.name} on {run.record.cluster}: {status.state}", ""]
    lines.append(table(("stage", "state", "job", "attempts", "time", "useful", ""), rows))
    if spent := status.tally.describe():
        lines += ["", spent]
    for stage in status.stages:
        lines += _account(run, stage) + _efficiency(stage)
        if stage.selection:
            lines += ["", f"{stage.name}: {stage.selection.summary}"]
        lines += _results(stage)
    if warnings := status.warning_lines():
        lines += ["", *(f"warning: {line}" for line in warnings)]
    for stage in status.stages:
        lines += _events(stage) + _history(stage)
        if stage.state is State.FAILED and stage.last_lines:
            lines += ["", f"The last lines of {stage.name}:", *(f"  {line}" for line in stage.last_lines)]
            lines.append(f"The whole log: {command_for('logs', run.folder, stage.name)}")
        if stage.cause:
            tried = f" It was not tried again: {stage.gave_up}." if stage.gave_up else ""
            lines += [
                "",
                f"Cause of {stage.name}: {stage.cause.replace('_', ' ')}.{tried}",
                f"Cure: {stage.cure}",
            ]
            if stage.gave_up == NOTHING_LEFT:
                from launcher.verbs.more_room import more_room

                lines += more_room(run, stage)
    if status.state in (State.FAILED, State.CANCELLED):
        lines += ["", *filter(None, map(_unsaved, status.stages))]
        met = [budget.key_in(stage.reason) for stage in status.stages if budget.is_the_cause(stage.reason)]
        larger = [f"{key}=MORE" for key in dict.fromkeys(met)]
        lines += [f"To go on with what is left: {command_for('resume', run.folder, *larger)}"]
    return "\n".join(lines)


def _efficiency(stage: StageStatus) -> list[str]:
    forms = {
        "tokens_per_second": "{:,.0f} tokens a second",
        "mfu": "{:.0%} of the GPUs' peak FLOPs",
        "peak_memory_gib": "at most {:.1f} GiB of memory on rank 0",
        "data_wait_share": "{:.1%} of the time waiting for data",
        "checkpoint_share": "{:.1%} on checkpoints",
    }
    known = {name: value for name, value in stage.metrics.items() if isinstance(value, int | float)}
    parts = [form.format(known[name]) for name, form in forms.items() if name in known]
    return ["", f"{stage.name}: {', '.join(parts)}"] if EFFICIENCY & known.keys() else []


def _account(run: Run, stage: StageStatus) -> list[str]:
    if not stage.data:
        return []
    lines = ["", f"{stage.name}: {stage.data.describe(run.stage(stage.name).stage_class)}"]
    if rows := [(f"{each.count:,}", each.fate, each.reason, each.first) for each in stage.data_reasons]:
        lines += [f"  {line}" for line in table(("records", "", "reason", "the first"), rows).splitlines()]
    return lines


def _results(stage: StageStatus) -> list[str]:
    if not stage.results:
        return []
    own, base = stage.results, stage.base_results
    names = [name for name in own if "_stderr" not in name][:_MOST_RESULTS]
    rows = [(name, _number(own[name]), *(_beside_base(name, own, base) if base else ())) for name in names]
    text = table(("", "model", "base", "change") if base else ("", "model"), rows).splitlines()
    if more := len(own) - len(names):
        text.append(f"and {more:,} more, which --json shows")
    return ["", f"The results of {stage.name}:", *(f"  {line}" for line in text)]


def _beside_base(name: str, own: Figures, base: Figures) -> tuple[str, str]:
    """Returns the base's figure, and the change from it."""
    now, before = own[name], base.get(name)
    if now is None or before is None:
        return _number(before) if name in base else "-", ""
    if now == before:
        return _number(before), ""
    return _number(before), ("+" if now > before else "") + _number(now - before)


def _unsaved(stage: StageStatus) -> str:
    if stage.state is not State.CANCELLED or not stage.history:
        return ""
    saved = max(attempt["checkpoint"] or 0 for attempt in stage.history)
    if (reached := stage.history[-1]["step"] or 0) <= saved:
        return ""
    kept = f"its newest checkpoint is of step {saved}" if saved else "it has no checkpoint"
    return f"{stage.name} got to step {reached}, but {kept}."


def _events(stage: StageStatus) -> list[str]:
    if not (shown := stage.events[-_MOST_EVENTS:]):
        return []
    rows = [
        (*("-" if e[key] is None else e[key] for key in ("attempt", "step")), e["message"]) for e in shown
    ]
    text = table(("attempt", "step", ""), rows)
    which = "last events" if len(shown) < len(stage.events) else "events"
    return ["", f"The {which} of {stage.name}:", *(f"  {line}" for line in text.splitlines())]


def _history(stage: StageStatus) -> list[str]:
    shown = [attempt for attempt in stage.history if attempt["number"]][-_MOST_ATTEMPTS:]
    if len(shown) < 2:
        return []
    rows = [
        (
            attempt["number"],
            attempt["outcome"] or ("-" if stage.state.is_over else "running"),
            *("-" if attempt[key] is None else attempt[key] for key in ("step", "checkpoint")),
            attempt["reason"] or "",
        )
        for attempt in shown
    ]
    text = table(("attempt", "outcome", "step", "checkpoint", ""), rows)
    which = "last attempts" if len(shown) < stage.attempts else "attempts"
    return ["", f"The {which} of {stage.name}:", *(f"  {line}" for line in text.splitlines())]
