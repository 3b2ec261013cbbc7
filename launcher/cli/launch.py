"""The command line without a verb: launch a run."""

import argparse
import sys
from collections.abc import Sequence

from launcher.cli import startup
from launcher.cli.arguments import Parser
from launcher.cli.output import PROGRAM, command_for, echo, print_json, warn
from launcher.cli.plan_view import describe_plans
from launcher.config.compose import Collection
from launcher.config.saving import shown_config
from launcher.config.site import site_file
from launcher.config.validate import Draft
from launcher.rendering import to_yaml
from launcher.runs.sweep import RunOrSweep, Sweep
from launcher.verbs import launching
from validations.errors import UsageError, refuse


def collection_of(options: argparse.Namespace) -> Collection:
    return Collection(options.config_path, tuple(options.config_dir), options.config_name)


def launch(arguments: Sequence[str]) -> int:
    parser = Parser("").with_config_folders()
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--dry-run", action="store_true")
    parser.add_argument("--cfg", "-c", choices=["job", "all"])
    parser.add_argument("--package", "-p")
    parser.add_argument("--resolve", action="store_true")
    parser.add_argument("--multirun", "-m", action="store_true")
    options = parser.with_script_arguments().read(arguments)
    overrides = [*options.overrides, *(f"{key}=true" for key in ("dry_run", "json") if getattr(options, key))]
    collection = collection_of(options)
    if options.cfg:
        if options.multirun:
            raise UsageError("--cfg prints one config. Give one point's values, without -m.")
        _print_config(launching.draft(overrides, collection), options)
        return 0
    if options.multirun:
        from launcher.verbs.sweep_writing import write_sweep

        return show_and_submit(write_sweep(overrides, collection, PROGRAM.split(), arguments))
    return show_and_submit(
        launching.write(launching.draft(overrides, collection), [*PROGRAM.split(), *arguments])
    )


def show_and_submit(written: launching.Written[RunOrSweep]) -> int:
    startup.restore_environment()
    target, as_json = written.target, written.settings.json_output
    warn(*written.warnings)
    if site := site_file():
        echo(f"Site defaults: {site}", sys.stderr if as_json else None)
    echo(describe_plans(target, written.plans), sys.stderr if as_json else None)
    if not any(plan.to_run for plan in written.plans):
        echo("Every stage is reused, so there is nothing to submit.", sys.stderr if as_json else None)
        print_json(*target.summaries() if as_json else ())
        return 0
    if not written.settings.dry_run:
        from launcher.cli.run_verbs import submit_and_follow

        return submit_and_follow(target, written.secrets, as_json)
    submit = command_for("submit", target.folder)
    if as_json:
        print_json(*target.summaries())
    elif isinstance(target, Sweep):
        echo(f"Dry run: nothing was submitted. To submit, run: {submit}")
    else:
        secrets = written.plans[0].secrets
        export = f"export {', '.join(secrets)}, then " if secrets else ""
        cure = f"To check it and submit, {export}run: {submit}"
        echo(f"Dry run: nothing was submitted, and the data was not checked. {cure}")
    return 0


def _print_config(drafted: Draft, options: argparse.Namespace) -> None:
    if options.resolve:
        drafted.resolve()
    refuse(drafted.faults)
    shown = shown_config(drafted.tree)
    for name in options.package.split(".") if options.package else ():
        if not isinstance(shown, dict) or name not in shown:
            raise UsageError(f"--package {options.package}: the config has no such key.")
        shown = shown[name]
    print(to_yaml(shown), end="")
