"""The verb `logs`: reads what the jobs have printed, from whichever cluster has it."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from launcher.clusters.registry import cluster_of
from launcher.runs.run import Run
from launcher.runs.sweep import Sweep
from validations.errors import UsageError


class LogLine(NamedTuple):
    run: Run
    stage: str
    node: int
    line: str


class LogReader:
    """Reads the logs of some stages of a run. Each call goes on where the last one ended."""

    def __init__(self, run: Run, stages: Sequence[str], node: int | None = None) -> None:
        self._run, self._cluster = run, cluster_of(run)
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
                chunk = self._cluster.logs(self._run, stage, node, self._cursors[stage, node])
                self._cursors[stage, node] = chunk.cursor
                if not chunk.text:
                    break
                for line in chunk.text.removesuffix("\n").split("\n"):
                    yield LogLine(self._run, stage, node, line)

    def new_lines(self) -> Iterator[str]:
        """Yields the new lines, with their stage and node in front if there are several logs."""
        for _, stage, node, line in self.new_entries():
            yield f"{stage}/{node} | {line}" if len(self._cursors) > 1 else line


def logs(run: Run | Sweep, stage: str | None = None, node: int | None = None) -> Iterator[LogLine]:
    """Yields the lines that the jobs of a run or sweep have printed so far."""
    readers = [LogReader(each, stages, node) for each, stages in run.select(stage)]
    return (entry for reader in readers for entry in reader.new_entries())
