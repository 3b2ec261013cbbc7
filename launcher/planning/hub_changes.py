"""Asks the hub whether what a stage reads from there has changed since a given time."""

import os
import re
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any

from launcher.plan import Job
from launcher.settings.data_source import is_hub_name
from launcher.settings.dotted import items
from launcher.settings.example_data import NO_TEMPLATE

_MODEL_KEYS = (
    "hf_model_name_or_path",
    "base_model_name_or_path",
    "name_or_path",
    "tokenizer",
    "chat_template",
)
_DATA_KEYS = ("train_dir", "val_dir", "path", "source")
_SECONDS = 10


def what_may_have_changed(job: Job, since: datetime) -> str | None:
    """Returns why the job might read something else now, or None if all that it names is as it was."""
    has_own_data = any(taken.name in ("data", "corpus") for taken in job.inputs)
    for name, kind, revision in dict.fromkeys(_named(job.config, "", has_own_data)):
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


def _named(section: Mapping[str, Any], key: str, has_own_data: bool) -> Iterator[tuple[str, str, str | None]]:
    """Yields the hub names and addresses in a section, each with its kind of repository and its revision."""
    skips_fallback = has_own_data or section.get("train_dir") or section.get("mixture")
    for name, value in section.items():
        if isinstance(value, dict):
            if name != "architecture" and not (name == "fallback" and skips_fallback):
                yield from _named(value, name, has_own_data)
        elif name in (*_MODEL_KEYS, *_DATA_KEYS):
            kind = "model" if name in _MODEL_KEYS or key == "model" else "dataset"
            revision = None if name in ("tokenizer", "chat_template") else section.get("revision")
            for place in (str(one) for one in items(value) if one != NO_TEMPLATE):
                if is_hub_name(place) or "://" in place:
                    yield place, kind, revision
