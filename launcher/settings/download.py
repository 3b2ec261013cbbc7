"""Defines the settings of `download`."""

import re
from pathlib import PurePosixPath
from typing import Annotated, Literal
from urllib.parse import unquote, urlsplit

from pydantic import AfterValidator, Field

from launcher.settings.sharded import ShardedSettings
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
        """Returns whether a hub data set is taken by split. With patterns it is taken file by file."""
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
