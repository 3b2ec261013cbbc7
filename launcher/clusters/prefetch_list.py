"""Lists what a run's jobs read from the hub, as bootstrap/prefetch.py takes it on any cluster."""

import re
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from launcher.plan import Job, Plan

_FOR_FETCHING = re.compile(r"(HF|UV|PIP|XDG|SSL)_.*|(?i:.*_proxy)|.*_CA_BUNDLE|PYTHONPATH")
"""A fetch gets those variables and secrets of the jobs whose names match this."""


def prefetch_list(plan: Plan, jobs: Sequence[Job]) -> dict[str, Any]:
    """Returns the contents of prefetch.json. `pre_script` is not run before a fetch, and may move things."""
    has_own_hub = any("HF_" in line for line in plan.pre_script)
    items = dict.fromkeys(item for job in jobs for item in job.hub if not has_own_hub)
    return {
        "format": 1,
        "hub": [asdict(item) for item in items],
        "doubts_access": bool(plan.pre_script),
        "secrets": secrets_for_fetching(jobs),
        "env": {
            name: value for job in jobs for name, value in job.env.items() if _FOR_FETCHING.fullmatch(name)
        },
    }


def secrets_for_fetching(jobs: Sequence[Job]) -> list[str]:
    names = dict.fromkeys(name for job in jobs for name in (*job.secrets, *job.optional_secrets))
    return list(filter(_FOR_FETCHING.fullmatch, names))
