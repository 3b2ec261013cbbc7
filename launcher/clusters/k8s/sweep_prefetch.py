"""Sends the Job that fetches ahead for a whole sweep. It must not cost a sweep that would go in without it."""

import base64
import gzip
import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from launcher.agent.adoption import HUB_COMMITS
from launcher.bootstrap import prefetch
from launcher.bootstrap.k8s.fetch_ahead import RUNS_KEY
from launcher.bootstrap.k8s.turns import Object
from launcher.clusters.errors import RefusalError
from launcher.clusters.k8s import sending
from launcher.clusters.k8s.names import PREFETCH, SECRET, Resource
from launcher.clusters.k8s.site import Site, manifest_of


class SweepPrefetch:
    """The sequencer takes a Job that is not there for one that has ended."""

    def __init__(self, folder: Path, told: Object, sites: Sequence[Site]) -> None:
        self._told, self._site = told, sites[0]
        wanted = set(told.get("fetching", ()))
        self._run_dirs = [site.run.folder for site in sites if site.run.folder.name in wanted]
        self.objects = prefetch_objects(folder) if self._run_dirs else []

    def send(self, sequencer: Object, environment: Mapping[str, str]) -> None:
        """Creates the Job, suspended, and a Secret of its own, since any point's may go before the fetch."""
        if not self.objects:
            return
        secret, job = self.objects
        secret["data"] = {
            name: base64.b64encode(environment[name].encode(errors="surrogateescape")).decode()
            for name in self._told["secrets_for_fetching"]
            if environment.get(name)
        }
        try:
            sending.check(self._site, [job], ())
            sending.check_beside_sequencer(self._site, job, sequencer)
            if secret["data"]:
                name, uid = secret["metadata"]["name"], self._create(secret)["metadata"]["uid"]
                self._told["prefetch"]["secret"] = {"name": name, "path": SECRET.path(name), "uid": uid}
            self._create(job)
        except sending.RefusedError as refusal:
            self.withdraw(refusal)

    def withdraw(self, refusal: sending.RefusedError) -> None:
        for item in reversed(self.objects):
            self._site.api.delete(*Resource.locate(item))
        self.objects = []
        sending.warn_of_no_prefetch(refusal)

    def files(self) -> dict[str, str]:
        """Returns the part of the sweep's ConfigMap that says what each run needs, and at which commits."""
        files = {
            str(file.relative_to(run_dir.parent)): file.read_text(encoding="utf-8")
            for run_dir in self._run_dirs
            for file in (run_dir / prefetch.FILE, *(run_dir / HUB_COMMITS).glob("*"))
        }
        return (
            {RUNS_KEY: base64.b64encode(gzip.compress(json.dumps(files).encode())).decode()} if files else {}
        )

    def _create(self, item: Object) -> Object:
        """Returns the stored object, which may be from a submission that was cut short."""
        try:
            return self._site.api.get(*Resource.locate(item)) or self._site.api.create(item)
        except RefusalError as refusal:
            raise sending.explained(item, refusal) from refusal


def prefetch_objects(folder: Path) -> list[Object]:
    return [*manifest_of(folder, "secrets"), *manifest_of(folder, PREFETCH)]
