"""Keeps a resumed run off the nodes whose hardware has failed one of its stages.

Only a new object can be given such a rule. While a stage is going, its sequencer's placeholders do that work.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from launcher.agent.causes import cause_of
from launcher.agent.files import write_atomically
from launcher.agent.records import State, is_final
from launcher.bootstrap.k8s.turns import Object
from launcher.clusters.k8s.site import Site


def file_of(site: Site) -> Path:
    return site.run.folder / "k8s" / "faulty-nodes"


def noted(site: Site) -> list[str]:
    with suppress(OSError):
        return file_of(site).read_text(encoding="utf-8").split()
    return []


def note(site: Site, record: Mapping[str, Any], pods: Sequence[Object]) -> None:
    """Notes the node that a stage's record blames, while its pod still says which one that is."""
    reason = record.get("reason", "")
    # A stage that goes on has a new pod of that rank. GPUs that never start are more likely the image's fault.
    has_failed = is_final(record) and record["state"] == State.FAILED
    if not has_failed or cause_of(reason).name != "hardware" or not site.kind.knows_ranks:
        return
    rank = int(named[1]) if (named := re.match(r"node (\d+):", reason)) else 0
    hosts = [pod["spec"].get("nodeName") for pod in pods if site.kind.node_of(pod) == rank]
    if hosts and hosts[-1] not in (None, *noted(site)):
        with suppress(OSError):  # somebody else's run can be looked at too
            write_atomically(file_of(site), "".join(f"{host}\n" for host in (*noted(site), hosts[-1])))


def avoid(site: Site, stage: Object) -> None:
    """Adds the noted nodes to the affinity of each pod template in a stage's object."""
    # A requirement on a field takes one value.
    rules = [{"key": "metadata.name", "operator": "NotIn", "values": [host]} for host in noted(site)]
    for spec in _pod_specs(stage) if rules else ():
        affinity = spec.setdefault("affinity", {}).setdefault("nodeAffinity", {})
        required = affinity.setdefault("requiredDuringSchedulingIgnoredDuringExecution", {})
        for term in required.setdefault("nodeSelectorTerms", [{}]):
            term["matchFields"] = [*term.get("matchFields", ()), *rules]


def _pod_specs(part: object) -> Iterator[Object]:
    if isinstance(part, dict) and isinstance(part.get("containers"), list):
        yield part
    elif isinstance(part, dict | list):
        for child in part.values() if isinstance(part, dict) else part:
            yield from _pod_specs(child)
