"""What the data stages share: CPU nodes whose workers divide a list of shards."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from pydantic import Field

from launcher.plan import Artifact, Job
from launcher.stages import commands
from launcher.stages.base import Need, RunSettings, StageSettings
from launcher.stages.data_source import DataSource
from validations.secrets import HubToken


class ShardedRun(RunSettings):
    nodes: int = Field(1, ge=1)
    """Nodes that divide the shards. A shard is a file, or a part of a hub data set."""
    workers: int | None = Field(None, ge=1)
    """Shards in progress at once on a node. By default one for each core; for downloads, four."""


class ShardedSettings(StageSettings):
    run: ShardedRun = ShardedRun()
    hf_access_token: HubToken = None
    """For gated or private names on the hub. By default `HF_TOKEN`."""


def sharded_job(base: Job, settings: ShardedSettings, workload: str, packages: Iterable[str]) -> Job:
    return replace(
        base,
        command=commands.python(commands.workload(workload)),
        nodes=settings.run.nodes,
        packages=tuple(dict.fromkeys(packages)),
        optional_secrets=tuple(dict.fromkeys((*base.optional_secrets, "HF_TOKEN"))),
    )


def corpus_need(data: DataSource, *, has_own_data: bool = False) -> Sequence[Need]:
    if data.train_dir:
        return ()
    return (Need("corpus", (Artifact.CORPUS,), "data.train_dir", has_own_data or data.fallback is not None),)


def reads_corpus(base: Job) -> bool:
    return any(given.name == "corpus" for given in base.inputs)


def reading_packages(base: Job, data: DataSource) -> tuple[str, ...]:
    return (*data.packages(), *(("pyarrow", "zstandard") if reads_corpus(base) else ()))
