"""Works out what the pods can see: their volumes, where results lie, and which local files must travel along."""

import glob
import os
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path, PurePosixPath

from launcher.bootstrap.k8s.turns import Object
from launcher.clusters.absent_inputs import absence_warning, may_be_in_the_image
from launcher.clusters.image import DEFAULT_IMAGE
from launcher.clusters.k8s.settings import KubernetesSettings
from launcher.plan import Job, Plan
from validations.errors import Fault

MOST_BYTES = 2**20
"""A ConfigMap holds no more than this."""
ADD_A_CLAIM = "'cluster.persistent_volume_claims=[{claimName: NAME, mountPath: /data}]'"

_MOST_SHIPPED_FILES = 100
_WITHOUT_VOLUME = "/results"
_MAY_MAKE_NOTHING = ("ScriptCpu", "ScriptGpu", "ScriptTrainium", "OnNodes")
"""A user's script may store its results elsewhere, and the cluster check and `on-nodes` have only their logs."""


@dataclass(frozen=True)
class Volume:
    name: str
    path: str
    read_only: bool
    source: Object | None
    """This is None for a volume that pod_patch brings."""

    def holds(self, path: str) -> bool:
        return PurePosixPath(path).is_relative_to(self.path)

    def has(self, source: str) -> bool:
        return source in (self.source or {})


