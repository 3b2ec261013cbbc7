"""Fills the hub's cache with what runs will read, so that their jobs wait for no download and need no network.

python -m launcher.bootstrap.prefetch [--doubt-access] RUN_FOLDER...

It needs Python 3.9, and installs the hub's library if that is missing. Exit status 2 means that a job would fail too.
"""

from __future__ import annotations

import errno
import fnmatch
import glob
import importlib.util
import json
import os
import shutil
import sys
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from launcher.agent import fetched, requirements
from launcher.agent.files import read_json, write_atomically, write_json

FILE = "prefetch.json"
"""This file in the run's folder lists under `hub` each `name`, `revision` and `part`: weights, tokenizer or data."""
REFUSED = 2
DOUBT_ACCESS = "--doubt-access"
"""With this flag a denial is no refusal, since the jobs may have a token that this process lacks."""

_MOST_DATA_BYTES = 20 << 30
_MOST_DATA_FILES = 5000
_SECONDS = 10
_SMALL = (
    "*.json",
    "*.txt",
    "*.model",
    "*.jinja",
    "*.py",
    "*.tiktoken",
    "*.spm",
    "*.codes",
    "*vocab*",
    "README.md",
)
_WEIGHTS = (
    ("adapter_model.safetensors", "bottleneck*.safetensors"),
    ("model.safetensors",),
    ("model.safetensors.index.json",),
    ("adapter_model.bin",),
    ("pytorch_model.bin",),
    ("pytorch_model.bin.index.json",),
)
"""A model may have its weights in several forms. transformers loads the first of these that it finds."""


class RefusalError(Exception):
    pass


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


@cache
def _listing(name: str, kind: str, revision: str | None) -> tuple[str, Mapping[str, int] | None]:
    """Returns the commit and each file's size. A data set that is too large has no sizes."""
    from huggingface_hub import HfApi

    api, sizes, total = HfApi(), {}, 0
    commit = api.repo_info(name, repo_type=kind, revision=revision, timeout=_SECONDS, expand=["sha"]).sha
    for entry in api.list_repo_tree(name, repo_type=kind, revision=commit, recursive=True):
        if hasattr(entry, "size"):
            sizes[entry.path] = entry.size
            total += entry.size
        if kind == "dataset" and (total > _MOST_DATA_BYTES or len(sizes) > _MOST_DATA_FILES):
            return commit, None
    return commit, sizes


@cache
def _download(name: str, kind: str, revision: str | None, files: tuple[str, ...]) -> Path:
    from huggingface_hub import constants, snapshot_download, try_to_load_from_cache

    commit, sizes = _listing(name, kind, revision)
    lacking = [f for f in files if not isinstance(try_to_load_from_cache(name, f, None, commit, kind), str)]
    needed, cache_dir = sum((sizes or {})[file] for file in lacking), constants.HF_HUB_CACHE
    os.makedirs(cache_dir, exist_ok=True)
    if needed > (free := shutil.disk_usage(cache_dir).free):
        raise OSError(errno.ENOSPC, f"it needs {needed >> 20:,} MiB, and {free >> 20:,} are free")
    if needed >> 20:
        _say(f"Fetching {needed >> 20:,} MiB of {name} to {cache_dir}.")
    # By its branch's name, so that a job with no network can still look that up.
    patterns = [glob.escape(file) for file in files]
    return Path(snapshot_download(name, repo_type=kind, revision=revision, allow_patterns=patterns))


def _matching(names: Iterable[str], patterns: Iterable[str]) -> tuple[str, ...]:
    own = [name for name in names if "/" not in name or name.startswith("additional_chat_templates/")]
    return tuple(sorted({name for pattern in patterns for name in fnmatch.filter(own, pattern)}))


def _fetch_small_files(name: str, revision: str | None) -> Path:
    return _download(name, "model", revision, _matching(_listing(name, "model", revision)[1] or (), _SMALL))


