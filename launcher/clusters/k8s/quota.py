"""Works out how many pods a namespace's quota holds beside the sequencers.

A sequencer keeps its pod while it waits for a stage. If that left the stage no room, both would wait for good.
"""

import sys
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal

from launcher.bootstrap.k8s import turns
from launcher.bootstrap.k8s.turns import Object
from launcher.clusters.errors import RefusalError
from launcher.clusters.k8s.api import Api
from launcher.clusters.k8s.names import JOB, SEQUENCER, STAGE_LABEL, Resource
from launcher.clusters.k8s.site import Site

RECOUNT_SECONDS = 15
"""A quota may take this long to notice that objects are gone."""
_QUOTA = Resource("v1", "ResourceQuota")


class Quota:
    """Holds what is left for stages once this sequencer has joined those that are at work."""

    def __init__(self, api: Api, sequencer: Object) -> None:
        self._left = _hard_limits(api)
        jobs = api.find(JOB, labelSelector=f"{STAGE_LABEL}={SEQUENCER}") if self._left else []
        name = sequencer["metadata"]["name"]
        others = [job for job in jobs if job["metadata"]["name"] != name and not turns.is_over(job)]
        for job in (sequencer, *others):
            for key, amount in _demand(job["spec"]["template"]).items():
                if key in self._left:
                    self._left[key] -= amount

    def holds(self, template: Object) -> bool:
        return all(
            amount <= self._left.get(key, amount) for key, amount in _demand(template).items() if amount
        )

    def places(self, site: Site, stages: Sequence[str]) -> int:
        """Returns how many of the largest of these stages can run at a time."""
        counts = [
            int(self._left[key] // (amount * site.run.stage(stage).nodes))
            for stage in (stages if self._left else ())
            for key, amount in _demand(site.kind.pod_template(site.stage(stage)[-1])).items()
            if key in self._left and amount
        ]
        return max(0, min(counts, default=sys.maxsize))


def _hard_limits(api: Api) -> dict[str, Decimal]:
    """Leaves out a quota that has scopes, since it may not apply, and all for a user who may not look."""
    limits: dict[str, Decimal] = {}
    with suppress(RefusalError):
        for spec in (quota["spec"] for quota in api.find(_QUOTA)):
            if not (spec.get("scopes") or spec.get("scopeSelector")):
                for key, amount in _amounts(spec.get("hard")).items():
                    limits[key] = min(amount, limits.get(key, amount))
    return limits


def _demand(template: Object) -> dict[str, Decimal]:
    """Returns what one pod takes, under each name that a quota may have for it."""
    demand = dict.fromkeys(("pods", "count/pods"), Decimal(1))
    for resources in (container.get("resources", {}) for container in template["spec"]["containers"]):
        limits = _amounts(resources.get("limits"))
        requests = limits | _amounts(resources.get("requests"))
        for prefix, amounts in (("", requests), ("requests.", requests), ("limits.", limits)):
            for name, amount in amounts.items():
                demand[prefix + name] = demand.get(prefix + name, 0) + amount
    return demand


def _amounts(quantities: Object | None) -> dict[str, Decimal]:
    from kubernetes.utils import parse_quantity

    return {name: parse_quantity(value) for name, value in (quantities or {}).items()}
