"""Builds the data stages' jobs, which run on CPU nodes whose workers divide a list of shards."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from launcher.plan import Artifact, Job
from launcher.settings.data_source import FILE_PACKAGES, DataSource
from launcher.settings.sharded import ShardedSettings
from launcher.stages import commands
from launcher.stages.base import Need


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
    return (*data.packages(), *(FILE_PACKAGES if reads_corpus(base) else ()))
