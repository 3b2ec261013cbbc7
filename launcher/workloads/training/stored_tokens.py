"""Decides whether the tokens in a stage's folder still serve, so that its records are tokenized only once."""

import hashlib
import json
import os
import sys
from abc import ABC, abstractmethod
from collections import deque
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher.agent.records import warn
from launcher.settings.builtin_data import PREFIX
from launcher.settings.data_source import is_hub_name
from launcher.workloads.data.account import Account
from launcher.workloads.data.records import Records
from launcher.workloads.data.shards import Shard
from launcher.workloads.stage_run import WorkloadError
from launcher.workloads.training.data_record import ChangedDataError, DataRecord
from launcher.workloads.training.starting_model import StartingModel


def folder_for(start: StartingModel, *more: object) -> Path:
    """Names the folder after all settings that shape the tokens, since a run can be resumed with others."""
    shaping = start.settings.model_dump_json(
        include={"data", "tokenizer", "revision", "architecture", "do_finetune"},
        exclude={"data": {"max_lost_share", "packing"}},
    )
    name = hashlib.sha256(" ".join(map(str, (shaping, start.source, *more))).encode()).hexdigest()[:12]
    return start.session.run.folder / "tokens" / name


@dataclass(frozen=True)
class StoredTokens(ABC):
    start: StartingModel
    folder: Path
    width: int
    given_tokenizer: Any | None
    """It is None if the stage trains its own."""

    @abstractmethod
    def _fill(self, records: Records, record: DataRecord, stamps: list[object]) -> Account:
        """Writes the tokens, and then the notes, which have at least `stamps`, `account` and `tokens`."""

    @property
    def _notes_file(self) -> Path:
        return self.folder / "notes.json"

    def notes(self) -> dict[str, Any]:
        """Returns the cache's notes, which are empty unless the folder is complete."""
        return dict(json.loads(self._notes_file.read_bytes())) if self._notes_file.exists() else {}

    def refresh(self, records: Records, record: DataRecord) -> Account:
        """Tokenizes the records, unless it is sure that they are the ones whose tokens are here."""
        stamps: list[object] = [_stamp(shard, record) for shard in records.shards]
        notes = self.notes()
        is_trained_on = bool(notes) and notes["tokens"] == record.trained_on.get("tokens")
        if self.given_tokenizer is not None and not record.checkpoint:
            stamps.append([len(self.given_tokenizer), self.given_tokenizer.chat_template])
        is_fresh = None not in stamps and notes.get("stamps", [])[: len(stamps)] == stamps
        if is_fresh and (is_trained_on or not record.checkpoint):
            return Account.load(notes["account"])
        try:
            if is_trained_on and _identity(records) == notes["account"]["identity"]:
                return Account.load(notes["account"])
            return self._fill(records, record, stamps)
        except WorkloadError as error:
            if (
                None not in stamps
                or not is_trained_on
                or isinstance(error, ChangedDataError)
                or not self.notes()
            ):
                raise
            # A signed address expires, and the run should not end with it.
            warn(f"going on with the tokens that the checkpoint was trained on, since {error}")
            return Account.load(notes["account"])


def _identity(records: Records) -> str:
    account = Account()
    deque(records.entries(account), maxlen=0)
    return account.identity


def _stamp(shard: Shard, record: DataRecord) -> list[object] | None:
    """Returns what is sure to change when the shard's records do, or None if only reading them can tell."""
    if shard.location.startswith(PREFIX):
        return [str(shard), sys.version]
    if is_hub_name(shard.location):
        is_pinned = shard.reading.revision in record.commits.values()
        return [str(shard), shard.split, shard.reading.revision] if is_pinned else None
    if not os.path.isfile(shard.location):
        return None
    # The time of the last change to the inode moves even when a copy restores the file's own time.
    stat = os.stat(shard.location)
    return [str(shard), shard.split, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
