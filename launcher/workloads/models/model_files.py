"""Finds the files of a model or an adapter, in a folder or on the hub, and explains why they cannot be read."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from transformers.utils import cached_file

from launcher.agent.fetched import commit_note
from launcher.agent.files import write_atomically
from launcher.workloads import transformers_internals
from launcher.workloads.data import hub_client
from launcher.workloads.models import bottleneck, provenance
from launcher.workloads.models.provenance import Provenance
from launcher.workloads.stage_run import WorkloadError

PEFT_CONFIG_FILE = "adapter_config.json"
OWN_BASE = "base"
"""Names the folder within an adapter's that holds its base, if that was merged for it."""


@dataclass(frozen=True)
class AdapterFiles:
    folder: Path
    base_model: str
    is_bottleneck: bool
    revision: str | None = None
    """This is the base model's revision."""
    task: str | None = None


def folder_of(source: str | Path, revision: str | None = None) -> Path:
    """Returns the folder itself, or the one in the hub's cache, whose name is the commit."""
    if os.path.isdir(source):
        return Path(source)
    with explain_load_errors(source):
        found = _hub_file(source, PEFT_CONFIG_FILE, revision)
        return (found or Path(cached_file(str(source), "config.json", revision=revision))).parent


def _hub_file(source: str | Path, name: str, revision: str | None) -> Path | None:
    with explain_load_errors(source):
        return transformers_internals.optional_hub_file(str(source), name, revision)


def optional_file(source: str | Path, name: str, revision: str | None = None) -> Path | None:
    if not os.path.isdir(source):
        return _hub_file(source, name, revision)
    return file if (file := Path(source, name).absolute()).exists() else None


def provenance_of(source: str | Path, revision: str | None = None) -> Provenance | None:
    """Returns what a folder or a hub model says of itself, not yet verified."""
    if os.path.isdir(source):
        return Provenance.read(Path(source))
    found = _hub_file(source, provenance.FILE, revision)
    return Provenance.read(found.parent) if found else None


def find_adapter(source: str | Path, revision: str | None = None) -> AdapterFiles | None:
    """Returns the files of `source` if it is an adapter, and None if it is a whole model."""
    folder = Path(source)
    if not folder.is_dir():
        if (found := _hub_file(source, PEFT_CONFIG_FILE, revision)) is None:
            return None
        folder = found.parent
    for name in (PEFT_CONFIG_FILE, bottleneck.CONFIG_FILE):
        if (folder / name).exists():
            saved = json.loads((folder / name).read_text(encoding="utf-8"))
            base, is_bottleneck = saved["base_model_name_or_path"], name == bottleneck.CONFIG_FILE
            return AdapterFiles(folder, base, is_bottleneck, saved.get("revision"), saved.get("task_type"))
    return None


@contextmanager
def explain_load_errors(source: str | Path) -> Iterator[None]:
    if os.path.isabs(source) and not os.path.isdir(source):
        raise WorkloadError(
            f"the model folder {source} does not exist on this node. Check the path and mounts."
        )
    if not os.path.isdir(source):
        hub_client.install()
    try:
        yield
    except (OSError, ValueError) as error:
        reason = " ".join(str(error).split())
        if "gated" in reason.lower():
            cure = (
                f"It is a gated model: accept its terms at https://huggingface.co/{source} and set HF_TOKEN."
            )
        elif "trust_remote_code" in reason:
            cure = "It brings its own code; set trust_remote_code=true if you trust that code."
        elif os.path.isdir(source):
            cure = "The folder needs config.json, the weights and the tokenizer's files."
        else:
            cure = (
                "Check the name, set HF_TOKEN if it is private, or give a folder if the node is offline. "
                "For a mirror of the hub, set HF_ENDPOINT."
            )
        raise WorkloadError(f"cannot load the model {source}: {reason} {cure}") from error


def pinned_commit(run_dir: Path, source: str, revision: str | None) -> str | None:
    """Resolves a hub model's branch or tag to a commit, once for a whole run. A local folder has none."""
    if os.path.isabs(source):
        return None
    note = commit_note(run_dir, source, revision)
    if note.exists():
        return note.read_text(encoding="utf-8").strip()
    commit = folder_of(source, revision).name
    with suppress(OSError):  # A stage may see the run's folder read-only.
        note.parent.mkdir(exist_ok=True)
        write_atomically(note, commit + "\n")
    return commit
