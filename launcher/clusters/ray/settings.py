"""Defines the keys of `cluster=ray`."""

import re
from typing import Annotated

from pydantic import AfterValidator, Field, PositiveFloat, PositiveInt

from validations.types import Duration, Items, Line, Settings


def _dashboard(address: str) -> str:
    if not re.fullmatch(r"https?://[^/@\s?#]+(/[^\s?#]*)?", address):
        raise ValueError(
            "is not the address of a Ray dashboard. Write http://HOST:8265; a token goes in RAY_AUTH_TOKEN"
        )
    return address.rstrip("/")


def _on_the_nodes(path: str) -> str:
    if not path.startswith("/") or ":" in path:
        raise ValueError("must be an absolute path with no colon, as the cluster's nodes see it")
    return path


def _custom(name: str) -> str:
    if name in ("CPU", "GPU"):
        raise ValueError("is set by the launcher. Use cluster.cpus_per_node, or instance_type")
    return name


def _node_id(text: str) -> str:
    if not re.fullmatch(r"[0-9a-f]{56}", text):
        raise ValueError("is not the id of a Ray node. `ray list nodes` shows them")
    return text


class RaySettings(Settings):
    address: Annotated[Line, AfterValidator(_dashboard)] = "http://127.0.0.1:8265"
    """The cluster's dashboard, which serves the Jobs API."""
    allow_plaintext_secrets: bool = False
    """Send secrets and the cluster's token to an `http://` address on another machine, unencrypted."""
    grace_period: Duration | None = None
    """How long `cancel` waits for a last checkpoint. By default 5 minutes, or what a large one needs."""
    results_dir: Annotated[Line, AfterValidator(_on_the_nodes)] | None = None
    """Where run folders go in the cluster: a folder that all its nodes share. By default `base_results_dir`."""
    prefetch: bool = True
    """Fetch hub models and hub data on the head before any node is reserved, if the cache is on the results' disk."""
    cpus_per_node: PositiveInt | None = None
    """Ray CPUs that a stage reserves on each of its nodes. By default 1, or more for a large model."""
    resources: dict[Annotated[Line, AfterValidator(_custom)], PositiveFloat] = Field(default_factory=dict)
    """Further Ray resources that a stage reserves on each node, such as `memory` or a custom one."""
    visit_nodes: Items[Annotated[Line, AfterValidator(_node_id)]] = ()
    """Set by `on-nodes`: these nodes each run the job by themselves, with nothing reserved and no shared disk."""

    def grace(self, needed: int = 0) -> int:
        """Returns the seconds that a stage gets whose last checkpoint takes `needed`."""
        return self.grace_period or max(300, needed)
