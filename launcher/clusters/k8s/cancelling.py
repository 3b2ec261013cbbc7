"""Cancels runs: their stages take a last checkpoint, their records are copied here, and their objects are removed."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from launcher.agent import cancellation, records
from launcher.agent.records import State
from launcher.bootstrap.k8s import turns
from launcher.clusters.base import Observed
from launcher.clusters.errors import RefusalError
from launcher.clusters.k8s import diagnosis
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
    at_work = {}
    for site, observed in zip(sites, observe(sites), strict=True):
        if any(seen.state is State.RUNNING for seen in observed.values()):
            at_work[site] = observed
        else:  # Its pods must not get the time to start while other runs checkpoint.
            copy_records_and_logs(site, observed)
            _stop(site)
    for site, observed in _take_last_checkpoints(at_work).items():
        copy_records_and_logs(site, observed)
        _stop(site)
    for site in sites:
        _remove_cancelled(site)


def _remove_cancelled(site: Site) -> None:
    """Tells pods that run on that the run is cancelled. Process 1 never gets a SIGTERM that precedes its handler."""
    results, grace = Results(site), cancellation.grace_of(site.run.folder) or 0
    latest: dict[str, dict[str, Any]] = {}

    def tell(pods: Sequence[turns.Object]) -> None:
        for stage, own in site.by_stage(pods).items():
            with suppress(ClusterError):  # it may be ending, or have no run folder yet
                if any(map(diagnosis.is_running, own)) and (record := results.cancel(stage, grace)):
                    latest[stage] = record

    remove(site, tell)
    for stage, record in latest.items():
        if not records.read_record(site.run.folder / stage):
            records.write_record(site.run.folder / stage, record)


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


def _take_last_checkpoints(at_work: Mapping[Site, Observed]) -> dict[Site, Observed]:
    """Returns how each run stands afterwards. A pod that cannot be reached checkpoints when it is deleted."""
    latest = dict(at_work)
    saving: dict[tuple[Site, str], Mapping[str, Any] | None] = {}
    longest = 0
    for site, observed in latest.items():
        grace = cancellation.grace_of(site.run.folder) or 0
        running = [stage for stage, seen in observed.items() if seen.state is State.RUNNING]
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
    return latest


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
    with suppress(RefusalError):
        # These have nothing to save. They go before their owners, whose end would give them the whole grace period.
        for pod in filter(diagnosis.is_yet_to_start, site.find(POD)):
            site.api.delete(POD, pod["metadata"]["name"], 1)
    _delete_all(site, site.kind.resource, JOB)
    with suppress(RefusalError):  # their owners' end takes them along, if more slowly
        # 0 would not wait for the kubelet to confirm that they have ended.
        _delete_all(site, POD, grace=None if cancellation.grace_of(site.run.folder) else 1)


def _delete_all(site: Site, *resources: Resource, grace: int | None = None) -> None:
    for resource in dict.fromkeys(resources):
        for item in site.find(resource):
            site.api.delete(resource, item["metadata"]["name"], grace)


def remove(site: Site, while_waiting: Callable[[Sequence[turns.Object]], None] = lambda pods: None) -> None:
    """Deletes every object with the run's label. Pods keep their Service and Secret while they checkpoint."""

    def are_gone() -> bool:
        while_waiting(pods := site.find(POD))
        return not pods

    _stop(site)
    try:
        site.wait_until(are_gone)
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
