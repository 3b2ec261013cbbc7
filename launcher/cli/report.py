"""The verb `report`."""

from collections.abc import Sequence
from pathlib import Path

from launcher.agent import privacy
from launcher.agent.files import write_atomically
from launcher.cli.arguments import Parser
from launcher.cli.lookup import run_or_sweep
from launcher.cli.output import command_for, complain, print_json, say, short_path
from launcher.clusters.registry import cluster_of
from launcher.report.page import run_page, sweep_page
from launcher.runs.run import Run
from launcher.runs.status import RunStatus, is_settled
from launcher.runs.sweep import Sweep
from launcher.verbs import control, sweep_control
from validations.errors import UsageError


def report(arguments: Sequence[str]) -> int:
    parser = Parser("report", "Write one HTML page that works offline.").with_run().with_json()
    parser.add_argument("--output", "-o", type=Path, metavar="FILE", help="by default report.html in RUN")
    options = parser.read(arguments)
    found = run_or_sweep(options)
    if isinstance(found, Sweep):
        statuses = sweep_control.status(found)
        notes = _fetch_first(found.folder, found.runs, statuses.runs)
        page = sweep_page(found, statuses, notes)
    else:
        status = control.status(found)
        notes = _fetch_first(found.folder, [found], [status])
        page = run_page(found, status, notes)
    file = (options.output or found.folder / "report.html").expanduser().resolve()
    if file.exists() and not file.is_file():
        raise UsageError(f"--output {file} is not a file. Name one, such as report.html.")
    runs = found.runs if isinstance(found, Sweep) else [found]
    try:
        with privacy.as_private_as((run.folder for run in runs), file):
            write_atomically(file, page.encode(errors="replace").decode())
    except OSError as error:
        raise UsageError(f"cannot write {file}: {error.strerror}. Choose another --output.") from error
    for note in notes:
        complain(f"warning: {note}")
    if options.json:
        print_json({"report": str(file)})
    else:
        say(short_path(file))
    return 0


def _fetch_first(folder: Path, runs: Sequence[Run], statuses: Sequence[RunStatus]) -> list[str]:
    """`fetch` also brings the models, which is too much to do unasked."""
    for run, status in zip(runs, statuses, strict=True):
        if status.submitted and not cluster_of(run).shares_files and not _is_here(run):
            return [
                f"Curves and results on {run.record.cluster} are shown as far as they have been "
                f"fetched. To bring them here: {command_for('fetch', folder)}"
            ]
    return []


def _is_here(run: Run) -> bool:
    """Watching a run can bring its records and nothing else."""
    return is_settled(run) and any(run.folder.glob("*/metrics.jsonl"))
