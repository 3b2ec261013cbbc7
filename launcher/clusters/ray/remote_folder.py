"""Reads the cluster's copy of a run folder. The driver links it among its node's logs, which the dashboard serves."""

from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from launcher.agent.files import atomic_file
from launcher.bootstrap.ray.layout import link_name
from launcher.clusters.ray.dashboard import Dashboard
from validations.errors import ClusterError


@dataclass(frozen=True)
class RemoteFolder:
    dashboard: Dashboard
    job_id: str
    node_id: str

    def names(self, pattern: str) -> list[str]:
        prefix = link_name(self.job_id) + "/"
        return [name.removeprefix(prefix) for name in self.dashboard.files(self.node_id, prefix + pattern)]

    def read(self, name: str) -> bytes:
        """Returns a file's contents, which are empty if there is no such file yet."""
        if not self.names(name):
            return b""
        return b"".join(self.dashboard.read(self.node_id, f"{link_name(self.job_id)}/{name}"))

    def copy(self, name: str, folder: Path) -> None:
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise ClusterError(
                f"the cluster lists {name}, which lies outside the run. Check cluster.address."
            )
        with atomic_file(folder / name, parents=True) as file:
            file.writelines(self.dashboard.read(self.node_id, f"{link_name(self.job_id)}/{name}"))
