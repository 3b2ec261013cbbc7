"""Holds what sending a run and sending a sweep have in common, and the notes that they leave in a run's folder."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher.agent.files import read_json, write_atomically
from launcher.bootstrap.ray.layout import CHAIN_FILE
from launcher.clusters.ray.dashboard import Dashboard, token
from validations.errors import UsageError

REQUEST_FILE = "request.json"
_FEEDER_FILE = "feeder.json"


@dataclass(frozen=True)
class Outgoing:
    """This is a written run, as far as it is needed to send it."""

    folder: Path
    request: dict[str, Any]
    chain: dict[str, Any]

    @classmethod
    def open(cls, folder: Path) -> Outgoing:
        return cls(folder, *(json.loads((folder / name).read_bytes()) for name in (REQUEST_FILE, CHAIN_FILE)))

    @property
    def job_id(self) -> str:
        return str(self.request["submission_id"])

    @property
    def dashboard(self) -> Dashboard:
        return Dashboard(self.chain["address"])

    @property
    def submitted_file(self) -> Path:
        return self.folder / "submitted"

    def secrets(self, environment: Mapping[str, str]) -> dict[str, str]:
        """Returns the run's secrets, and refuses to have them or the token travel in the clear."""
        secrets = {name: environment[name] for name in self.chain["secrets"] if environment.get(name)}
        exposed = [*secrets, *(["the cluster's token"] if token() else [])]
        if exposed and self.dashboard.is_plaintext and not self.chain.get("allow_plaintext_secrets"):
            raise UsageError(f"nothing was submitted: {plaintext_problem(exposed, self.dashboard.address)}")
        return secrets

    def check_after(self) -> None:
        if self.chain["after_must_exist"] and not self.dashboard.job(job_id := self.chain["after"][0]):
            raise UsageError(f"after={job_id} is neither a run nor a job of this Ray cluster.")

    def note_job_id(self, feeder: str | None = None) -> None:
        """The id comes before the job, so that `status` and `cancel` find that even if this process is killed."""
        if feeder:
            write_atomically(self.folder / _FEEDER_FILE, json.dumps({self.job_id: feeder}) + "\n")
        for stage in self.chain["stages"]:
            write_atomically(self.folder / stage["name"] / "job_id", self.job_id + "\n")

    def forget_job_id(self) -> None:
        for stage in self.chain["stages"]:
            (self.folder / stage["name"] / "job_id").unlink(missing_ok=True)
        (self.folder / _FEEDER_FILE).unlink(missing_ok=True)


def feeders_of(folder: Path) -> dict[str, str]:
    """Maps the id of a run's job to that of the sweep's job which submits it. A resumed run's job has none."""
    return read_json(folder / _FEEDER_FILE)


def plaintext_problem(secrets: Sequence[str], address: str) -> str:
    return (
        f"{', '.join(secrets)} would travel unencrypted to {address}. Use https, or a tunnel such as "
        "`ssh -L 8265:localhost:8265 HEAD`; on a network that you trust, set cluster.allow_plaintext_secrets=true."
    )
