"""Joins a written run to the cluster that it goes to."""

import os
import time
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from pathlib import Path

import yaml

from launcher.agent import records
from launcher.agent.files import write_atomically
from launcher.bootstrap.k8s.turns import Object
from launcher.clusters.k8s.api import Api
from launcher.clusters.k8s.kinds import KINDS
from launcher.clusters.k8s.names import POD, RUN_LABEL, STAGE_FILE, STAGE_LABEL, Names, Resource, stage_label
from launcher.clusters.k8s.settings import KubernetesSettings
from launcher.runs.run import Run
from validations.errors import ClusterError, UsageError

_PLACE = ("context", "namespace")


def noted_place(folder: Path) -> dict[str, str | None]:
    """Returns where a run went. Later verbs look there, whatever the current context is by then."""
    files = {name: folder / "k8s" / name for name in _PLACE}
    return {name: file.read_text().strip() or None if file.exists() else None for name, file in files.items()}


@cache
def _connection(context: str | None, namespace: str | None, _kubeconfig: str | None) -> Api:
    """Connects once for all points of a sweep: each connection may run a credential plugin, and holds a socket."""
    return Api(context, namespace)


class Site:
    def __init__(self, settings: KubernetesSettings, run: Run) -> None:
        self.settings, self.run = settings, run
        self.kind, self.names = KINDS[settings.kind], Names(run.record.run_id)
        self.submitted_file = run.folder / "submitted"

    @classmethod
    def open(cls, folder: Path) -> "Site":
        return cls.of(Run.open(folder))

    @classmethod
    def of(cls, run: Run) -> "Site":
        return cls(KubernetesSettings.model_validate(run.record.cluster_settings), run)

    @cached_property
    def api(self) -> Api:
        noted = noted_place(self.run.folder)
        place = noted["context"] or self.settings.context, noted["namespace"] or self.settings.namespace
        return _connection(*place, os.environ.get("KUBECONFIG")) if self.run.record.sweep else Api(*place)

    @property
    def family(self) -> str:
        """Returns a name that is the same for all runs of a sweep, which share a reader pod."""
        return self.run.record.sweep or self.run.record.run_id

    @property
    def was_sent(self) -> bool:
        """Returns whether anything of the run may be in the cluster."""
        return (self.run.folder / "k8s" / "namespace").exists() or bool(self.run.job_ids())

    def stages_to_run(self) -> list[str]:
        """Returns the stages that have an object in this submission, which those that are reused or kept do not."""
        own = [stage.name for stage in self.run.record.stages if not stage.reused_from]
        states = {name: (records.read_record(self.run.folder / name) or {}).get("state") for name in own}
        return [name for name in own if states[name] != records.State.SUCCEEDED or not self.run.job_id(name)]

    def fresh_stages(self) -> list[str]:
        return [stage for stage in self.stages_to_run() if not self.run.job_id(stage)]

    def note_job_ids(self, stages: Sequence[str]) -> None:
        for stage in stages:
            self.run.set_job_id(stage, self.kind.job_id(self.names.of(stage)))

    def note_place(self) -> None:
        for name in (*_PLACE, "identity"):
            write_atomically(self.run.folder / "k8s" / name, f"{getattr(self.api, name) or ''}\n")

    def require_its_cluster(self) -> None:
        """Refuses another cluster behind the same context's name, where the run's objects would seem to be gone."""
        file = self.run.folder / "k8s" / "identity"
        noted = file.read_text().strip() if file.exists() else ""
        if noted and self.api.identity not in (noted, ""):
            raise ClusterError(
                f"{self.run.folder.name} went to another cluster than the context {self.api.context} now names. "
                f"Set KUBECONFIG as it was then. If the namespace has been made anew, delete {file}."
            )

    def forget_place(self) -> None:
        for name in (*_PLACE, "identity"):
            (self.run.folder / "k8s" / name).unlink(missing_ok=True)

    def shared(self, part: str) -> list[Object]:
        return manifest_of(self.run.folder, part)

    def stage(self, name: str) -> list[Object]:
        return _read(self.run.folder / name / STAGE_FILE)

    def owns(self, item: Object) -> bool:
        """Returns whether the object is the run's own, rather than its sweep's."""
        return bool(item["metadata"].get("labels", {}).get(RUN_LABEL, self.names.run) == self.names.run)

    def find(self, resource: Resource) -> list[Object]:
        return self.api.find(resource, labelSelector=self.names.selector)

    def pods(self) -> dict[str, list[Object]]:
        return self.by_stage(self.find(POD))

    def by_stage(self, pods: Sequence[Object]) -> dict[str, list[Object]]:
        """Groups the run's pods by stage, and keeps their order."""
        return {stage: labelled(pods, stage_label(stage)) for stage in self.run.stage_names}

    def wait_until(self, are_gone: Callable[[], bool]) -> None:
        """Waits for deleted objects to go, but not for ever: a pod on a lost node is never confirmed gone."""
        needed = max(stage.resources.grace for stage in self.run.record.stages)
        deadline = time.monotonic() + self.settings.grace(needed) + 30
        while not are_gone() and time.monotonic() < deadline:
            time.sleep(0.5)


def labelled(pods: Sequence[Object], label: str) -> list[Object]:
    return [pod for pod in pods if pod["metadata"]["labels"].get(STAGE_LABEL) == label]


def manifest_of(folder: Path, part: str) -> list[Object]:
    """Returns the objects of a manifest in k8s/, or none if the run or sweep has no such part."""
    file = folder / "k8s" / f"{part}.yaml"
    return _read(file) if file.exists() else []


def _read(file: Path) -> list[Object]:
    try:
        loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
        return list(filter(None, yaml.load_all(file.read_text(encoding="utf-8"), loader)))
    except (OSError, yaml.YAMLError) as error:
        raise UsageError(f"cannot read {file}: {error}") from error
