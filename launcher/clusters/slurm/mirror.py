"""Brings files from a cluster behind SSH to the run's folder here: the records at each look, the rest on request."""

import os
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from launcher.agent import adoption, records
from launcher.agent.files import write_atomically
from launcher.clusters.download import download_stage
from launcher.clusters.slurm.queue import ALIVE
from launcher.clusters.slurm.sending import SENT, ledgers, round_of
from launcher.clusters.ssh.transfer import Folder
from launcher.runs.run import Run

_RESULTS = ("metrics.jsonl", records.SAMPLES_FILE, *records.ACCOUNTS, "ranks.json")
_OF_THE_JOB = (records.WARNINGS_FILE, "notices", ALIVE)
_LARGEST = 32 << 20
"""A larger file comes only with `fetch`."""


def was_sent(run: Run) -> bool:
    return (run.folder / SENT).exists()


def refresh(results: Folder, runs: Iterable[Run]) -> None:
    """Brings the job ids, records and metrics of each run, unless it has been resumed and not yet sent again."""
    sent = list(filter(was_sent, runs))
    pairs = zip(sent, ledgers(results, sent), strict=True)
    current = [run for run, ledger in pairs if ledger.get("round") == round_of(run)]
    if not current:
        return
    stages = {
        f"{run.record.run_id}/{stage.name}": run.folder / stage.name
        for run in current
        for stage in run.record.stages
        if not stage.reused_from
    }
    folders = {run.record.run_id: run.folder for run in current}
    # A final record ends all asking. So these are read before the rest, and written after it.
    submitted = {f"{name}/submitted": folder / "submitted" for name, folder in folders.items()}
    marks = {f"{stage}/job_id": folder / "job_id" for stage, folder in stages.items()}
    outcomes = {f"{stage}/{records.RECORD_FILE}": to / records.RECORD_FILE for stage, to in stages.items()}
    texts = results.read([*submitted, *marks, *outcomes])
    wanted = [f"{stage}/{name}" for stage in stages for name in _OF_THE_JOB]
    for run in current:
        for record in run.record.stages:
            names = (*_RESULTS, "output") if record.stage_class.endswith("Evaluation") else _RESULTS
            wanted += (f"{run.record.run_id}/{record.name}/{name}" for name in names)
    listed, now = results.listing([*wanted, *(f"{run}/{adoption.HUB_COMMITS}" for run in folders)])
    files = {
        name: (facts, folders[name.partition("/")[0]] / name.partition("/")[2])
        for name, facts in listed.items()
        if facts.size <= _LARGEST
    }
    results.copy_small({name: file for name, file in files.items() if file[1].name != ALIVE}, now)
    for stage, folder in stages.items():
        sign = listed.get(f"{stage}/{ALIVE}")
        _note_life(folder / ALIVE, sign and now - sign.mtime)
    for name, file in (marks | submitted | outcomes).items():
        if name in texts and not (file.exists() and file.read_bytes() == texts[name]):
            write_atomically(file, texts[name])
        elif name not in texts and name not in outcomes:
            file.unlink(missing_ok=True)


def _note_life(file: Path, age: int | None) -> None:
    """Keeps the age of the sign, and not its time, since the two clocks may differ."""
    if age is None:
        file.unlink(missing_ok=True)
    else:
        file.touch()
        os.utime(file, ns=(time.time_ns() - age,) * 2)


def homes_of(results: Folder, run: Run, stage: str) -> list[Folder]:
    """Returns where a stage's files may be. A reused one has its own only once a job of this run has started."""
    taken = run.record.taken.get(stage) if run.stage(stage).reused_from else None
    places = filter(None, (taken.place, taken.origin)) if taken else ()
    names = (f"{run.record.run_id}/{stage}", *(f"{place.run}/{place.stage}" for place in places))
    return [results / name for name in names]


def bring(results: Folder, run: Run, stage: str, tops: Sequence[str]) -> None:
    """Copies these files and folders of a stage."""
    *others, last = homes_of(results, run, stage)
    home = next((home for home in others if home.connection.exists(f"{home.path}/output")), last)
    download_stage(home.connection.stream_files, home.path, tops, run.folder / stage)
