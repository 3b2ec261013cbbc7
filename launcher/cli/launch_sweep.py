"""The command line with `-m`: launch a sweep."""

import sys
from collections.abc import Sequence

from launcher.cli import startup
from launcher.cli.output import PROGRAM, command_for, complain, say, short_path, table
from launcher.cli.plan_view import describe_plan
from launcher.cli.sweeps import cells_of, header_of, print_records, submit
from launcher.config.compose import Collection
from launcher.verbs.sweep_writing import WrittenSweep, write_sweep

_MOST_ROWS = 20


def launch_sweep(overrides: Sequence[str], collection: Collection, arguments: Sequence[str]) -> int:
    program = [*PROGRAM.split(), *collection.flags()]
    written = write_sweep(overrides, collection, program, [*PROGRAM.split(), *arguments])
    startup.restore_environment()
    sweep, as_json = written.sweep, written.settings.json_output
    for warning in written.warnings:
        complain(f"warning: {warning}")
    say(_describe_plan(written), sys.stderr if as_json else None)
    if not written.settings.dry_run:
        return submit(sweep, written.secrets, as_json)
    if as_json:
        print_records(sweep)
    else:
        say(f"Dry run: nothing was submitted. To submit, run: {command_for('submit', sweep.folder)}")
    return 0


def _describe_plan(written: WrittenSweep) -> str:
    sweep, planned = written.sweep, written.planned
    cap = f", {sweep.max_parallel} at a time" if sweep.max_parallel else ""
    parts = [f"Sweep {sweep.name}: {len(sweep.points)} points{cap}, in {short_path(sweep.folder)}\n"]
    if planned.shared and sweep.shared:
        parts.append("Once for all points: " + describe_plan(planned.shared, sweep.shared.record.cluster))
    parts.append("The first point: " + describe_plan(planned.points[0], sweep.points[0].run.record.cluster))
    parts.append(table(header_of(sweep), [cells_of(point) for point in sweep.points[:_MOST_ROWS]]))
    if len(sweep.points) > _MOST_ROWS:
        parts.append(f"and {len(sweep.points) - _MOST_ROWS} more")
    return "\n".join(parts) + "\n"