def _fetch_model(run_dir: Path, name: str, revision: str | None, with_weights: bool) -> None:
    folder, note = _fetch_small_files(name, revision), fetched.commit_note(run_dir, name, revision)
    if note.exists():
        folder = _fetch_small_files(name, note.read_text(encoding="utf-8").strip())
    commit = folder.name
    if with_weights:
        names = _listing(name, "model", commit)[1] or ()
        weights = next(filter(None, (_matching(names, form) for form in _WEIGHTS)), ())
        if weights and weights[0].endswith(".json"):
            weights = tuple(
                sorted(set(json.loads((folder / weights[0]).read_bytes())["weight_map"].values()))
            )
        if weights:
            _download(name, "model", commit, weights)
        adapter = read_json(folder / "adapter_config.json") or read_json(folder / "bottleneck_config.json")
        if (base := adapter.get("base_model_name_or_path")) and not os.path.isabs(base) and base != name:
            _fetch_model(run_dir, base, adapter.get("revision"), with_weights)
    write_atomically(note, commit + "\n", parents=True)


def _fetch_data(name: str, revision: str | None) -> dict[str, Any] | None:
    commit, sizes = _listing(name, "dataset", revision)
    if sizes is None:
        _say(
            f"{name} is too large to fetch whole, so the job streams it. A `download` stage can fetch a part."
        )
        return None
    folder = _download(name, "dataset", commit, tuple(sizes))
    return {"commit": commit, "folder": str(folder), "files": list(sizes)}


def _fetch_for(run_dir: Path, doubts_access: bool) -> None:
    wanted, data_sets = read_json(run_dir / FILE), read_json(run_dir / fetched.FILE).get("datasets", {})
    for item in wanted["hub"]:
        name, revision, key = item["name"], item["revision"], fetched.key_of(item["name"], item["revision"])
        try:
            if item["part"] != "data":
                _fetch_model(run_dir, name, revision, item["part"] == "weights")
            elif entry := _fetch_data(name, data_sets.get(key, {}).get("commit") or revision):
                data_sets[key] = entry
        except Exception as error:  # The hub's library raises many types.
            if refusal := _refusal(item, error, doubts_access or wanted["doubts_access"]):
                raise RefusalError(refusal) from None
            _say(
                f"warning: {name} was not fetched, so the job will try: {' '.join(str(error).split())[:300]}"
            )
    write_json(run_dir / fetched.FILE, {"datasets": data_sets})


def _is_cached(item: Mapping[str, Any]) -> bool:
    """Returns whether a job can make do with what the cache has of a model."""
    from huggingface_hub import try_to_load_from_cache

    config = item["part"] != "data" and try_to_load_from_cache(
        item["name"], "config.json", revision=item["revision"]
    )
    if not isinstance(config, str):
        return False
    weights = _matching(os.listdir(os.path.dirname(config)), ("*.safetensors", "*.bin"))
    return item["part"] == "tokenizer" or bool(weights)


def _refusal(item: Mapping[str, Any], error: BaseException, doubts_access: bool) -> str | None:
    """Returns the message for an error that the job would meet too."""
    from huggingface_hub import constants, errors

    name, page = (
        item["name"],
        f"{constants.ENDPOINT}/{'datasets/' if item['part'] == 'data' else ''}{item['name']}",
    )
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
        return (
            f"{constants.HF_HUB_CACHE} has no room for {name}: {getattr(error, 'strerror', '')}. "
            "Set env_vars.HF_HOME to a folder on a larger disk that the nodes share"
        )
    if _is_cached(item):
        return None
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{name} has no revision {item['revision']}. Check it at {page}"
    if isinstance(error, errors.GatedRepoError) and not doubts_access:
        return f"{name} is gated, and the token has no access yet. Accept its terms at {page}, and export HF_TOKEN"
    if (
        getattr(getattr(error, "response", None), "status_code", None) in (401, 403, 404)
        and not doubts_access
    ):
        return f"{name} is no path, and the hub does not serve it. Check the name; if it is private, export HF_TOKEN"
    return None


def main(arguments: list[str]) -> int:
    run_dirs = [Path(word) for word in arguments if word != DOUBT_ACCESS]
    if os.environ.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE"):
        return 0
    os.environ.update(HF_HUB_DISABLE_PROGRESS_BARS="1", HF_HUB_VERBOSITY="error")
    try:
        if not importlib.util.find_spec("huggingface_hub"):
            sys.path.insert(0, str(requirements.install_once(["huggingface_hub"], run_dirs[0].parent)))
        for run_dir in run_dirs:
            _fetch_for(run_dir, DOUBT_ACCESS in arguments)
    except requirements.InstallError as error:
        _say(f"warning: nothing was fetched, since the hub's library cannot be installed here: {error}.")
    except RefusalError as error:
        print(error)
        return REFUSED
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
