"""Pins a data set on the hub to one commit, so that a push cannot change it between attempts or nodes."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace

from launcher.settings.data_source import is_hub_name
from launcher.workloads.data.shards import Shard, hub_errors
from launcher.workloads.stage_run import WorkloadError


def resolve(shards: Iterable[Shard], known: Mapping[str, str]) -> dict[str, str]:
    """Returns the commit of each hub data set by `name@revision`, omitting any that the hub does not report."""
    commits = {}
    for name, shard in {_name(shard): shard for shard in shards if is_hub_name(shard.location)}.items():
        if commit := known.get(name) or _commit(shard):
            commits[name] = commit
    return commits


def pinned(shards: Iterable[Shard], commits: Mapping[str, str]) -> list[Shard]:
    return [
        replace(shard, reading=shard.reading.model_copy(update={"revision": commits[_name(shard)]}))
        if _name(shard) in commits
        else shard
        for shard in shards
    ]


def _name(shard: Shard) -> str:
    return f"{shard.location}@{shard.reading.revision or 'main'}"


def _commit(shard: Shard) -> str | None:
    from huggingface_hub import HfApi

    # If the hub is out of reach, reading the records will say so.
    with suppress(WorkloadError), hub_errors(shard.location):
        commit: str | None = HfApi().dataset_info(shard.location, revision=shard.reading.revision).sha
        return commit
    return None
