"""The command line of the verb `report`."""

from collections.abc import Sequence
from pathlib import Path

from launcher.cli.arguments import Parser
from launcher.cli.lookup import find_target
from launcher.cli.output import command_for, print_result, short_path, warn
from launcher.report.writing import write_report


def report(arguments: Sequence[str]) -> int:
    parser = Parser("report", "Write one HTML page that works offline.").with_run()
    parser.add_argument("--output", "-o", type=Path, metavar="FILE", help="by default report.html in RUN")
    options = parser.read(arguments)
    target = find_target(options)
    file = write_report(target, options.output, command_for("fetch", target.folder), warn)
    print_result({"report": str(file)}, short_path(file), options.json)
    return 0
