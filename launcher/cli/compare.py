"""The command line of the verb `compare`."""

from collections.abc import Sequence
from dataclasses import asdict

from launcher.cli.arguments import Parser
from launcher.cli.output import print_result, table
from launcher.cli.several import find_targets, with_runs
from launcher.runs.headline import figure_text
from launcher.runs.tally import TALLY_COLUMNS
from launcher.verbs import comparing
from launcher.verbs.comparing import Compared
from validations.errors import UsageError

_MOST_COLUMNS = 6


def compare(arguments: Sequence[str]) -> int:
    options = with_runs(Parser("compare", "Show the keys that differ, and the results.")).read(arguments)
    targets = find_targets(options)
    if len(runs := comparing.runs_of(targets)) < 2:
        raise UsageError(f"there is only {runs[0].folder.name} to compare. Name a second run, or a sweep.")
    found = comparing.compare(*targets)
    data = [
        {"name": each.run.record.name, "run_dir": str(each.run.folder), "state": each.status.state}
        | {"differences": each.differences, "results": each.results}
        | asdict(each.status.tally)
        for each in found
    ]
    print_result({"runs": data}, _describe(found), options.json)
    return 0


def _describe(found: Sequence[Compared]) -> str:
    """Gives each run a column, or a row where there are many."""
    heads = [["", *(each.run.folder.name for each in found)], ["state", *(e.status.state for e in found)]]
    tallies = zip(TALLY_COLUMNS, *(each.status.tally.cells for each in found), strict=True)
    heads += [list(line) for line in tallies if set(line[1:]) != {"-"}]
    keys = [[key, *(comparing.as_text(e.differences[key]) for e in found)] for key in found[0].differences]
    results = [
        [name, *(figure_text(each.results[name]) if name in each.results else "-" for each in found)]
        for name in dict.fromkeys(name for each in found for name in each.results)
    ]
    gap = [[""] * (len(found) + 1)]
    lines: list[Sequence[str]] = [*heads, *(keys and gap), *keys, *(results and gap), *results]
    if len(found) > _MOST_COLUMNS:
        lines = list(zip(*heads, *keys, *results, strict=True))
    return table(lines[0], lines[1:]) + ("" if keys else "\n\nNo key differs.")