@dataclass(frozen=True)
class Storage:
    settings: KubernetesSettings
    plan: Plan

    @cached_property
    def volumes(self) -> list[Volume]:
        found = []
        # Two volumes of one claim would leave the pod stuck, so a claim that is mounted twice has one name.
        claims = [claim.claimName for claim in self.settings.persistent_volume_claims]
        for claim in self.settings.persistent_volume_claims:
            source = {"persistentVolumeClaim": {"claimName": claim.claimName}}
            found.append(
                Volume(f"claim-{claims.index(claim.claimName)}", claim.mountPath, claim.readOnly, source)
            )
        for n, host in enumerate(self.settings.volumes):
            name, path = host.volumeName or f"host-{n}", host.mountPath or host.hostPath
            found.append(Volume(name, path, host.readOnly, {"hostPath": {"path": host.hostPath}}))
        for n, mount in enumerate(self.plan.jobs[0].mounts):
            found.append(
                Volume(f"mount-{n}", mount.target, mount.read_only, {"hostPath": {"path": mount.source}})
            )
        for container in self.settings.pod_patch.get("containers") or ():
            for entry in container.get("volumeMounts") or () if container["name"] == "main" else ():
                found.append(Volume(entry["name"], entry["mountPath"], bool(entry.get("readOnly")), None))
        return found

    def volume_of(self, path: str) -> Volume | None:
        return max((v for v in self.volumes if v.holds(path)), key=lambda v: len(v.path), default=None)

    def _is_writable(self, path: str) -> bool:
        volume = self.volume_of(path)
        return volume is not None and not volume.read_only

    @cached_property
    def results_dir(self) -> str:
        claims = (
            posixpath.join(claim.mountPath, "results") for claim in self.settings.persistent_volume_claims
        )
        usable = filter(self._is_writable, (str(self.plan.run_dir.parent), *claims))
        return self.settings.results_dir or next(usable, _WITHOUT_VOLUME)

    @property
    def run_dir(self) -> str:
        return posixpath.join(self.results_dir, self.plan.run_id)

    @property
    def lasts(self) -> bool:
        """Returns whether the results outlive the pods."""
        return self._is_writable(self.results_dir)

    @property
    def shared_volumes(self) -> list[Volume]:
        """Returns the writable volumes that are known to be the same for all pods."""
        results = self.volume_of(self.results_dir)
        return [
            v for v in self.volumes if not v.read_only and (v == results or v.has("persistentVolumeClaim"))
        ]

    @property
    def unaccepted_loss(self) -> str | None:
        """Returns what stands against submitting a stage whose results would go with its pods."""
        if self.lasts or self.settings.allow_ephemeral_results:
            return None
        losing = [job.name for job in self.plan.jobs if job.stage_class not in _MAY_MAKE_NOTHING]
        if not losing:
            return None
        return (
            f"no volume holds the results, so all that {losing[0]} makes would go with its pods. "
            f"Add {ADD_A_CLAIM}, or accept that with cluster.allow_ephemeral_results=true."
        )

    def shipped(self, job: Job) -> list[Path]:
        """Returns the local files that the job reads and no volume holds."""
        return sorted({file for _, path in self._off_volume(job) for file in _local_files(path)})

    @cached_property
    def shipped_keys(self) -> dict[Path, str]:
        files = sorted({file for job in self.plan.jobs for file in self.shipped(job)})
        return {file: f"input-{n}" for n, file in enumerate(files)}

    def _off_volume(self, job: Job) -> Iterator[tuple[str, str]]:
        return ((key, path) for key, paths in job.reads.items() for path in paths if not self.volume_of(path))

    def faults(self) -> Iterator[Fault]:
        paths = [volume.path for volume in self.volumes]
        for path in sorted({path for path in paths if paths.count(path) > 1}):
            yield Fault(
                "cluster.volumes", f"two volumes are mounted at {path}", "Give each its own mountPath"
            )
        if self.volume_of(self.results_dir) and not self.lasts:
            problem = "lies on a volume that is mounted read-only"
            yield Fault("cluster.results_dir", problem, "Choose another folder", self.results_dir)
        elif len(self.plan.jobs) > 1 and not self.lasts:
            yield Fault(
                "cluster.results_dir" if self.settings.results_dir else "cluster.persistent_volume_claims",
                "stages hand their outputs on through a shared volume, and none holds the results",
                f"Add {ADD_A_CLAIM}, or set cluster.results_dir to a folder on one of cluster.volumes",
            )
        for job in self.plan.jobs:
            if job.storage and not self._is_writable(job.storage):
                yield Fault(
                    f"exp_manager.exp_dir of {job.name}",
                    "lies on no writable volume, so checkpoints would go with the pod",
                    f"Choose a folder under a mountPath, or add {ADD_A_CLAIM}",
                    job.storage.rsplit("/", 2)[0],
                )
            yield from self._unreachable(job)

    def warnings(self) -> Iterator[str]:
        for job in self.plan.to_run:
            for key, path in self._off_volume(job):
                if not _local_files(path):
                    yield absence_warning(job, key, path)

    def _unreachable(self, job: Job) -> Iterator[Fault]:
        cure = f"Put it on a volume, add {ADD_A_CLAIM} and give its path there; or give a URL or a hub name"
        for key, path in self._off_volume(job):
            files = _local_files(path)
            if not files and not may_be_in_the_image(job, path, DEFAULT_IMAGE):
                yield Fault(
                    key, "is neither on a volume nor on this machine", f"Check the path. {cure}", path
                )
            elif len(files) > _MOST_SHIPPED_FILES or sum(file.stat().st_size for file in files) > MOST_BYTES:
                problem = f"is only on this machine, and over the 1 MiB or {_MOST_SHIPPED_FILES} files that can travel"
                yield Fault(key, problem, cure, path)
            elif odd := [file for file in files if ":" in str(file) or not os.access(file, os.R_OK)]:
                yield Fault(
                    key, f"{odd[0]} cannot travel: it is unreadable, or its path has a colon", cure, path
                )


def _local_files(path: str) -> list[Path]:
    """Returns the files of a path or pattern, but stops just past the most that can travel."""
    is_pattern = not os.path.exists(path) and re.search(r"[*?[]", path)
    tops = map(Path, glob.iglob(path, recursive=True) if is_pattern else [path])
    files = (
        file for top in tops for file in (_visible_under(top) if top.is_dir() else [top]) if file.is_file()
    )
    return list(islice(files, _MOST_SHIPPED_FILES + 1))


def _visible_under(top: Path) -> Iterator[Path]:
    for folder, folders, names in os.walk(top):
        folders[:] = [name for name in folders if not name.startswith(".")]
        yield from (Path(folder, name) for name in names if not name.startswith("."))
