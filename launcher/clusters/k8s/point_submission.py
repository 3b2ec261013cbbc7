"""Submits one run of a sweep under a quota. A Job counts until it is deleted, so finished points give way."""

import time
from collections.abc import Mapping

from launcher.clusters.k8s import cancelling, submission
from launcher.clusters.k8s.names import RUN_LABEL
from launcher.clusters.k8s.quota import RECOUNT_SECONDS
from launcher.clusters.k8s.sending import FullError
from launcher.clusters.k8s.site import Site
from launcher.clusters.whole_sweeps import runs_beside


def submit_point(site: Site, secrets: Mapping[str, str]) -> None:
    """Raises FullError if the quota has no room until another point ends, or none at all."""
    deadline = None
    while True:
        try:
            return submission.submit(site, secrets)
        except FullError:
            others = _others_with_objects(site)
            # If none is left, a submission that was refused and undone may be what the quota still counts.
            if cancelling.remove_finished(others) or not (others or deadline):
                deadline = time.monotonic() + RECOUNT_SECONDS
            if not deadline or time.monotonic() > deadline:
                raise
        time.sleep(1)


def _others_with_objects(site: Site) -> list[Site]:
    found = site.api.find(site.kind.resource, labelSelector=RUN_LABEL)
    present = {item["metadata"]["labels"][RUN_LABEL] for item in found}
    sites = (Site.of(run) for run in runs_beside(site.run) if run.record.cluster == "k8s")
    return [other for other in sites if other.names.run in present]
