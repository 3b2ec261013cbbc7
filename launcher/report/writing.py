"""The verb `report`: writes the page of a run or a sweep to a file."""

from collections.abc import Callable
from pathlib import Path

from launcher.agent import privacy
from launcher.agent.files import write_atomically
from launcher.clusters.registry import cluster_of
from launcher.report.page import run_page, sweep_page
from launcher.runs.run import Run
from launcher.runs.status import is_settled
from launcher.runs.sweep import Sweep
from launcher.verbs import control
from validations.errors import UsageError


def write_report(
    target: Run | Sweep, output: Path | None, fetch_command: str, warn: Callable[[str], object]
) -> Path:
    """Writes the page and returns its path. It fetches nothing, since that would bring the models too."""
    statuses = control.status(target).runs
    notes = [
        f"Curves and results on {run.record.cluster} are shown as far as they have been "
        f"fetched. To bring them here: {fetch_command}"
        for run, status in zip(target.runs, statuses, strict=True)
        if status.submitted and not cluster_of(run).shares_files and not _is_fetched(run)
    ][:1]
    page = (
        sweep_page(target, statuses, notes)
        if isinstance(target, Sweep)
        else run_page(target, statuses[0], notes)
    )
    file = (output or target.folder / "report.html").expanduser().resolve()
    if file.exists() and not file.is_file():
        raise UsageError(f"--output {file} is not a file. Name one, such as report.html.")
    try:
        with privacy.as_private_as((run.folder for run in target.runs), file):
            write_atomically(file, page.encode(errors="replace"))
    except OSError as error:
        raise UsageError(f"cannot write {file}: {error.strerror}. Choose another --output.") from error
    for note in notes:
        warn(note)
    return file


def _is_fetched(run: Run) -> bool:
    """Looks for the metrics too, since watching a run can bring its records and nothing else."""
    return is_settled(run) and any(run.folder.glob("*/metrics.jsonl"))
