"""Lists and downloads files on the Hugging Face hub."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from launcher.workloads.data.shards import hub_errors
from launcher.workloads.data.transfer import hub_endpoint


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
