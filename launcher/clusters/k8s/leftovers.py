"""Finds and removes the objects that the cluster still holds of a finished run."""

from collections.abc import Sequence
from contextlib import suppress

from launcher.clusters.errors import RefusalError
from launcher.clusters.k8s import cancelling
from launcher.clusters.k8s.names import CONFIG_MAP, JOB, SERVICE, SHARED_PARTS, Names, Resource
from launcher.clusters.k8s.observing import observe
from launcher.clusters.k8s.site import Site
from launcher.clusters.k8s.sweep_submission import sweep_objects
from launcher.clusters.outcomes import keep_outcomes
from launcher.clusters.whole_sweeps import runs_led_by
from launcher.runs.status import run_status

Located = tuple[Resource, str]


def leftovers(site: Site) -> list[str]:
    """Returns the objects as kubectl takes them. Pods go with their owners, so they are not named."""
    found = [*_own(site), *_of_the_sweep(site, _finished_sweep(site))]
    return [f"{resource.kind.lower()}/{name}" for resource, name in found]


def remove_leftovers(site: Site) -> None:
    sweep = _finished_sweep(site)
    if site.was_sent:
        [observed] = observe([site])
        keep_outcomes(site.run, observed)
        cancelling.copy_records_and_logs(site, observed)
        cancelling.remove(site)
    if objects := _of_the_sweep(site, sweep):
        # Why a point never started may be known to the sweep's sequencer alone.
        for each, observed in zip(sweep, observe(sweep), strict=True):
            keep_outcomes(each.run, observed)
        for located in reversed(objects):
            site.api.delete(*located)


def _own(site: Site) -> list[Located]:
    if not site.was_sent:
        return []
    listed = dict.fromkeys((site.kind.resource, JOB, SERVICE))
    found = [(resource, item["metadata"]["name"]) for resource in listed for item in site.find(resource)]
    parts = (item for part in SHARED_PARTS for item in site.shared(part) if site.owns(item))
    return [*found, *_present(site, list(map(Resource.locate, parts)))]


def _finished_sweep(site: Site) -> list[Site]:
    """Returns the runs of the sweep that this run leads, if they are all over."""
    sites = [Site.of(run) for run in runs_led_by(site.run) if run.record.cluster == "k8s"]
    statuses = (run_status(each.run, seen) for each, seen in zip(sites, observe(sites), strict=True))
    return sites if site.was_sent and all(status.state.is_over for status in statuses) else []


def _of_the_sweep(site: Site, sweep: Sequence[Site]) -> list[Located]:
    if not sweep:
        return []
    objects = map(Resource.locate, sweep_objects(site.run.folder.parent / site.family))
    return _present(site, [(CONFIG_MAP, Names(site.family).of_part("runtime")), *objects])


def _present(site: Site, objects: Sequence[Located]) -> list[Located]:
    found = []
    for located in objects:
        with suppress(RefusalError):  # whoever may not look at one cannot remove it either
            found += [located] if site.api.get(*located) else []
    return found
