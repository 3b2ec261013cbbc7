"""This actor runs a stage's agent on one node. It is sent as code, so it imports nothing of ours."""

import io
import os
import socket
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Mapping
from pathlib import Path

# When an actor dies, Ray kills its children outright, which would orphan the training processes. So the agent
# is a grandchild, and gets SIGTERM as soon as the actor's end of a pipe closes, for whatever reason.
_KEEPER = """
exec 3<&0
"$@" 3<&- </dev/null & agent=$!
(read -r <&3; kill "$agent") 2>/dev/null & watcher=$!
wait "$agent"; status=$?
kill "$watcher" 2>/dev/null
exit "$status"
"""


class NodeActor:
    def __init__(self, python: str | None, variables: Mapping[str, str]) -> None:
        self._python = python or sys.executable
        # Ray's own variables would tie a script's Ray to this job's, and they hold the cluster's token.
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        path = f"{os.path.dirname(sys.executable)}{os.pathsep}{os.environ.get('PATH', os.defpath)}"
        self._environment = {**inherited, "PATH": path, **variables}
        self._agent: subprocess.Popen[bytes] | None = None

    def probe(self, stage_dir: str) -> tuple[str, int, bool]:
        """Returns this node's name, a free port, and whether it sees the stage's folder."""
        with socket.socket() as unused:
            unused.bind(("", 0))
            return socket.gethostname(), unused.getsockname()[1], os.path.isdir(stage_dir)

    def start(self, stage_dir: str, variables: Mapping[str, str], rank: int) -> None:
        folder = Path(stage_dir)
        # What goes wrong before the agent has opened this log lands in it too.
        with (folder / "logs" / f"node-{rank}.log").open("ab") as log:
            self._agent = subprocess.Popen(
                ["bash", "-c", _KEEPER, "agent", self._python, str(folder.parent / "runtime.zip"), stage_dir],
                env={**self._environment, **variables, "NODE_RANK": str(rank)},
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def exit_status(self) -> int | None:
        assert self._agent is not None
        return self._agent.poll()

    def end(self) -> None:
        if self._agent and self._agent.stdin:
            self._agent.stdin.close()
            self._agent.wait()

    def visit(self, run_archive: bytes, stage: str) -> tuple[int, bytes]:
        """Runs the stage on this node only, in a private copy of the run. Returns the exit status and the log."""
        with tempfile.TemporaryDirectory(prefix="launcher-visit-") as folder:
            unpack(run_archive, folder)
            self.start(f"{folder}/{stage}", {"NNODES": "1"}, 0)
            assert self._agent is not None
            return self._agent.wait(), Path(folder, stage, "logs", "node-0.log").read_bytes()


def unpack(run_archive: bytes, folder: str | Path) -> None:
    with tarfile.open(fileobj=io.BytesIO(run_archive)) as archive:
        # Pythons before 3.11.4 have no filters.
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(folder)
