"""Adds a large stage's CPUs and memory to its bundle, as far as the cluster's nodes have them."""

from collections.abc import Iterable, Mapping
from typing import Any

_SHARES = {"CPU": 0.5, "memory": 0.9}
"""A stage takes at most this much of a node unasked, since other actors may hold some for good."""


def enlarged(
    bundle: Mapping[str, float], wanted: Mapping[str, float], count: int, nodes: Iterable[Mapping[str, Any]]
) -> dict[str, float]:
    """Returns a bundle that `count` of the `nodes` can hold. Nodes that an autoscaler has yet to add get `bundle`."""
    offers = (node["Resources"] for node in nodes if node["Alive"])
    able = [offer for offer in offers if all(offer.get(name, 0) >= n for name, n in bundle.items())]
    largest = sorted(able, key=lambda offer: -offer.get("memory", 0))[:count]
    larger = dict(bundle)
    for name, amount in wanted.items() if len(largest) == count else ():
        room = int(_SHARES[name] * min(offer.get(name, 0) for offer in largest))
        if min(amount, room) > bundle.get(name, 0):
            larger[name] = min(amount, room)
    return larger
