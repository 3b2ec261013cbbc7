"""Defines the settings of stages that divide files among nodes and workers."""

from pydantic import Field

from launcher.settings.base import RunSettings, StageSettings
from validations.secrets import HubToken


class ShardedRun(RunSettings):
    nodes: int = Field(1, ge=1)
    """Nodes that divide the shards. A shard is a file, or a part of a hub data set."""
    workers: int | None = Field(None, ge=1)
    """Shards in progress at once on a node. By default up to one for each core; for downloads, four."""


class ShardedSettings(StageSettings):
    run: ShardedRun = ShardedRun()
    hf_access_token: HubToken = None
    """For gated or private names on the hub. By default `HF_TOKEN`."""
