"""Has the running stages of cancelled runs checkpoint and end, while their pods and records can still be read."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from launcher.agent import cancellation
from launcher.agent.records import State
from launcher.clusters.k8s.names import JOB
from launcher.clusters.k8s.observing import Look
from launcher.clusters.k8s.results import Results
from launcher.clusters.k8s.site import Site
from launcher.runs.status import Observation
from validations.errors import ClusterError

Observed = Mapping[str, Observation]


def take(looks: Sequence[tuple[Site, Results, Observed]]) -> list[Observed]:
    """Returns how each run stands afterwards. A pod that cannot be told checkpoints when it is deleted."""
    latest = [observed for _, _, observed in looks]
    told: dict[tuple[int, str], Mapping[str, Any] | None] = {}
    longest = 0
    for index, (site, results, observed) in enumerate(looks):
        grace = cancellation.grace_of(site.run.folder) or 0
        for stage in (stage for stage, seen in observed.items() if seen.state is State.RUNNING):
            # The sequencer goes first, or it would release the stage after the one that ends.
            site.api.delete(JOB, site.names.of("sequencer"))
            with suppress(ClusterError):
                if record := results.cancel(stage, grace):
                    told[index, stage], longest = record, max(longest, grace)

    def records() -> Iterator[Mapping[str, Any] | None]:
        for index in {index for (index, _), record in told.items() if cancellation.is_at_work(record)}:
            latest[index] = Look(*looks[index][:2]).stages()
        for index, stage in told:
            seen = latest[index].get(stage)
            # A pod that is just ending can be read neither from within nor by its status.
            if not seen or seen.record or seen.state is not State.RUNNING:
                told[index, stage] = seen.record if seen else None
            yield told[index, stage]

    cancellation.wait_for_checkpoints(records, longest, pause=0.5)
    return latest
