"""Lists and downloads files on the Hugging Face hub, and pins a data set to one commit, so that no push changes it."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from launcher.agent import fetched
from launcher.settings.data_source import is_hub_name
from launcher.workloads.data.shards import Shard, hub_errors
from launcher.workloads.data.transfer import hub_endpoint
from launcher.workloads.stage_run import WorkloadError


@dataclass(frozen=True)
class RemotePath:
    path: str
    url: str
    sha256: str | None = None


@dataclass(frozen=True, kw_only=True)
class HubFile(RemotePath):
    repository: str
    repo_type: str
    commit: str

    def download(self, folder: Path) -> Path:
        """Downloads the file into `folder`, where the client also keeps notes of its own, and returns its path."""
        with _client(self.repository) as client:
            client.hf_hub_download(
                self.repository, self.path, repo_type=self.repo_type, revision=self.commit, local_dir=folder
            )
        return folder / self.path


def hub_url(name: str, repo_type: str, revision: str, path: str) -> str:
    from huggingface_hub import hf_hub_url

    return str(hf_hub_url(name, path, repo_type=repo_type, revision=revision, endpoint=hub_endpoint()))


def use_saved_login() -> None:
    """Exports the token that `hf auth login` saved, since `RemoteFile` reads only `HF_TOKEN`."""
    from huggingface_hub import get_token

    if token := get_token():
        os.environ["HF_TOKEN"] = token


def list_files(name: str, repo_type: str, revision: str | None) -> list[RemotePath]:
    """Returns a repository's files at one commit, so that a push during the transfer cannot mix two versions."""
    with _client(name) as client:
        info = client.repo_info(name, repo_type=repo_type, revision=revision, files_metadata=True)
    checksums = {file.rfilename: file.lfs and file.lfs.sha256 for file in info.siblings or ()}
    hub_file = partial(HubFile, repository=name, repo_type=repo_type, commit=info.sha)
    return [
        hub_file(path, hub_url(name, repo_type, info.sha, path), checksums[path])
        for path in sorted(checksums)
    ]


def list_folder(name: str, revision: str, folder: str) -> list[str]:
    """Returns the paths in one folder of a data set. It pages, for those with too many files for `list_files`."""
    with _client(name) as client:
        tree = client.list_repo_tree(name, folder, repo_type="dataset", revision=revision)
        return [entry.path for entry in tree]


@contextmanager
def _client(name: str) -> Iterator[Any]:
    from huggingface_hub import HfApi

    use_saved_login()
    with hub_errors(name):
        yield HfApi(hub_endpoint())


def resolve_commits(shards: Iterable[Shard], known: Mapping[str, str]) -> dict[str, str]:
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

    if copy := fetched.data_set(shard.location, shard.reading.revision):
        return str(copy["commit"])
    # If the hub is out of reach, reading the records will say so.
    with suppress(WorkloadError), hub_errors(shard.location):
        commit: str | None = HfApi().dataset_info(shard.location, revision=shard.reading.revision).sha
        return commit
    return None
