"""The verb `logs`: reads what the jobs have printed, from whichever cluster has it."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from launcher.clusters.base import LogChunk
from launcher.clusters.errors import RefusalError
from launcher.clusters.registry import cluster_of
from launcher.runs.run import Run
from launcher.runs.sweep import Sweep
from validations.errors import ClusterError, UsageError

_OUTAGE_SECONDS = 300
_LONGEST_PAUSE = 15


class LogLine(NamedTuple):
    run: Run
    stage: str
    node: int
    line: str


class LogReader:
    """Reads the logs of some stages of a run. Each call goes on where the last one ended.

    With `on_outage` it retries while the cluster is away or throttles, and tells that function so.
    """

    def __init__(
        self,
        run: Run,
        stages: Sequence[str],
        node: int | None = None,
        on_outage: Callable[[str], object] | None = None,
    ) -> None:
        self._run, self._cluster, self._on_outage = run, cluster_of(run), on_outage
        self._cursors: dict[tuple[str, int], Any] = {
            (stage, rank): None
            for stage in stages
            for rank in range(run.stage(stage).nodes)
            if node in (None, rank)
        }
        if stages and not self._cursors:
            most = max(run.stage(stage).nodes for stage in stages)
            raise UsageError(f"--node {node}: the nodes are numbered 0 to {most - 1}.")

    def new_entries(self) -> Iterator[LogLine]:
        for stage, node in self._cursors:
            while True:
                chunk = self._next_chunk(stage, node)
                self._cursors[stage, node] = chunk.cursor
                if not chunk.text:
                    break
                for line in chunk.text.removesuffix("\n").split("\n"):
                    yield LogLine(self._run, stage, node, line)

    def _next_chunk(self, stage: str, node: int) -> LogChunk:
        deadline, pause = time.monotonic() + _OUTAGE_SECONDS, 0.0
        while True:
            try:
                return self._cluster.logs(self._run, stage, node, self._cursors[stage, node])
            except ClusterError as error:
                is_denial = isinstance(error, RefusalError) and error.is_denial
                if is_denial or not self._on_outage or time.monotonic() > deadline:
                    raise
                if not pause:
                    self._on_outage(
                        f"warning: the log cannot be read just now, so this keeps trying: {error}"
                    )
            pause = min(_LONGEST_PAUSE, pause * 2 or 0.25)
            time.sleep(pause)

    def new_lines(self) -> Iterator[str]:
        """Yields the new lines, with their stage and node in front if there are several logs."""
        for _, stage, node, line in self.new_entries():
            yield f"{stage}/{node} | {line}" if len(self._cursors) > 1 else line


def logs(run: Run | Sweep, stage: str | None = None, node: int | None = None) -> Iterator[LogLine]:
    """Yields the lines that the jobs of a run or sweep have printed so far."""
    readers = [LogReader(each, stages, node) for each, stages in run.select(stage)]
    return (entry for reader in readers for entry in reader.new_entries())
