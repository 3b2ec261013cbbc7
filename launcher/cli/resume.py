"""The verb `resume`."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack

from launcher.cli.arguments import Parser
from launcher.cli.lookup import run_or_sweep
from launcher.cli.output import PROGRAM, command_for, complain, print_json, say
from launcher.cli.run_verbs import submit_and_follow
from launcher.runs.sweep import Sweep
from launcher.verbs import resuming
from validations.errors import UsageError


def resume(arguments: Sequence[str]) -> int:
    parser = Parser("resume", "Run again what did not succeed, from its checkpoints.").with_run().with_json()
    parser.add_argument(
        "overrides", nargs="*", metavar="KEY=VALUE", help="such as a new time limit or partition"
    )
    parser.add_argument("--dry-run", action="store_true", help="rewrite the run, but submit nothing")
    options = parser.read(arguments)
    run = run_or_sweep(options, changes_it=True)
    if isinstance(run, Sweep):
        raise UsageError(
            f"{run.folder.name} is a sweep. Resume its runs by their folders, which `status` lists."
        )
    file = sys.stderr if options.json else sys.stdout
    with ExitStack() as lock:
        lock.enter_context(resuming.alone(run))
        overrides = [*options.overrides, *["dry_run=true"] * options.dry_run]
        written = resuming.reopen(run, overrides, [*PROGRAM.split(), "resume", *arguments])
        if written is None:
            say(f"Every stage of {run.folder.name} has succeeded, so there is nothing to resume.", file)
        else:
            run, plan = written.run, written.plan
            for warning in written.warnings:
                complain(f"warning: {warning}")
            kept = ", ".join(name for name in run.stage_names if name in plan.kept)
            say(
                f"Resuming {', '.join(job.name for job in plan.to_run)}{f'; keeping {kept}' * bool(kept)}.",
                file,
            )
            if not written.config.launch.dry_run:
                return submit_and_follow(run, written.secrets, options.json, once_in=lock.close)
            say(
                f"Dry run: the run is rewritten{', and keeps these overrides' * bool(options.overrides)}.",
                file,
            )
            say(f"Nothing was submitted. To submit, run: {command_for('submit', run.folder)}", file)
    if options.json:
        print_json(run.summary())
    return 0
