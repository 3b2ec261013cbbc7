"""Tokenizes a stage's raw records once, into a folder that all ranks map and that later attempts reuse."""

import shutil
from collections import Counter
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from launcher.agent.files import write_json
from launcher.agent.records import warn
from launcher.settings.example_data import OWN_SYSTEM_TURNS
from launcher.workloads import models
from launcher.workloads.data.account import Account
from launcher.workloads.data.records import Records
from launcher.workloads.data.shards import SPLITS, Split
from launcher.workloads.stage_run import WorkloadError
from launcher.workloads.tokens.all_cores import on_all_cores
from launcher.workloads.tokens.examples import Encoder
from launcher.workloads.tokens.labels import labels_of
from launcher.workloads.tokens.prompting import Prompting
from launcher.workloads.tokens.vocabulary import new_tokenizer
from launcher.workloads.training.data_record import DataRecord, TokenDigest
from launcher.workloads.training.example_file import ExampleFile
from launcher.workloads.training.starting_model import StartingModel
from launcher.workloads.training.stored_tokens import StoredTokens, folder_for


@dataclass(frozen=True)
class TokenCache(StoredTokens):
    @classmethod
    def of(cls, start: StartingModel, width: int, tokenizer: Any | None) -> "TokenCache":
        return cls(start, folder_for(start, width), width, tokenizer)

    def examples(self, side: Split) -> ExampleFile:
        return ExampleFile(self.folder / f"{side}.arrow")

    def tokenizer(self) -> Any:
        return self.given_tokenizer or models.load_tokenizer(self.folder / "tokenizer")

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
            for entry, example in encoder.joined(
                on_all_cores(encoder.in_arrays, entries, account, prompting)
            ):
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
