"""The command line without a verb: launch a run."""

import argparse
import sys
from collections.abc import Sequence

from launcher.cli import startup
from launcher.cli.arguments import Parser
from launcher.cli.output import PROGRAM, command_for, complain, print_json, say
from launcher.cli.plan_view import describe_plan
from launcher.config.compose import Collection
from launcher.config.saving import shown_config
from launcher.config.validate import Draft
from launcher.rendering import to_yaml
from launcher.verbs import launching
from validations.errors import UsageError, refuse


def collection_of(options: argparse.Namespace) -> Collection:
    return Collection(options.config_path, tuple(options.config_dir), options.config_name)


def launch(arguments: Sequence[str]) -> int:
    parser = Parser("").with_config_folders().with_json()
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--dry-run", action="store_true")
    parser.add_argument("--cfg", "-c", choices=["job", "all"])
    parser.add_argument("--package", "-p")
    parser.add_argument("--resolve", action="store_true")
    parser.add_argument("--multirun", "-m", action="store_true")
    options = parser.read(arguments)
    overrides = [*options.overrides, *["dry_run=true"] * options.dry_run, *["json=true"] * options.json]
    if options.multirun:
        if options.cfg:
            raise UsageError("--cfg prints one config. Give one point's values, without -m.")
        from launcher.cli.launch_sweep import launch_sweep

        return launch_sweep(overrides, collection_of(options), arguments)
    drafted = launching.draft(overrides, collection_of(options))
    if options.cfg:
        _print_config(drafted, options)
        return 0

    written = launching.write(drafted, [*PROGRAM.split(), *arguments])
    startup.restore_environment()
    settings = written.config.launch
    for warning in written.warnings:
        complain(f"warning: {warning}")
    say(
        describe_plan(written.plan, written.config.cluster_name), sys.stderr if settings.json_output else None
    )
    if not settings.dry_run:
        from launcher.cli.run_verbs import submit_and_follow

        return submit_and_follow(written.run, written.secrets, settings.json_output)
    if settings.json_output:
        print_json(written.run.summary())
    else:
        secrets = f"export {', '.join(written.plan.secrets)}, then " if written.plan.secrets else ""
        submit = command_for("submit", written.run.folder)
        say(
            f"Dry run: nothing was submitted, and no data was read. To check it and submit, {secrets}run: {submit}"
        )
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
