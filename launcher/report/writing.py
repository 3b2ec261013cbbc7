"""The verb `report`: writes the page of a run, a sweep or several runs to a file."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from launcher.agent import privacy
from launcher.agent.files import write_atomically
from launcher.clusters.registry import cluster_of
from launcher.report.page import comparison_page, run_page, sweep_page
from launcher.runs.run import Run
from launcher.runs.status import RunStatus, is_settled
from launcher.runs.sweep import Sweep
from launcher.verbs import comparing, control
from validations.errors import UsageError


def write_report(
    target: Run | Sweep, output: Path | None, fetch_command: str, warn: Callable[[str], object]
) -> Path:
    """Writes the page and returns its path. It fetches nothing, since that would bring the models too."""
    statuses = control.status(target).runs
    notes = _fetch_note(zip(target.runs, statuses, strict=True), fetch_command)
    page = (
        sweep_page(target, statuses, notes)
        if isinstance(target, Sweep)
        else run_page(target, statuses[0], notes)
    )
    return _write(page, output or target.folder / "report.html", target.runs, notes, warn)


def write_comparison(
    targets: Sequence[Run | Sweep], output: Path | None, fetch_command: str, warn: Callable[[str], object]
) -> Path:
    """Writes one page that overlays the runs' curves, and returns its path. A sweep stands for its points."""
    compared = comparing.compare(*targets)
    notes = _fetch_note(((each.run, each.status) for each in compared), fetch_command)
    file = output or targets[0].folder / "comparison.html"
    return _write(comparison_page(compared, notes), file, [each.run for each in compared], notes, warn)


def _fetch_note(runs: Iterable[tuple[Run, RunStatus]], fetch_command: str) -> list[str]:
    return [
        f"Curves and results on {run.record.cluster} are shown as far as they have been "
        f"fetched. To bring them here: {fetch_command}"
        for run, status in runs
        if status.submitted
        and not (cluster_of(run).shares_files or cluster_of(run).login_host or _is_fetched(run))
    ][:1]


def _write(
    page: str, file: Path, runs: Sequence[Run], notes: Sequence[str], warn: Callable[[str], object]
) -> Path:
    file = file.expanduser().resolve()
    if file.exists() and not file.is_file():
        raise UsageError(f"--output {file} is not a file. Name one, such as report.html.")
    try:
        with privacy.as_private_as((run.folder for run in runs), file):
            write_atomically(file, page.encode(errors="replace"))
    except OSError as error:
        raise UsageError(f"cannot write {file}: {error.strerror}. Choose another --output.") from error
    for note in notes:
        warn(note)
    return file


def _is_fetched(run: Run) -> bool:
    """Looks for the metrics too, since watching a run can bring its records and nothing else."""
    return is_settled(run) and any(run.folder.glob("*/metrics.jsonl"))
