"""The stage that fetches a model, a data set or a repository, so that later stages need no network."""

import re
from collections.abc import Iterable, Sequence
from pathlib import PurePosixPath
from typing import Annotated, Literal
from urllib.parse import unquote, urlsplit

from pydantic import AfterValidator, Field

from launcher.plan import Artifact, Job
from launcher.stages.base import Stage
from launcher.stages.sharded import ShardedSettings, sharded_job
from launcher.workloads.data.splits import AmbiguousSplitError, named_splits
from validations.errors import Fault
from validations.types import Items, Line, Settings

SPLIT_FILES_CURE = (
    "Give patterns in dataset.split_files, such as {train:'*train*',validation:'*dev*',test:'*test*'}, "
    "or {train:'*'} to train on all"
)


def file_name(url: str) -> str:
    return PurePosixPath(unquote(urlsplit(url).path)).name


def without_archive_extension(name: str) -> str:
    return re.sub(r"\.(zip|tgz|tar(\.(gz|bz2|xz))?)$", "", name, flags=re.IGNORECASE)


def is_archive(url: str) -> bool:
    return "://" in url and without_archive_extension(file_name(url)) != file_name(url)


def _hub_name_or_url(source: str) -> str:
    if "://" not in source:
        if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source):
            raise ValueError(
                "is neither owner/name on the hub nor a URL. Give a path to the stage that reads it"
            )
    elif not re.match(r"https?://[^/@\s]+/\S+$", source) or file_name(source) in ("", ".."):
        raise ValueError("must be the http or https address of a file, with no space and no user name")
    return source


class Files(Settings):
    source: Items[Annotated[Line, AfterValidator(_hub_name_or_url)]] = ()
    """One name on the hub, or one or more URLs. Zip and tar archives at URLs are unpacked."""
    revision: Line | None = None
    """The branch, tag or commit on the hub."""
    include: Items[Line] = ()
    """Patterns for the files to take from the hub. A model's default is its config, tokenizer and weights."""
    exclude: Items[Line] = ()
    """Patterns for the files on the hub to leave out."""

    @property
    def hub_name(self) -> str | None:
        return self.source[0] if self.source and "://" not in self.source[0] else None


class DatasetFiles(Files):
    subset: Line | None = None
    """The named configuration of a hub data set."""
    split: Line = "train"
    """The split of a hub data set that becomes the training data."""
    val_split: Line | None = None
    """The split that becomes the validation data."""
    sample_size: int | None = Field(None, ge=1)
    """Take only this many records from the start of each split."""
    split_files: dict[Literal["train", "validation", "test"], Items[Line]] = Field(default_factory=dict)
    """Patterns for each split's files, where their names do not tell: `{train: '*_train.*', test: '*_test.*'}`."""

    @property
    def by_split(self) -> bool:
        """With patterns, a hub data set is taken file by file instead."""
        return bool(self.hub_name) and not self.include and not self.exclude


class RepositoryFiles(Files):
    repo_type: Literal["model", "dataset", "space"] = "model"
    """Its kind on the hub."""


class DownloadSettings(ShardedSettings):
    model: Files = Files()
    """Becomes the model of later stages."""
    dataset: DatasetFiles = DatasetFiles()
    """Becomes the data of later stages."""
    repository: RepositoryFiles = RepositoryFiles()
    """Any files, kept as they are in `output/repository/`."""


class Download(Stage[DownloadSettings]):
    settings_model = DownloadSettings
    cpu_only = True

    def makes(self) -> Sequence[Artifact]:
        made = {Artifact.MODEL: self.settings.model, Artifact.CORPUS: self.settings.dataset}
        return [artifact for artifact, files in made.items() if files.source]

    def check(self) -> Iterable[Fault]:
        parts = self._parts()
        if not any(files.source for files in parts.values()):
            cure = "Set it, dataset.source or repository.source to a hub name or a URL"
            yield self.fault("model.source", "there is nothing to download", cure, [])
        for key, files in parts.items():
            yield from self._check_files(key, files)
        dataset = self.settings.dataset
        if dataset.sample_size and any(map(is_archive, dataset.source)):
            problem, cure = "an archive is fetched whole", "Remove it, or give the URLs of data files"
            yield self.fault("dataset.sample_size", problem, cure, dataset.sample_size)
        if dataset.split_files and dataset.by_split:
            cure = "Set dataset.split and dataset.val_split instead, or choose files with dataset.include"
            yield self.fault("dataset.split_files", "applies only to files", cure, dataset.split_files)
        if not (dataset.hub_name or dataset.split_files):
            try:
                named_splits([without_archive_extension(file_name(url)) for url in dataset.source])
            except AmbiguousSplitError as error:
                yield self.fault("dataset.split_files", str(error), SPLIT_FILES_CURE, dataset.split_files)

    def job(self, base: Job) -> Job:
        dataset = self.settings.dataset
        packages = ["huggingface_hub"] if any(files.hub_name for files in self._parts().values()) else []
        packages += ["datasets"] if dataset.by_split else []
        packages += ["pyarrow", "zstandard"] if dataset.by_split or dataset.sample_size else []
        return sharded_job(base, self.settings, "download", packages)

    def _parts(self) -> dict[str, Files]:
        settings = self.settings
        return {"model": settings.model, "dataset": settings.dataset, "repository": settings.repository}

    def _check_files(self, key: str, files: Files) -> Iterable[Fault]:
        sources = list(files.source)
        if len(sources) > 1 and not all("://" in source for source in sources):
            yield self.fault(
                f"{key}.source", "has a hub name among others", "Give one name, or URLs", sources
            )
        elif len(set(map(file_name, sources))) < len(sources):
            yield self.fault(f"{key}.source", "has two files of one name", "Leave one out", sources)
        changed = files.model_dump(exclude_defaults=True, exclude={"source", "sample_size", "split_files"})
        for name, value in changed.items():
            if not files.hub_name:
                cure = f"Remove it, or set {key}.source to a hub name"
                yield self.fault(f"{key}.{name}", "applies only to a name on the hub", cure, value)
            elif name in ("subset", "split", "val_split") and (files.include or files.exclude):
                cure = "Choose by split or by file pattern, not both"
                yield self.fault(f"{key}.{name}", "has no effect beside include or exclude", cure, value)
