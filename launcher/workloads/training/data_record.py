"""Keeps a training stage's data.json. Each checkpoint holds a copy, which a later attempt's data must match."""

import hashlib
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date, datetime
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from launcher.agent import checkpoints
from launcher.agent.records import warn
from launcher.settings.model_source import MODEL_KEY
from launcher.workloads.data import hub
from launcher.workloads.data.account import (
    Account,
    Entry,
    LossLimit,
    changed_data_message,
    checkpoint_account,
    other_tokens_message,
)
from launcher.workloads.data.prepared import is_prepared
from launcher.workloads.data.records import Records
from launcher.workloads.data.stored_splits import require_same_files
from launcher.workloads.stage_run import WorkloadError
from launcher.workloads.tokens.prompting import Prompting
from launcher.workloads.training import earlier_tokens
from launcher.workloads.training.rollbacks import less_skipped, read_rollbacks
from launcher.workloads.training.starting_model import StartingModel
from launcher.workloads.training.width import widest


class ChangedDataError(WorkloadError):
    """The records are not those that the checkpoint was trained on."""


class TokenDigest:
    """Hashes a stage's tokens, so that a resumed run knows whether the same records still give the same ones."""

    def __init__(self, width: int, today: datetime) -> None:
        self._known = {"width": width, "date": today.date().isoformat()}
        self._digest = hashlib.sha256()

    def add(self, *rows: Sequence[float]) -> None:
        for row in rows:
            self._digest.update(array("d", [len(row)]))
            self._digest.update(np.asarray(row, np.float64).data)

    def saved(self) -> dict[str, Any]:
        return {**self._known, "digest": self._digest.hexdigest()[:16]}


@dataclass
class DataRecord:
    start: StartingModel
    checkpoint: Path | None
    """This attempt resumes from it."""
    trained_on: dict[str, Any]
    """Holds the checkpoint's data.json. A checkpoint of an early release has none."""
    commits: dict[str, str] = field(default_factory=dict)
    settled_earlier: list[Account] = field(default_factory=list)
    """These are the accounts of prepared data, whose losses their own stage has accepted."""

    @classmethod
    def of(cls, start: StartingModel) -> "DataRecord":
        # On Trainium and in PPO's makers, the process that reads the data is not one that resumes.
        whole = checkpoints.complete(start.session.run.checkpoint_dir)
        checkpoint = start.session.resume_from or (whole[-1] if whole else None)
        return cls(start, checkpoint, checkpoint_account(checkpoint) if checkpoint else {})

    @property
    def has_no_digest(self) -> bool:
        """Returns whether the run began with a release that kept no digest of its tokens."""
        return self.checkpoint is not None and "tokens" not in self.trained_on

    @cached_property
    def today(self) -> datetime:
        """Returns the day on which the run began, which some chat templates write."""
        return datetime.fromisoformat(
            self.trained_on.get("tokens", {}).get("date") or date.today().isoformat()
        )

    def as_when_begun(self, entries: Iterable[Entry], shape: str, prompting: Prompting) -> Iterator[Entry]:
        """Yields the entries, and refuses one that a run without a digest got other tokens for."""
        for entry in entries:
            if self.has_no_digest and earlier_tokens.would_differ(entry.record, shape, prompting):
                raise WorkloadError(self._other_tokens(f"{entry.file}, line {entry.line}"))
            yield entry

    def require_same(self, account: Account, tokens: Mapping[str, Any]) -> None:
        """Refuses records or tokens other than the checkpoint's. Another width may cut them otherwise."""
        whole, then = self._whole(account), self.trained_on.get("tokens", {})
        if self.trained_on and self.trained_on["identity"] != whole.identity:
            raise ChangedDataError(changed_data_message(self.checkpoint, self.trained_on, whole))
        if then.get("width") == tokens.get("width") and then.get("digest") != tokens.get("digest"):
            raise WorkloadError(self._other_tokens("the same data"))

    def _other_tokens(self, what: str) -> str:
        return other_tokens_message(self.checkpoint, what, self.start.session.run.key(MODEL_KEY))

    def _whole(self, account: Account) -> Account:
        return Account.total([*self.settled_earlier, account]) if self.settled_earlier else account

    def resolve(self, records: Records) -> dict[str, str]:
        """Returns the commits to read from the hub: the checkpoint's, else the newest."""
        return hub.resolve_commits(records.shards, self.trained_on.get("commits", {}))

    def pin(self, records: Records, resolved: dict[str, str]) -> Records:
        """Returns the records to read, at the `resolved` commits."""
        if self.checkpoint and not self.trained_on:
            self._require_same_files()
        self.commits = resolved
        return replace(records, shards=hub.pinned(records.shards, resolved))

    def _require_same_files(self) -> None:
        source, earlier = self.start.settings.data, self.start.session.run.input("data")
        location = source.train_dir or earlier or (source.fallback.path if source.fallback else None)
        for place, split in ((location, "train"), (source.val_dir, "validation")):
            if place and not is_prepared(place):
                require_same_files(str(place), split)

    def settle(
        self, account: Account, share: float, tokens: Mapping[str, Any], *, validates: bool = True
    ) -> None:
        """Writes data.json, and refuses changed data or a loss above `share`. One rank of each disk calls it."""
        start, whole = self.start, self._whole(account)
        more: dict[str, object] = {"tokens": tokens, **({"commits": self.commits} if self.commits else {})}
        self.require_same(account, tokens)
        accepted = self.trained_on.get("accepted_lost_share", 0)
        if self.checkpoint and not self.trained_on:
            accepted = account.lost_share
            warn(f"{self.checkpoint} does not record its data, so a change since then cannot be noticed.")
        if accepted > share:
            # The run began before there was a limit, and must be able to end.
            share = more["accepted_lost_share"] = accepted
        key, width_key = map(start.session.run.key, ("model.data.max_lost_share", "model.max_context_width"))
        folder = start.session.run.folder
        whole.write(folder, **more, **less_skipped(whole, read_rollbacks(folder)))
        account.check(LossLimit(share, key, width_key, widest(start.settings, start.config)))
        if whole.held_out and not validates:
            warn(
                f"this trainer has no validation, so the data's {whole.held_out} validation records are only "
                "held out. A later evaluation stage can score them."
            )
