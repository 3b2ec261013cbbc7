"""Cancels runs: their stages take a last checkpoint, their records are copied here, and their objects are removed."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from launcher.agent import cancellation, records
from launcher.agent.records import State
from launcher.bootstrap.k8s import turns
from launcher.clusters.base import Observed
from launcher.clusters.errors import RefusalError
from launcher.clusters.k8s.names import (
    CONFIG_MAP,
    JOB,
    POD,
    SEQUENCER,
    SERVICE,
    SHARED_PARTS,
    Names,
    Resource,
    is_sequencer,
)
from launcher.clusters.k8s.observing import observe
from launcher.clusters.k8s.recovery import note_seen
from launcher.clusters.k8s.results import Results
from launcher.clusters.k8s.site import Site
from launcher.clusters.k8s.sweep_submission import sweep_objects
from launcher.clusters.outcomes import keep_outcomes
from launcher.runs.status import run_status
from validations.errors import ClusterError


def cancel(sites: Sequence[Site]) -> None:
    """Deletes the pods of all runs before it waits for any."""
    for site in sites:
        site.require_its_cluster()
    for site, observed in zip(sites, _take_last_checkpoints(sites), strict=True):
        copy_records_and_logs(site, observed)
        _stop(site)
    for site in sites:
        remove(site)


def cancel_sweep(sites: Sequence[Site]) -> None:
    """Cancels these runs, which are all that are left of a sweep, and removes what they share."""
    sites[0].require_its_cluster()
    sites[0].api.delete(JOB, Names(sites[0].family).of_part(SEQUENCER))
    cancel(sites)
    _remove_the_sweeps(sites[0])


def cancel_finished(sites: Sequence[Site]) -> None:
    """Removes the objects of these runs, which had ended when their sweep was cancelled, and what they share."""
    sites[0].require_its_cluster()
    remove_finished(sites)
    _remove_the_sweeps(sites[0])


def _remove_the_sweeps(site: Site) -> None:
    _delete_by_name(site, sweep_objects(site.run.folder.parent / site.family))
    for placeholder in site.api.find(JOB, labelSelector=Names(site.family).selector):
        site.api.delete(JOB, placeholder["metadata"]["name"])
    site.api.delete(CONFIG_MAP, Names(site.family).of_part("runtime"))


def remove_finished(sites: Sequence[Site]) -> list[Site]:
    """Removes the objects of those runs that are over, once their folders say how they ended. Returns those runs."""
    finished = []
    for site, observed in zip(sites, observe(sites), strict=True):
        if run_status(site.run, observed).state.is_over:
            keep_outcomes(site.run, observed)
            copy_records_and_logs(site, observed)
            _stop(site)
            finished.append(site)
    for site in finished:
        remove(site)
    return finished


def _take_last_checkpoints(sites: Sequence[Site]) -> list[Observed]:
    """Returns how each run stands afterwards. A pod that cannot be reached checkpoints when it is deleted."""
    latest = dict(zip(sites, observe(sites), strict=True))
    saving: dict[tuple[Site, str], Mapping[str, Any] | None] = {}
    longest = 0
    for site, observed in latest.items():
        grace = cancellation.grace_of(site.run.folder) or 0
        running = [stage for stage, seen in observed.items() if seen.state is State.RUNNING]
        if running:
            _end_turns(site)
        for stage in running:
            with suppress(ClusterError):
                if record := Results(site).cancel(stage, grace):
                    saving[site, stage], longest = record, max(longest, grace)

    def read_records() -> Iterator[Mapping[str, Any] | None]:
        for site in {site for (site, _), record in saving.items() if cancellation.is_at_work(record)}:
            [latest[site]] = observe([site])
        for site, stage in saving:
            seen = latest[site].get(stage)
            # A pod that is just ending can be read neither from within nor by its status.
            if not seen or seen.record or seen.state is not State.RUNNING:
                saving[site, stage] = seen.record if seen else None
            yield saving[site, stage]

    cancellation.wait_for_checkpoints(read_records, longest, pause=0.5)
    return list(latest.values())


def copy_records_and_logs(site: Site, observed: Observed) -> None:
    """Keeps what only the pods know, before they go."""
    results = Results(site)
    for stage, seen in observed.items():
        if seen.record and not records.read_record(site.run.folder / stage):
            records.write_record(site.run.folder / stage, seen.record)
        if seen.state is State.PENDING and not seen.record:
            note_seen(site, stage)
        if not results.are_on_a_volume:
            with suppress(ClusterError):
                results.keep_pod_logs(stage)


def _end_turns(site: Site) -> None:
    """This must come first, or a sequencer would release the stage after the one that ends."""
    site.api.delete(JOB, site.names.of_part(SEQUENCER))
    # A sweep's sequencer stays for the other points, so it is left nothing to release. The last stages go first.
    held = site.find(site.kind.resource) if site.run.record.sweep else ()
    waiting = {item["metadata"]["name"] for item in held if turns.turn(item) == turns.WAITING}
    for name in filter(waiting.__contains__, map(site.names.of, reversed(site.run.stage_names))):
        site.api.delete(site.kind.resource, name)


def _stop(site: Site) -> None:
    """Ends the stages, and does not wait for their pods."""
    _end_turns(site)
    _delete_all(site, site.kind.resource, JOB)
    with suppress(RefusalError):  # their owners' end takes them along, if more slowly
        # 0 would not wait for the kubelet to confirm that they have ended.
        _delete_all(site, POD, grace=None if cancellation.grace_of(site.run.folder) else 1)


def _delete_all(site: Site, *resources: Resource, grace: int | None = None) -> None:
    for resource in dict.fromkeys(resources):
        for item in site.find(resource):
            site.api.delete(resource, item["metadata"]["name"], grace)


def remove(site: Site) -> None:
    """Deletes every object with the run's label. Pods keep their Service and Secret while they checkpoint."""
    _stop(site)
    try:
        site.wait_until(lambda: not site.find(POD))
    finally:
        _delete_all(site, SERVICE)
        _delete_by_name(
            site, [item for part in SHARED_PARTS for item in site.shared(part) if site.owns(item)]
        )


def _delete_by_name(site: Site, objects: Sequence[turns.Object]) -> None:
    """A user who may create Secrets need not be allowed to list them. One who may not touch Roles has made none."""
    for item in objects:
        try:
            site.api.delete(*Resource.locate(item))
        except RefusalError as refusal:
            if refusal.status != 403 or not is_sequencer(item):
                raise
