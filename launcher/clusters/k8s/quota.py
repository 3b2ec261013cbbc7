"""Works out whether a stage can ever fit a namespace's quota, and how many fit beside the sequencers.

A sequencer keeps its pod while it waits for a stage. If that left the stage no room, both would wait for good.
"""

import re
import sys
from collections.abc import Iterator, Mapping, Sequence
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
_EXCEEDED = re.compile(r"exceeded quota: (\S+), requested: (\S+), used: \S+, limited: (\S+)")


class Quota:
    """Holds what is left for stages once this sequencer has joined those that are at work."""

    def __init__(self, api: Api, sequencer: Object) -> None:
        self._left = _hard_limits(api)
        jobs = api.find(JOB, labelSelector=f"{STAGE_LABEL}={SEQUENCER}") if self._left else []
        name = sequencer["metadata"]["name"]
        others = [job for job in jobs if job["metadata"]["name"] != name and not turns.is_over(job)]
        self.other_sequencers = len(others)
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

    def shortfall(self, site: Site, stages: Sequence[str]) -> str:
        """Returns the arithmetic of the first of these stages that does not fit."""
        for stage in stages:
            demand = _demand(site.kind.pod_template(site.stage(stage)[-1]))
            for key, need in _beyond(demand, site.run.stage(stage).nodes, self._left):
                return f"{stage} needs {need}, and they leave {_shown(key, max(self._left[key], Decimal(0)))}"
        return "they take more than it allows"


def quotas_of(api: Api) -> list[Object]:
    """Returns the namespace's quotas, and none to a user who may not look."""
    with suppress(RefusalError):
        return api.find(_QUOTA)
    return []


def excess(quotas: Sequence[Object], template: Object, nodes: int) -> str | None:
    """Returns the arithmetic if so many pods exceed a quota even when nothing else runs."""
    for quota in quotas:
        if _surely_applies(quota["spec"], template):
            hard = _amounts(quota["spec"].get("hard"))
            if found := _excess(quota["metadata"]["name"], _demand(template), nodes, hard):
                return found
    return None


def excess_in_refusal(message: str, nodes: int) -> str | None:
    """Returns the same from the server's refusal of one pod, which a user gets who may not read quotas."""
    if not (found := _EXCEEDED.search(message)):
        return None
    demand, hard = (_amounts(dict(re.findall(r"([^,=]+)=([^,]+)", part))) for part in found.group(2, 3))
    return _excess(found[1], demand, nodes, hard)


def _excess(name: str, demand: Mapping[str, Decimal], nodes: int, hard: Mapping[str, Decimal]) -> str | None:
    parts = [
        f"{need}, and the quota {name} allows {_shown(key, hard[key])} in all"
        for key, need in _beyond(demand, nodes, hard)
    ]
    return f"it needs {'; and '.join(parts)}" if parts else None


def _beyond(
    demand: Mapping[str, Decimal], nodes: int, room: Mapping[str, Decimal]
) -> Iterator[tuple[str, str]]:
    """Yields each resource of which the pods need more than there is room for, with the sum in words."""
    for key, each in demand.items():
        if key in room and each and each * nodes > room[key]:
            product = f"{nodes} nodes x {_shown(key, each)} = " if nodes > 1 else ""
            yield key, f"{product}{_shown(key, each * nodes)} {key}"


def _shown(key: str, amount: Decimal) -> str:
    if key.endswith(("memory", "storage")):
        return f"{float(amount / 2**30):g}Gi" if amount >= 2**30 else f"{float(amount / 2**20):g}Mi"
    return f"{amount.normalize():f}"


def _surely_applies(quota: Object, template: Object) -> bool:
    """Returns False also where that depends on a default which the server adds, such as a priority class."""
    pod, demand = template["spec"], _demand(template)
    priority = pod.get("priorityClassName")
    holds = {
        "Terminating": "activeDeadlineSeconds" in pod,
        "NotTerminating": "activeDeadlineSeconds" not in pod,
        "NotBestEffort": any(map(demand.get, ("cpu", "memory", "limits.cpu", "limits.memory"))),
        "PriorityClass": bool(priority),
    }

    def matches(rule: Object) -> bool:
        is_listed = priority in rule.get("values", ())
        by_operator = {"Exists": True, "In": is_listed, "NotIn": not is_listed}
        return holds.get(rule["scopeName"], False) and by_operator.get(rule["operator"], False)

    rules = (quota.get("scopeSelector") or {}).get("matchExpressions", ())
    return all(map(holds.get, quota.get("scopes", ()))) and all(map(matches, rules))


def _hard_limits(api: Api) -> dict[str, Decimal]:
    """Leaves out a quota that has scopes, since it may not apply, and all for a user who may not look."""
    limits: dict[str, Decimal] = {}
    for spec in (quota["spec"] for quota in quotas_of(api)):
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
                if "/" in name and prefix != "requests.":
                    continue  # Kubernetes counts a device only by its requests.
                demand[prefix + name] = demand.get(prefix + name, 0) + amount
    return demand


def _amounts(quantities: Object | None) -> dict[str, Decimal]:
    from kubernetes.utils import parse_quantity

    return {name: parse_quantity(value) for name, value in (quantities or {}).items()}
