"""Tells when a stage with a range of nodes runs on another number of them than before."""

from typing import Any

from launcher.agent.events import read_events
from launcher.workloads.stage_run import StageRun
from validations.parallelism import counted


def note_nodes(run: StageRun[Any], step: int) -> None:
    nodes = run.settings.trainer.num_nodes
    most = run.planned_nodes or nodes
    earlier = [event for event in read_events(run.folder) if event["kind"] == "nodes"]
    before = earlier[-1]["nodes"] if earlier and earlier[-1]["most"] == most else most
    if nodes != before:
        message = (
            f"runs on {nodes} of {counted(most, 'node')} from step {step + 1}, with the same global batch"
        )
        run.log_event("nodes", message, step, nodes=nodes, most=most)
