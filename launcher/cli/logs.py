"""The verb `logs`."""

from collections.abc import Iterator, Sequence
from typing import Any

from launcher.cli.arguments import Parser
from launcher.cli.lookup import one_run
from launcher.cli.output import complain, print_json
from launcher.clusters.registry import cluster_of
from launcher.runs.run import Run
from launcher.verbs import control
from validations.errors import UsageError


class LogReader:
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

    def new_entries(self) -> Iterator[tuple[str, int, str]]:
        """Stage, node and line."""
        for stage, node in self._cursors:
            while True:
                chunk = self._cluster.logs(self._run, stage, node, self._cursors[stage, node])
                self._cursors[stage, node] = chunk.cursor
                if not chunk.text:
                    break
                yield from ((stage, node, line) for line in chunk.text.removesuffix("\n").split("\n"))

    def new_lines(self) -> Iterator[str]:
        """With their stage and node in front, if there are several."""
        for stage, node, line in self.new_entries():
            yield f"{stage}/{node} | {line}" if len(self._cursors) > 1 else line


def logs(arguments: Sequence[str]) -> int:
    parser = Parser("logs", "Print a run's logs.").with_run().with_json()
    parser.add_argument("stage", metavar="STAGE", nargs="?", help="only this stage")
    parser.add_argument("--stage", dest="stage_flag", metavar="STAGE", help="likewise")
    parser.add_argument("--node", type=int, metavar="N", help="only this node; the first is 0")
    parser.add_argument("-f", "--follow", action="store_true", help="keep printing until it is over")
    options = parser.read(arguments)
    run = one_run(options)
    chosen = options.stage or options.stage_flag
    stages = [chosen] if chosen else run.stage_names
    reader = LogReader(run, stages, options.node)

    def print_new() -> int:
        count = 0
        for entry in reader.new_entries() if options.json else ():
            print_json(dict(zip(("stage", "node", "line"), entry, strict=True)))
            count += 1
        for line in () if options.json else reader.new_lines():
            print(line, flush=True)
            count += 1
        return count

    if not options.follow:
        if not print_new():
            complain("There is no log yet.")
        return 0
    for status in control.watch(run):
        print_new()
        if all(stage.state.is_over for stage in status.stages if stage.name in stages):
            break
    return 0
