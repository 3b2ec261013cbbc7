"""The command line of the verb `logs`."""

import json
from collections.abc import Sequence

from launcher.cli.arguments import Parser
from launcher.cli.graph_view import reuse_note
from launcher.cli.lookup import find_target
from launcher.cli.output import echo_stderr
from launcher.runs.sweep import Sweep
from launcher.verbs import control
from launcher.verbs.logs import LogReader
from validations.errors import UsageError


def logs(arguments: Sequence[str]) -> int:
    parser = Parser("logs", "Print a run's logs.").with_run()
    parser.add_argument("stage", metavar="STAGE", nargs="?", help="only this stage")
    parser.add_argument("--stage", dest="stage_flag", metavar="STAGE", help="likewise")
    parser.add_argument("--node", type=int, metavar="N", help="only this node; the first is 0")
    parser.add_argument("-f", "--follow", action="store_true", help="keep printing until it is over")
    options = parser.read(arguments)
    run = find_target(options)
    if isinstance(run, Sweep):
        raise UsageError(
            f"{options.run} is a sweep, and this verb takes one of its runs. `status` lists them."
        )
    [(_, stages)] = run.select(options.stage or options.stage_flag)
    reader = LogReader(run, stages, options.node, on_outage=echo_stderr if options.follow else None)
    reused = {stage: origin for stage in stages if (origin := run.stage(stage).reused_from)}
    for stage, origin in reused.items():
        echo_stderr(f"{stage} succeeded without a job of its own: it is {reuse_note(origin)}.")
    if options.follow:
        for [status] in control.watch(run):
            _print_new_lines(reader, options.json)
            if all(stage.state.is_over for stage in status.stages if stage.name in stages):
                break
    elif not _print_new_lines(reader, options.json) and len(reused) < len(stages):
        echo_stderr("There is no log yet.")
    return 0


def _print_new_lines(reader: LogReader, as_json: bool) -> bool:
    """Prints the lines that have come since the last call, and returns whether there were any."""
    lines = reader.new_lines()
    if as_json:
        lines = (json.dumps({"stage": e.stage, "node": e.node, "line": e.line}) for e in reader.new_entries())
    has_printed = False
    for line in lines:
        print(line, flush=True)
        has_printed = True
    return has_printed
