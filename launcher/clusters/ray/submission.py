"""Sends a run folder to the cluster. `submit.sh` runs this from runtime.zip, so it needs nothing installed."""

from __future__ import annotations

import io
import json
import os
import tarfile
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from launcher.agent import contract, records
from launcher.agent.files import write_atomically
from launcher.bootstrap.ray.layout import CHAIN_FILE, RUN_ARCHIVE
from launcher.clusters.ray.dashboard import Dashboard, token
from validations.errors import LauncherError, UsageError

REQUEST_FILE = "request.json"
_RESULTS = ("output", "checkpoints", "metrics.jsonl", records.SAMPLES_FILE, records.RECORD_FILE)
_LARGEST_UPLOAD = 100 * 2**20


def submit(folder: Path, environment: Mapping[str, str]) -> str:
    """Returns the job's id. Secrets are taken from `environment`."""
    request, chain = (json.loads((folder / name).read_bytes()) for name in (REQUEST_FILE, CHAIN_FILE))
    dashboard, job_id = Dashboard(chain["address"]), str(request["submission_id"])
    notes = [folder / stage["name"] / "job_id" for stage in chain["stages"]]
    secrets = {name: environment[name] for name in chain["secrets"] if environment.get(name)}
    exposed = [*secrets, *(["the cluster's token"] if token() else [])]
    if exposed and dashboard.is_plaintext and not chain.get("allow_plaintext_secrets"):
        raise UsageError(f"nothing was submitted: {plaintext_problem(exposed, dashboard.address)}")
    if dashboard.job(job_id) or (folder / "submitted").exists():
        _note(notes, job_id)
        raise UsageError(f"{folder.name} has been submitted already.")
    if chain["after_must_exist"] and not dashboard.job(chain["after"][0]):
        raise UsageError(f"after={chain['after'][0]} is neither a run nor a job of this Ray cluster.")
    dashboard.upload(request["runtime_env"]["working_dir"], _package(folder))
    if secrets:
        # A runtime environment is shown to whoever lists jobs. A package cannot be read over HTTP.
        dashboard.upload(chain["secrets_uri"], json.dumps(secrets).encode())
    # The id comes first, so that `status` and `cancel` find the job even if this process is killed now.
    _note(notes, job_id)
    try:
        dashboard.submit(request)
    except LauncherError:
        if not dashboard.job(job_id):
            for note in notes:
                note.unlink()
            raise
    (folder / "submitted").touch()
    return job_id


def plaintext_problem(secrets: Sequence[str], address: str) -> str:
    return (
        f"{', '.join(secrets)} would travel unencrypted to {address}. Use https, or a tunnel such as "
        "`ssh -L 8265:localhost:8265 HEAD`; on a network that you trust, set cluster.allow_plaintext_secrets=true."
    )


def _note(files: list[Path], job_id: str) -> None:
    for file in files:
        write_atomically(file, job_id + "\n")


def _unless_a_result(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    """A resumed run has results here, and the cluster's own are no older."""
    parts = Path(member.name).parts
    is_result = (len(parts) > 1 and parts[1] in _RESULTS) or (len(parts) > 2 and parts[1] == "logs")
    return None if is_result else member


def _package(folder: Path) -> bytes:
    # Inside a tar, files keep their modes and empty folders, however Ray unpacks the zip.
    run, package = io.BytesIO(), io.BytesIO()
    with tarfile.open(fileobj=run, mode="w") as archive:
        archive.add(folder, ".", filter=_unless_a_result)
    with zipfile.ZipFile(package, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as outer:
        outer.writestr(RUN_ARCHIVE, run.getvalue())
        for name in (contract.RUNTIME_FILE, CHAIN_FILE):
            outer.writestr(name, (folder / name).read_bytes())
    if package.tell() > _LARGEST_UPLOAD:
        raise UsageError(
            f"{folder.name} packs to {package.tell() >> 20} MiB, and Ray takes {_LARGEST_UPLOAD >> 20}. "
            "Move data out of the script's folder, or use git.*."
        )
    return package.getvalue()


def submit_from_script(folder: Path) -> str:
    return f"Submitted {submit(folder, os.environ)}."
