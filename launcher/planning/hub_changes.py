"""Asks the hub whether what a stage reads from there has changed since a given time."""

import os
import re
from datetime import datetime

from launcher.plan import Job
from launcher.planning.hub_items import named_by

_SECONDS = 10


def what_may_have_changed(job: Job, since: datetime) -> str | None:
    """Returns why the job might read something else now, or None if all that it names is as it was."""
    for item in named_by(job):
        name, revision, kind = item.name, item.revision, "dataset" if item.part == "data" else "model"
        if "://" in name:
            return f"nothing says whether {name.partition('?')[0]} has changed"
        # An offline job takes what the cache has, as the earlier one did.
        if re.fullmatch("[0-9a-f]{40}", revision or "") or os.environ.get("HF_HUB_OFFLINE"):
            continue
        try:
            from huggingface_hub import HfApi

            changed = (
                HfApi().repo_info(name, revision=revision, repo_type=kind, timeout=_SECONDS).last_modified
            )
        except Exception:  # The library may be absent, and raises many types.
            changed = None
        if changed is None:
            return (
                f"the hub does not say whether {name} has changed; a commit as its revision would settle that"
            )
        if changed > since:
            return f"{name} has changed on the hub"
    return None
