"""Sends a run or a sweep to the cluster. `submit.sh` runs this from runtime.zip, so it needs nothing installed."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from launcher.agent import cancellation, records
from launcher.agent.contract import RUNTIME_FILE
from launcher.agent.files import file_lock
from launcher.bootstrap.ray import sweep_archive
from launcher.bootstrap.ray.layout import CHAIN_FILE, FEED_FILE, RUN_ARCHIVE, SWEEP_ARCHIVE
from launcher.clusters.ray.package import package, run_archive
from launcher.clusters.ray.sending import REQUEST_FILE, Outgoing
from validations.errors import LauncherError, UsageError

_ONE_BY_ONE = " To have the launcher submit the points one by one, remove the sweep's submit.sh."


def submit(folder: Path, environment: Mapping[str, str]) -> str:
    """Returns the job's id. Secrets are taken from `environment`."""
    run = Outgoing.open(folder)
    secrets = run.secrets(environment)
    if run.submitted_file.exists() or run.dashboard.job(run.job_id):
        run.note_job_id()
        raise UsageError(f"{folder.name} has been submitted already.")
    run.check_after()
    files = {name: (folder / name).read_bytes() for name in (RUNTIME_FILE, CHAIN_FILE)}
    content = package(folder, {RUN_ARCHIVE: run_archive(folder), **files})
    _send([run], run.request, content, {run.chain["secrets_uri"]: secrets})
    return run.job_id


def submit_sweep(folder: Path, environment: Mapping[str, str]) -> str:
    """Returns the id of the sweep's own job. Runs that were cancelled, removed or sent by themselves are left out."""
    request, feed = (json.loads((folder / name).read_bytes()) for name in (REQUEST_FILE, FEED_FILE))
    job_id = str(request["submission_id"])
    with file_lock(folder / "submit.lock", required=False):
        listed = [name for name in (feed["shared"], *feed["points"]) if name]
        runs = {
            name: Outgoing.open(folder.parent / name) for name in listed if (folder.parent / name).exists()
        }
        unsent = {
            name: run
            for name, run in runs.items()
            if run.chain["stages"]
            and not run.submitted_file.exists()
            and not (run.folder / cancellation.FILE).exists()
        }
        if not unsent or (folder / "submitted").exists():
            raise UsageError(f"{folder.name} has been submitted already.")
        outgoing = list(unsent.values())
        secrets = {name: value for run in outgoing for name, value in run.secrets(environment).items()}
        if outgoing[0].dashboard.job(job_id):  # an earlier submission was cut short at its very end
            _note_sent(outgoing)
        else:
            for run in {json.dumps(run.chain["after"]): run for run in outgoing}.values():
                run.check_after()
            fed = {name: _fed(run, request, name in unsent) for name, run in runs.items()}
            shared = runs.get(feed["shared"])
            feed["shared"] = fed[feed["shared"]] if shared and not _has_succeeded(shared) else None
            feed["points"] = [fed[name] for name in feed["points"] if name in fed]
            files = {
                RUNTIME_FILE: (outgoing[0].folder / RUNTIME_FILE).read_bytes(),
                FEED_FILE: json.dumps(feed).encode(),
                SWEEP_ARCHIVE: sweep_archive.pack((run.job_id, run_archive(run.folder)) for run in outgoing),
            }
            _send(outgoing, request, package(folder, files, _ONE_BY_ONE), {feed["secrets_uri"]: secrets})
        (folder / "submitted").touch()
    return job_id


def _has_succeeded(run: Outgoing) -> bool:
    found = (records.read_record(run.folder / stage["name"]) or {} for stage in run.chain["stages"])
    return all(record.get("state") == records.State.SUCCEEDED for record in found)


def _fed(run: Outgoing, sweep_request: Mapping[str, Any], is_unsent: bool) -> dict[str, Any]:
    """Returns the run as the feeder takes it. Its job finds the run's folder in the sweep's package."""
    request = run.request | {
        "entrypoint": f"{run.request['entrypoint']} {run.job_id}",
        "runtime_env": run.request["runtime_env"]
        | {"working_dir": sweep_request["runtime_env"]["working_dir"]},
    }
    own = {key: run.chain[key] for key in ("secrets", "secrets_uri")}
    return {"job_id": run.job_id, "request": request if is_unsent else None, **own}


def _send(
    runs: Sequence[Outgoing],
    request: dict[str, Any],
    content: bytes,
    secrets: Mapping[str, Mapping[str, str]],
) -> None:
    """Submits the job of one run, or the job that submits these runs. `secrets` has them by where they go."""
    dashboard, job_id = runs[0].dashboard, request["submission_id"]
    dashboard.upload(request["runtime_env"]["working_dir"], content)
    # A runtime environment is shown to whoever lists jobs. A package cannot be read over HTTP.
    for uri in filter(secrets.get, secrets):
        dashboard.upload(uri, json.dumps(secrets[uri]).encode())
    for run in runs:
        run.note_job_id(None if run.job_id == job_id else job_id)
    try:
        dashboard.submit(request)
    except LauncherError:
        if not dashboard.job(job_id):
            for run in runs:
                run.forget_job_id()
            raise
    _note_sent(runs)


def _note_sent(runs: Sequence[Outgoing]) -> None:
    for run in runs:
        run.submitted_file.touch()


def submit_from_script(folder: Path, what: str = "run") -> str:
    return f"Submitted {(submit_sweep if what == 'sweep' else submit)(folder, os.environ)}."
