"""Tells which steps of a running pipeline will never start, which SageMaker itself does not."""

from launcher.agent import graph
from launcher.agent.records import State
from launcher.clusters.base import Observed
from launcher.runs.run import Run
from launcher.runs.status import Observation


def without_skipped(run: Run, observed: Observed) -> dict[str, Observation]:
    """Leaves out the stages that a failure keeps from starting, so that `status` shows them as skipped."""
    skipped = graph.next_turns(
        {stage.name: stage.depends_on for stage in run.record.stages},
        [name for name, seen in observed.items() if seen.state is not State.PENDING],
        {name: seen.state is State.SUCCEEDED for name, seen in observed.items() if seen.state.is_over},
        run.record.dependency,
    ).skipped
    return {name: seen for name, seen in observed.items() if name not in skipped}
