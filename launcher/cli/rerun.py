"""The command line of the verb `rerun`."""

from collections.abc import Sequence
from itertools import takewhile

from launcher.cli.arguments import Parser
from launcher.cli.launch import show_and_submit
from launcher.cli.lookup import find_target
from launcher.cli.output import PROGRAM
from launcher.verbs import launching


def rerun(arguments: Sequence[str]) -> int:
    parser = Parser(
        "rerun", "Make a new run of this one. Stages that have not changed are reused."
    ).with_run()
    parser.with_overrides("what is to change").with_script_arguments()
    parser.add_argument(
        "--dry-run", action="store_true", help="write the run and show the plan, but submit nothing"
    )
    options = parser.read(arguments)
    flags = [f"{key}=true" for key in ("dry_run", "json") if getattr(options, key)]
    # `read` has taken this key as the place to look for the run. It is where the new run goes, too.
    results = [word for word in takewhile("--".__ne__, arguments) if word.startswith("base_results_dir=")]
    drafted = launching.draft_rerun(
        find_target(options, builds_on_it=True), [*options.overrides, *results, *flags]
    )
    return show_and_submit(launching.write(drafted, [*PROGRAM.split(), "rerun", *arguments]))
