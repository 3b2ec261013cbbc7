"""The verbs that act on written runs: submit, status, wait, cancel, fetch, runs."""

import sys
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path

from launcher.agent.records import State
from launcher.cli import sweeps
from launcher.cli.arguments import Parser
from launcher.cli.interrupts import cancelling_on_interrupt
from launcher.cli.live_view import follow
from launcher.cli.lookup import run_or_sweep
from launcher.cli.output import command_for, complain, print_json, say, short_path, table
from launcher.cli.status_view import describe_status
from launcher.clusters.registry import cluster_of
from launcher.planning import preflight
from launcher.runs.run import Run, list_runs
from launcher.runs.status import RunStatus
from launcher.runs.sweep import Sweep
from launcher.verbs import control
from validations.errors import LauncherError


def submit(arguments: Sequence[str]) -> int:
    parser = Parser("submit", "Submit what a dry run wrote.").with_run().with_json()
    parser.add_argument(
        "--skip-checks",
        action="append",
        default=[],
        choices=preflight.KINDS,
        help="may be given more than once",
    )
    options = parser.read(arguments)
    run = run_or_sweep(options, changes_it=True)
    for warning in preflight.before_submit(
        run.runs if isinstance(run, Sweep) else [run], options.skip_checks
    ):
        complain(f"warning: {warning}")
    if isinstance(run, Sweep):
        return sweeps.submit(run, {}, options.json)
    return submit_and_follow(run, {}, options.json)


def submit_and_follow(
    run: Run, secrets: Mapping[str, str], as_json: bool, once_in: Callable[[], object] = lambda: None
) -> int:
    in_foreground = cluster_of(run).single_machine
    file = sys.stderr if as_json else sys.stdout
    with cancelling_on_interrupt(run.folder, partial(control.cancel, run), in_foreground):
        run = control.submit(run, secrets, complain)
        once_in()
        if as_json:
            print_json(run.summary())
        if not in_foreground:
            jobs = ", ".join(f"{stage} ({job_id})" for stage, job_id in run.job_ids().items())
            say(f"Submitted {jobs}.\nTo see how it goes: {command_for('status', run.folder)}", file)
            if not cluster_of(run).stays_to_watch():
                return 0
        ended = follow(run, file, with_logs=True)
    say("\n" + describe_status(run, ended), file if ended.state is State.SUCCEEDED else sys.stderr)
    return _exit_status(ended)


def _exit_status(ended: RunStatus) -> int:
    return 0 if ended.state is State.SUCCEEDED else 1


def _print_status(run: Run, seen: RunStatus, as_json: bool) -> None:
    if as_json:
        print_json(asdict(seen) | {"name": run.record.name, "run_dir": str(run.folder)})
    else:
        say(describe_status(run, seen))


def status(arguments: Sequence[str]) -> int:
    options = Parser("status", "Show each stage's state.").with_run().with_json().read(arguments)
    run = run_or_sweep(options)
    if isinstance(run, Sweep):
        return sweeps.status(run, options.json)
    _print_status(run, control.status(run), options.json)
    return 0


def wait(arguments: Sequence[str]) -> int:
    options = (
        Parser("wait", "Block until the run is over; exit with 1 if it failed.")
        .with_run()
        .with_json()
        .read(arguments)
    )
    run = run_or_sweep(options)
    if isinstance(run, Sweep):
        return sweeps.wait(run, options.json)
    ended = control.wait(run) if options.json else follow(run, sys.stdout, with_logs=False)
    _print_status(run, ended, options.json)
    return _exit_status(ended)


def cancel(arguments: Sequence[str]) -> int:
    parser = Parser("cancel", "End all of a run's jobs, after a last checkpoint.").with_run().with_json()
    parser.add_argument("--now", action="store_true", help="do not wait for a last checkpoint")
    options = parser.read(arguments)
    run = run_or_sweep(options, changes_it=True)
    if isinstance(run, Sweep):
        return sweeps.cancel(run, options.json, options.now)
    _print_status(run, control.cancel(run, options.now), options.json)
    return 0


def fetch(arguments: Sequence[str]) -> int:
    parser = (
        Parser("fetch", "Bring records, metrics, logs and outputs to the run folder here.")
        .with_run()
        .with_json()
    )
    parser.add_argument("stage", metavar="STAGE", nargs="?", help="only this stage")
    options = parser.read(arguments)
    run = run_or_sweep(options)
    if isinstance(run, Sweep):
        return sweeps.fetch(run, options.stage, options.json)
    stages = [run.stage(options.stage).name] if options.stage else run.stage_names
    control.fetch(run, stages)
    if options.json:
        print_json({"run_dir": str(run.folder), "stages": stages})
    else:
        say("\n".join(f"{stage}: {short_path(run.folder / stage)}" for stage in stages))
    return 0


def runs(arguments: Sequence[str]) -> int:
    options = Parser("runs", "List runs, oldest first.").with_results_dir().with_json().read(arguments)
    found = list_runs(options.results_dir)
    states = _known_states(found)
    rows = [
        {
            "name": run.record.name,
            "cluster": run.record.cluster,
            "state": states.get(run.folder, "unknown"),
            "created": run.record.created,
            "run_dir": str(run.folder),
        }
        for run in found
    ]
    if options.json:
        print_json(rows)
    elif rows:
        cells = [
            (Path(r["run_dir"]).name, r["cluster"], r["state"], r["created"][:16].replace("T", " "))
            for r in rows
        ]
        say(table(("run", "cluster", "state", "created (UTC)"), cells))
    else:
        say(f"There are no runs in {short_path(options.results_dir)}.")
    return 0


def _known_states(found: Sequence[Run]) -> dict[Path, str]:
    """A sweep takes one look. A cluster that is away must not hide the runs on the others."""
    groups: dict[str, list[Run]] = defaultdict(list)
    for run in found:
        groups[run.record.sweep or run.folder.name].append(run)
    states: dict[Path, str] = {}
    for group in groups.values():
        with suppress(LauncherError):
            seen = control.statuses(group) if len(group) > 1 else [control.status(group[0])]
            states |= {run.folder: its.state.value for run, its in zip(group, seen, strict=True)}
    return states
