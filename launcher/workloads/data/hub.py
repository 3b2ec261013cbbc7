"""Lists and addresses files on the Hugging Face hub."""

import os
from dataclasses import dataclass
from urllib.parse import quote

from launcher.workloads.data.shards import hub_errors
from launcher.workloads.data.transfer import hub_endpoint


@dataclass(frozen=True)
class RemotePath:
    path: str
    url: str
    sha256: str | None = None


def hub_url(name: str, repo_type: str, revision: str, path: str) -> str:
    prefix = "" if repo_type == "model" else f"{repo_type}s/"
    return f"{hub_endpoint()}/{prefix}{name}/resolve/{quote(revision, safe='')}/{quote(path)}"


def use_saved_login() -> None:
    """Transfers read `HF_TOKEN`; `hf auth login` leaves its token in a file instead."""
    from huggingface_hub import get_token

    if token := get_token():
        os.environ["HF_TOKEN"] = token


def list_files(name: str, repo_type: str, revision: str | None) -> list[RemotePath]:
    """Addressed by commit, so that a push during the transfer cannot mix two versions."""
    from huggingface_hub import HfApi

    use_saved_login()
    with hub_errors(name):
        info = HfApi(hub_endpoint()).repo_info(
            name, repo_type=repo_type, revision=revision, files_metadata=True
        )
    return [
        RemotePath(
            file.rfilename, hub_url(name, repo_type, info.sha, file.rfilename), file.lfs and file.lfs.sha256
        )
        for file in sorted(info.siblings or (), key=lambda file: file.rfilename)
    ]


def list_folder(name: str, revision: str, folder: str) -> list[str]:
    """The paths in one folder of a data set. Paged, for those with too many files for `list_files`."""
    from huggingface_hub import HfApi

    use_saved_login()
    with hub_errors(name):
        tree = HfApi(hub_endpoint()).list_repo_tree(name, folder, repo_type="dataset", revision=revision)
        return [entry.path for entry in tree]
