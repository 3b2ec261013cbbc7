"""Tokenizes a stage's raw records once, into a folder that all ranks map and that later attempts reuse."""

import hashlib
import json
import os
import shutil
import sys
from collections import Counter, deque
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from launcher.agent.files import write_json
from launcher.agent.records import warn
from launcher.settings.builtin_data import PREFIX
from launcher.settings.data_source import is_hub_name
from launcher.settings.example_data import OWN_SYSTEM_TURNS
from launcher.workloads import models
from launcher.workloads.data.account import Account
from launcher.workloads.data.records import Records
from launcher.workloads.data.shards import SPLITS, Shard, Split
from launcher.workloads.stage_run import WorkloadError
from launcher.workloads.tokens.examples import Encoder
from launcher.workloads.tokens.labels import labels_of
from launcher.workloads.tokens.prompting import Prompting
from launcher.workloads.tokens.vocabulary import new_tokenizer
from launcher.workloads.training.data_record import ChangedDataError, DataRecord, TokenDigest
from launcher.workloads.training.example_file import ExampleFile
from launcher.workloads.training.starting_model import StartingModel


@dataclass(frozen=True)
class TokenCache:
    start: StartingModel
    folder: Path
    width: int
    given_tokenizer: Any | None
    """It is None if the stage trains its own."""

    @classmethod
    def of(cls, start: StartingModel, width: int, tokenizer: Any | None) -> "TokenCache":
        """Names the folder after all settings that shape the tokens, since a run can be resumed with others."""
        shaping = start.settings.model_dump_json(
            include={"data", "tokenizer", "revision", "architecture", "do_finetune"},
            exclude={"data": {"max_lost_share", "packing"}},
        )
        name = hashlib.sha256(f"{shaping} {start.source} {width}".encode()).hexdigest()[:12]
        return cls(start, start.session.run.folder / "tokens" / name, width, tokenizer)

    @property
    def _notes_file(self) -> Path:
        return self.folder / "notes.json"

    def notes(self) -> dict[str, Any]:
        """Returns the cache's notes, which are empty unless the folder is complete."""
        return dict(json.loads(self._notes_file.read_bytes())) if self._notes_file.exists() else {}

    def examples(self, side: Split) -> ExampleFile:
        return ExampleFile(self.folder / f"{side}.arrow")

    def tokenizer(self) -> Any:
        return self.given_tokenizer or models.load_tokenizer(self.folder / "tokenizer")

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

    def _fill(self, records: Records, record: DataRecord, stamps: list[object]) -> Account:
        start, account, digest = self.start, Account(), TokenDigest(self.width, record.today)
        if self.given_tokenizer is None:
            self._make_tokenizer(records, record.checkpoint)
        prompting = Prompting.of(self.tokenizer(), start.settings.data, now=record.today)
        labels = labels_of(records, start.settings.data, start.config)
        encoder, sizes = Encoder.of(start.settings, prompting, start.kind, self.width, labels), Counter[str]()
        entries = record.as_when_begun(records.entries(account), "example", prompting)
        with ExitStack() as stack:
            add = {s: stack.enter_context(ExampleFile.writing(self.folder / f"{s}.arrow")) for s in SPLITS}
            for entry, example in encoder.accounted(entries, account):
                add[entry.side](entry, example)
                digest.add(*example.values())
                if entry.side == "train":
                    sizes[entry.part] += 1
            if not prompting.used and sizes and (problem := start.settings.data.without_prompts()):
                raise WorkloadError(problem)
            if sizes and start.settings.data.system_prompt and not prompting.gave_system_prompt:
                warn(OWN_SYSTEM_TURNS)
            # Refused now, changed data leaves the tokens that the run began with in place.
            record.require_same(account, digest.saved())
            self._notes_file.unlink(missing_ok=True)
        notes = {"stamps": stamps, "account": account.saved(), "tokens": digest.saved(), "sizes": sizes}
        write_json(
            self._notes_file, notes | {"formats": sorted(prompting.used), "labels": labels and asdict(labels)}
        )
        return account

    def _make_tokenizer(self, records: Records, checkpoint: Path | None) -> None:
        folder, start = self.folder / "tokenizer", self.start
        shutil.rmtree(folder, ignore_errors=True)
        if checkpoint:
            models.load_tokenizer(checkpoint).save_pretrained(folder)
            return
        self._notes_file.unlink(missing_ok=True)
        new_tokenizer(records.train(), start.settings.data, start.config, folder)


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
