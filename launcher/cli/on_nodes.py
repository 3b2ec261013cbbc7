"""The verb `on-nodes`: does one node set-up step now, on every node, as a run of its own."""

import argparse
import re
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from launcher.agent.node_setup import VERDICT
from launcher.agent.records import State
from launcher.cli.arguments import Parser
from launcher.cli.launch import collection_of
from launcher.cli.output import PROGRAM, command_for, echo, echo_stderr, print_json
from launcher.config.keys import is_list, value_kind
from launcher.config.overrides import Override
from launcher.config.validate import Checked, Draft
from launcher.planning.schema import StageConfig
from launcher.runs.run import Run
from launcher.runs.status import StageStatus
from launcher.stages.node_setup import STEPS, OnNodes, OnNodesSettings
from launcher.stages.registry import entry_for
from launcher.verbs import control, launching
from launcher.verbs.logs import LogReader
from validations.errors import ClusterError, Fault, LauncherError, UsageError, refuse, suggest

_STAGE = "on_nodes"
_LOG_LAG_SECONDS = 60
"""A node's log can come later than the record: through its own kubelet, or a file system's cache."""


class _SetupDraft(Draft):
    """This is a launch's config with the set-up as its only stage."""

    nodes = 1

    def validate(self) -> Checked:
        checked = super().validate()
        settings = OnNodesSettings.model_validate({"nodes": self.nodes, "run": {"name": "on-nodes"}})
        stage = StageConfig(_STAGE, _STAGE, OnNodes, settings)
        return replace(checked, config=replace(checked.config, stages=(stage,), warnings=()))


def on_nodes(arguments: Sequence[str]) -> int:
    parser = Parser("on-nodes", "Do a node set-up step now, on every node.").with_config_folders()
    parser.add_argument("step", metavar="STEP", help=", ".join(STEPS))
    parser.with_overrides("the step's keys (path=/scratch), and a launch's (cluster=ray)")
    parser.add_argument("--gpus-only", action="store_true", help="leave out the nodes that have no GPU")
    options = parser.read(arguments)
    drafted = _draft(options)
    # Validation changes a draft, and this one has yet to learn of the nodes.
    checked = _draft(options).validate()
    refuse(checked.faults)
    drafted.nodes, settings = checked.config.cluster.every_node(options.gpus_only)
    if not drafted.nodes:
        raise ClusterError(f"the cluster has no live node{' with a GPU' if options.gpus_only else ''}.")
    drafted.tree["cluster"].update(settings)
    written = launching.write(drafted, [*PROGRAM.split(), "on-nodes", *arguments])
    if written.settings.dry_run:
        echo(
            f"Dry run: nothing was submitted. To submit, run: {command_for('submit', written.target.folder)}"
        )
        return 0
    try:
        run = control.submit(written.target, written.secrets, echo_stderr)
        echo_stderr(f"{run.folder.name}: waiting for {drafted.nodes} node{'s' if drafted.nodes > 1 else ''}.")
        [ended] = control.wait(run).stages
    except KeyboardInterrupt:
        control.cancel(written.target)
        raise
    results = _results(run, ended)
    if options.json or written.settings.json_output:
        print_json({"state": ended.state, "run_dir": str(run.folder), "nodes": results})
    else:
        for result in results:
            echo(f"{_name(result)}: {result['state']}")
            echo("".join(f"    {line}\n" for line in result["output"]))
    if ended.state is not State.SUCCEEDED:
        failures = [f"{_name(r)}: {r['reason']}" for r in results if r["state"] == "failed"]
        raise LauncherError(
            "\n  ".join([f"{options.step} failed on", *failures]) if failures else ended.reason
        )
    return 0


def _draft(options: argparse.Namespace) -> _SetupDraft:
    if options.step not in STEPS:
        raise UsageError(f"{options.step} is not a step. {suggest(options.step, STEPS)}")
    model = STEPS[options.step]
    step: dict[str, Any] = {"step": options.step}
    collection, selections, others = collection_of(options), [], []
    for override in map(Override.parse, options.overrides):
        if override.path[0] in model.model_fields:
            try:
                override.apply(step, value_kind(model, override.path), partial(is_list, model))
            except ValueError as error:
                refuse([Fault(override.key, str(error))])
        elif override.path[0] in ("stages", "pipeline") or entry_for(override.path[0]):
            refuse([Fault(override.key, "is for a launch's stages, and on-nodes runs none", "Remove it")])
        elif collection.selects_group(override):
            selections.append(override)
        else:
            others.append(override)
    # With `stages` unset, the sections of named stages go too.
    drafted = _SetupDraft(collection.compose(selections), [Override("", "stages", "null"), *others])
    drafted.tree["node_setup"] = [step]
    for key in ["stages", *filter(entry_for, drafted.tree)]:
        drafted.tree.pop(key, None)
    drafted.tree.setdefault("instance_type", "cpu")
    return drafted


def _results(run: Run, ended: StageStatus) -> list[dict[str, Any]]:
    results: list[dict[str, Any]] = [
        {"node": node, "host": None, "state": "unknown", "reason": ended.reason, "output": []}
        for node in range(run.stage(_STAGE).nodes)
    ]
    reader, deadline = LogReader(run, [_STAGE]), time.monotonic() + _LOG_LAG_SECONDS
    while True:
        for _, _, node, line in reader.new_entries():
            result = results[node]
            if verdict := re.fullmatch(VERDICT, line):
                result.update(host=verdict["host"], state=verdict["outcome"], reason=verdict["reason"] or "")
            elif not result["host"]:
                result["output"].append(line.removeprefix("[launcher] "))
        # Only after a success is every node sure to have given its verdict.
        is_late = ended.state is State.SUCCEEDED and not all(result["host"] for result in results)
        if not is_late or time.monotonic() > deadline:
            return results
        time.sleep(0.5)


def _name(result: dict[str, Any]) -> str:
    return f"node {result['node']}" + (f" ({result['host']})" if result["host"] else "")
