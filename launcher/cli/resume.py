"""The command line of the verb `resume`."""

import sys
from collections.abc import Sequence
from typing import Any

from launcher.cli.arguments import Parser
from launcher.cli.lookup import find_target
from launcher.cli.output import PROGRAM, command_for, echo, print_json, warn
from launcher.cli.run_verbs import submit_and_follow
from launcher.runs.sweep import Sweep
from launcher.verbs import resuming, sweep_resuming
from launcher.verbs.launching import Written


def resume(arguments: Sequence[str]) -> int:
    parser = Parser("resume", "Run again what did not succeed, from its checkpoints.").with_run()
    parser.with_overrides("such as a new time limit or partition").with_script_arguments()
    parser.add_argument(
        "--dry-run", action="store_true", help="check it and say what would run, but change nothing"
    )
    parser.add_argument(
        "--no-submit", action="store_true", help="rewrite the run's scripts, for `submit` to send"
    )
    options = parser.read(arguments)
    run = find_target(options, changes_it=True)
    overrides = [*options.overrides, "dry_run=true"] if options.dry_run else options.overrides
    file = sys.stderr if options.json else sys.stdout
    with resuming.lock(run, overrides) as lock:
        command = [*PROGRAM.split(), "resume", *arguments]
        if written := sweep_resuming.reopen_either(run, overrides, command):
            run, what = written.target, _describe(written)
            warn(*written.warnings)
            if written.settings.dry_run:
                echo(f"Would resume {what}.\nDry run: nothing was changed or submitted.", file)
            elif options.no_submit:
                echo(f"Rewrote {what}.\nTo submit, run: {command_for('submit', run.folder)}", file)
            else:
                echo(f"Resuming {what}.", file)
                return submit_and_follow(run, written.secrets, options.json, on_submitted=lock.close)
        else:
            echo(f"Every stage of {run.folder.name} has succeeded, so there is nothing to resume.", file)
            echo(f"To train on or change something: {command_for('rerun', run.folder)} KEY=VALUE", file)
    if options.json:
        print_json(*run.summaries())
    return 0


def _describe(written: Written[Any]) -> str:
    if isinstance(written.target, Sweep):
        return f"{len(written.plans)} of the {len(written.target.runs)} runs of {written.target.folder.name}"
    [plan] = written.plans
    kept = ", ".join(name for name in written.target.stage_names if name in plan.kept)
    return f"{', '.join(job.name for job in plan.to_run)}{f'; keeping {kept}' if kept else ''}"
