"""The command line of the verbs submit, status, wait, cancel, fetch and runs."""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from launcher.agent.records import State
from launcher.cli.arguments import Parser
from launcher.cli.interrupts import cancelling_on_interrupt
from launcher.cli.live_view import follow
from launcher.cli.lookup import find_target
from launcher.cli.output import (
    command_for,
    echo,
    echo_stderr,
    print_json,
    print_result,
    short_path,
    warn,
)
from launcher.cli.run_list import print_runs
from launcher.cli.status_view import describe_status, print_run_status
from launcher.cli.sweep_view import describe_sweep, print_sweep_status
from launcher.clusters.registry import cluster_of
from launcher.planning import preflight
from launcher.runs.run import Run
from launcher.runs.status import RunStatus, state_of
from launcher.runs.sweep import Sweep
from launcher.verbs import control


def submit(arguments: Sequence[str]) -> int:
    parser = Parser("submit", "Submit what a dry run wrote.").with_run()
    text = "may be given more than once"
    parser.add_argument("--skip-checks", action="append", default=[], choices=preflight.KINDS, help=text)
    options = parser.read(arguments)
    target = find_target(options, changes_it=True)
    warn(*preflight.before_submit(target.runs, options.skip_checks))
    return submit_and_follow(target, {}, options.json)


def submit_and_follow(
    target: Run | Sweep,
    secrets: Mapping[str, str],
    as_json: bool,
    on_submitted: Callable[[], object] = lambda: None,
) -> int:
    """Submits a run or sweep, and shows it to its end where the back end asks for that. Returns the exit status."""
    cluster, file = cluster_of(target.runs[0]), sys.stderr if as_json else sys.stdout
    with cancelling_on_interrupt(target.folder, partial(control.cancel, target), cluster.single_machine):
        try:
            if isinstance(target, Sweep):
                control.submit(target, secrets, partial(echo, file=file))
                submitted, stays = f"{len(target.points)} points", False
            else:
                target = control.submit(target, secrets, echo_stderr)
                submitted, stays = _jobs_of(target), cluster.stays_to_watch()
        except KeyboardInterrupt:
            if not cluster.single_machine:
                echo_stderr(_cut_short(target))
            raise
        on_submitted()
        if as_json:
            print_json(*target.summaries())
        if not cluster.single_machine:
            echo(f"Submitted {submitted}.\nTo see how it goes: {command_for('status', target.folder)}", file)
            if not stays:
                return 0
        ended = follow(target, file, with_logs=True)
    if isinstance(target, Sweep):
        echo(describe_sweep(target, ended), file)
    else:
        echo("\n" + describe_status(target, ended[0]), sys.stderr if _exit_status(ended) else file)
    return _exit_status(ended)


def _jobs_of(run: Run) -> str:
    return ", ".join(f"{stage} ({job_id})" for stage, job_id in run.job_ids().items())


def _cut_short(target: Run | Sweep) -> str:
    count = sum(bool(run.job_ids()) for run in target.runs)
    known = _jobs_of(target) if isinstance(target, Run) else count and f"{count} of its runs"
    return (
        f"\nThe submission was cut short. Known to be in the cluster: {known or 'nothing'}.\n"
        f"To finish it: {command_for('submit', target.folder)}\n"
        f"To withdraw it: {command_for('cancel', target.folder)}"
    )


def _exit_status(ended: Sequence[RunStatus]) -> int:
    return 0 if state_of(ended) is State.SUCCEEDED else 1


def _print_status(target: Run | Sweep, statuses: Sequence[RunStatus], as_json: bool) -> None:
    if isinstance(target, Sweep):
        print_sweep_status(target, statuses, as_json)
    else:
        print_run_status(target, statuses[0], as_json)


def status(arguments: Sequence[str]) -> int:
    options = Parser("status", "Show each stage's state.").with_run().read(arguments)
    target = find_target(options)
    _print_status(target, control.status(target).runs, options.json)
    return 0


def wait(arguments: Sequence[str]) -> int:
    options = (
        Parser("wait", "Block until the run is over; exit with 1 if it failed.").with_run().read(arguments)
    )
    target = find_target(options)
    if options.json and isinstance(target, Run):
        ended = control.wait(target).runs
    else:
        ended = follow(target, sys.stderr if options.json else sys.stdout, with_logs=False)
    _print_status(target, ended, options.json)
    return _exit_status(ended)


def cancel(arguments: Sequence[str]) -> int:
    parser = Parser("cancel", "End all of a run's jobs, after a last checkpoint.").with_run()
    parser.add_argument("--now", action="store_true", help="do not wait for a last checkpoint")
    options = parser.read(arguments)
    target = find_target(options, changes_it=True)
    _print_status(target, control.cancel(target, options.now).runs, options.json)
    return 0


def fetch(arguments: Sequence[str]) -> int:
    parser = Parser("fetch", "Bring records, metrics, logs and outputs to the run folder here.").with_run()
    parser.add_argument("stage", metavar="STAGE", nargs="?", help="only this stage")
    options = parser.read(arguments)
    target = find_target(options)
    fetched, folder = control.fetch(target, options.stage), target.folder
    if isinstance(target, Sweep):
        lines = list(map(str, fetched))
        data = {"sweep_dir": str(folder), "run_dirs": lines}
    else:
        lines = [f"{stage}: {short_path(folder / stage)}" for stage in fetched[folder]]
        data = {"run_dir": str(folder), "stages": fetched[folder]}
    print_result(data, "\n".join(lines), options.json)
    return 0


def runs(arguments: Sequence[str]) -> int:
    options = Parser("runs", "List runs, oldest first.").with_results_dir().read(arguments)
    print_runs(options.results_dir, options.json)
    return 0
