"""Shows a run as it goes: a live table on a terminal, plain lines elsewhere."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TextIO

from launcher.agent.records import State
from launcher.cli.output import echo, echo_stderr, printable
from launcher.cli.status_view import elapsed, figures, remark
from launcher.cli.sweep_view import count_states
from launcher.runs.remarks import summarised
from launcher.runs.run import Run
from launcher.runs.status import RunStatus, StageStatus
from launcher.runs.sweep import Sweep
from launcher.verbs import control
from launcher.verbs.logs import LogReader

_SECONDS_BETWEEN_LINES = 5
_COLOURS = {State.RUNNING: "cyan", State.SUCCEEDED: "green", State.FAILED: "red", State.PENDING: "dim"}

Show = Callable[[RunStatus, list[str], list[str]], None]
"""It is called with the status, new lines to print, and new warnings."""


def follow(target: Run | Sweep, file: TextIO, *, with_logs: bool) -> list[RunStatus]:
    """Shows progress until the runs are over. `with_logs` adds the output of stages that exist to print."""
    messages = MessageTracker(target.runs)
    if isinstance(target, Sweep):
        shown = ""
        for statuses in control.watch(target):
            for line in summarised(map(messages.warnings, statuses)):
                echo_stderr(line)
            if (counts := count_states(target, statuses)) != shown:
                echo(shown := counts, file)
        return statuses
    with_log = [stage.name for stage in target.record.stages if stage.show_log and with_logs]
    reader = LogReader(target, with_log, on_outage=echo_stderr)
    with (_on_terminal if file.isatty() else _as_lines)(file) as show:
        for [status] in control.watch(target):
            lines = [line for line in reader.new_lines() if "[launcher] " not in line]
            show(status, [*lines, *messages.news(target, status)], messages.warnings(status))
    return [status]


class MessageTracker:
    """Returns each warning, data count and event of the jobs once. The launch has printed its own warnings already."""

    def __init__(self, runs: Iterable[Run]) -> None:
        self._since = time.time()
        self._shown = {
            f"{stage.name}: {warning}"
            for run in runs
            for stage in run.record.stages
            for warning in stage.warnings
        }

    def warnings(self, status: RunStatus) -> list[str]:
        return [f"warning: {line}" for line in self._new(status.warning_lines())]

    def news(self, run: Run, status: RunStatus) -> list[str]:
        return self._new([*status.data_lines(run), *status.event_lines(self._since)])

    def _new(self, lines: list[str]) -> list[str]:
        new = [line for line in lines if line not in self._shown]
        self._shown.update(new)
        return new


def _progress(stage: StageStatus) -> str:
    if stage.state is not State.RUNNING:
        return remark(stage)
    left = f"{stage.tally.left_text} left" if stage.hours_left else ""
    return ", ".join(filter(None, [stage.reason, figures(stage.metrics), left]))


@contextmanager
def _as_lines(file: TextIO) -> Iterator[Show]:
    last: dict[str, tuple[State, str, float]] = {}

    def show(status: RunStatus, lines: list[str], warnings: list[str]) -> None:
        for line in lines:
            echo(line, file)
        for warning in warnings:
            echo_stderr(warning)
        for stage in status.stages:
            text = _progress(stage)
            state, shown, when = last.get(stage.name, (State.PENDING, "", 0.0))
            if stage.state is not state or (
                text != shown and time.monotonic() - when > _SECONDS_BETWEEN_LINES
            ):
                echo(f"{stage.name}: {stage.state}{', ' if text else ''}{text}", file)
                last[stage.name] = stage.state, text, time.monotonic()

    yield show


@contextmanager
def _on_terminal(file: TextIO) -> Iterator[Show]:
    from rich.console import Console
    from rich.live import Live
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    def show(status: RunStatus, lines: list[str], warnings: list[str]) -> None:
        for line in lines:
            live.console.print(Text(printable(line)), soft_wrap=True)
        for warning in warnings:
            live.console.print(Text(printable(warning), "yellow"), soft_wrap=True)
        grid = Table.grid(padding=(0, 2))
        for stage in status.stages:
            step, total = stage.metrics.get("step"), stage.metrics.get("total_steps")
            has_bar = stage.state is State.RUNNING and isinstance(step, int) and isinstance(total, int)
            grid.add_row(
                Text(stage.name),
                Text(stage.state.value, _COLOURS.get(stage.state, "yellow")),
                elapsed(stage),
                ProgressBar(total, step or 0, width=16) if has_bar else "",
                Text(printable(_progress(stage))),
            )
        live.update(grid, refresh=True)

    with Live(console=Console(file=file), auto_refresh=False, transient=True) as live:
        yield show
