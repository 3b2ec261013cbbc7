"""The command line of the verb `report`."""

from collections.abc import Sequence
from pathlib import Path

from launcher.cli.arguments import Parser
from launcher.cli.output import PROGRAM, command_for, print_result, short_path, warn
from launcher.cli.several import find_targets, with_runs
from launcher.report.writing import write_comparison, write_report


def report(arguments: Sequence[str]) -> int:
    parser = Parser("report", "Write one HTML page that works offline. Several runs are overlaid.")
    text = "by default report.html in RUN, or comparison.html in the first of several"
    with_runs(parser).add_argument("--output", "-o", type=Path, metavar="FILE", help=text)
    options = parser.read(arguments)
    targets = find_targets(options)
    if len(targets) > 1:
        file = write_comparison(targets, options.output, f"{PROGRAM} fetch RUN", warn)
    else:
        file = write_report(targets[0], options.output, command_for("fetch", targets[0].folder), warn)
    print_result({"report": str(file)}, short_path(file), options.json)
    return 0
