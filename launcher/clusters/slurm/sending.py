"""Writes runs, and the inputs that travel with them, to the results folder of a cluster behind SSH."""

import json
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from launcher.agent import cancellation, privacy, records
from launcher.agent.adoption import HUB_COMMITS
from launcher.agent.contract import RUNTIME_FILE
from launcher.agent.files import read_json
from launcher.agent.travelled import INPUTS
from launcher.clusters.lent import lent_files
from launcher.clusters.slurm.travelling import MANIFEST
from launcher.clusters.ssh.transfer import Facts, Folder
from launcher.runs.disk_use import size_text
from launcher.runs.run import RECORD_FILE, Run
from launcher.runs.stamps import stamp, stats_of
from validations.errors import UsageError

LEDGER = "sent.json"
"""This file in the folder there has the `round` that was sent last, and the size and time of each of its `files`."""
SENT = "sent"
"""This file in the folder here says that the cluster may have the run."""
_WHOLE = ".whole"
_WORTH_A_WORD = 16 << 20

Files = dict[str, Path | tuple[bytes, int]]


def round_of(run: Run) -> int:
    return max(records.round_of(run.folder / stage) for stage in run.stage_names)


def ledgers(results: Folder, runs: Sequence[Run]) -> list[dict[str, Any]]:
    """Returns each run's ledger, which is empty if the cluster has none."""
    names = [f"{run.record.run_id}/{LEDGER}" for run in runs]
    found = results.read(names)
    return [json.loads(found.get(name, b"{}")) for name in names]


def send_runs(results: Folder, runs: Sequence[Run]) -> None:
    """Sends what has changed here since it was last sent. It is safe to repeat, and leaves all results alone."""
    _send_inputs(results, runs)
    folders, outdated, files, new_ledgers = dict[str, bool](), list[str](), Files(), Files()
    for run, ledger in zip(runs, ledgers(results, runs), strict=True):
        name, own_round = run.record.run_id, round_of(run)
        if ledger.get("round", 0) > own_round:
            raise UsageError(f"{name} has been resumed from another copy of its folder. Use that one.")
        (run.folder / SENT).touch()
        stages = sorted({file.partition("/")[0] for file in _manifest(run)["files"] if "/" in file})
        folders |= {name: _is_private(run), **{f"{name}/{stage}/logs": False for stage in stages}}
        if ledger.get("round") != own_round:
            marks = ("submitted", cancellation.FILE, *(f"{stage}/job_id" for stage in stages))
            outdated += (f"{name}/{mark}" for mark in marks)
        known = {file: list(Facts.of(run.folder / file)) for file in _files_of(run, stages)}
        for file in (file for file, facts in known.items() if facts != ledger.get("files", {}).get(file)):
            files[f"{name}/{file}"] = _as_sent(results, run.folder, file)
        text = json.dumps({"format": 1, "round": own_round, "files": ledger.get("files", {}) | known})
        new_ledgers[f"{name}/{LEDGER}"] = (text.encode(), 0o666)
    results.make(folders)
    _send(results, files)
    results.remove(outdated)
    results.send(new_ledgers)


def send_sweep(results: Folder, folder: Path) -> None:
    results.make({folder.name: not privacy.own_readers(folder).everyone})
    names = ["submit.sh", "sweep.json", *_under(folder, "arrays")]
    results.send({f"{folder.name}/{name}": _as_sent(results, folder, name) for name in names})


def _manifest(run: Run) -> dict[str, Any]:
    if not (manifest := read_json(run.folder / MANIFEST)) and not all(
        s.reused_from for s in run.record.stages
    ):
        raise UsageError(
            f"{run.folder / MANIFEST} is missing or damaged. Restore it, or launch the run anew."
        )
    return {"files": [], "inputs": {}, **manifest}


def _is_private(run: Run) -> bool:
    """A group of this machine means nothing there, so what is not open to everyone is for its owner alone."""
    sources = filter(None, (privacy.Sources.read(run.folder / stage) for stage in run.stage_names))
    return not (privacy.own_readers(run.folder).everyone and all(s.elsewhere.everyone for s in sources))


def _files_of(run: Run, stages: Sequence[str]) -> Iterator[str]:
    yield from (RECORD_FILE, RUNTIME_FILE, "config.yaml", "launcher_cmd.log", *_manifest(run)["files"])
    yield from (file for files in lent_files(run.folder).values() for file in files)
    for top in (HUB_COMMITS, *(f"{stage}/code" for stage in stages)):
        yield from _under(run.folder, top)


def _under(folder: Path, top: str) -> Iterator[str]:
    for parent, _, names in os.walk(folder / top):
        yield from (os.path.relpath(os.path.join(parent, name), folder) for name in names)


def _as_sent(results: Folder, folder: Path, name: str) -> Path | tuple[bytes, int]:
    """Fills in the home folder in the files that we have rendered."""
    file = folder / name
    if name == RUNTIME_FILE or name.split("/")[1:2] == ["code"]:
        return file
    text = results.connection.path(file.read_bytes().decode(errors="surrogateescape"))
    return text.encode(errors="surrogateescape"), Facts.of(file).mode


def _send_inputs(results: Folder, runs: Sequence[Run]) -> None:
    inputs = {own: path for run in runs for path, own in _manifest(run)["inputs"].items()}
    whole = results.read([f"{INPUTS}/{own}/{_WHOLE}" for own in inputs])
    for own, path in inputs.items():
        stats, folder = stats_of(path), f"{INPUTS}/{own}"
        is_there = f"{folder}/{_WHOLE}" in whole
        if stamp(stats) != own and (stats or not is_there):
            raise UsageError(
                f"{path} has changed since the run was written, or is gone. Launch again, or use the verb `resume`."
            )
        if not is_there:
            results.make({folder: not privacy.readers_of(file for file, _, _ in stats).everyone})
            _send(results, {folder + file: Path(file) for file, _, _ in stats})
            results.send({f"{folder}/{_WHOLE}": (b"", 0o666)})


def _send(results: Folder, files: Files) -> None:
    try:
        size = sum(file.stat().st_size for file in files.values() if isinstance(file, Path))
        if size > _WORTH_A_WORD:
            print(f"Sending {size_text(size)} to {results.connection.host}.", file=sys.stderr)
        results.send(files)
    except OSError as error:
        raise UsageError(f"cannot send the run: {error}. Mend that, then submit again.") from None
