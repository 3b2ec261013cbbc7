"""Counts what became of each record that a stage read, and checks whether too many were lost.

account = Account()
for entry in records.entries(account):
    account.keep(entry)  # or `cut`, or `drop`
account.write_and_check(run.folder, LossLimit(records.max_lost_share, "data.max_lost_share"))
"""

import hashlib
import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from launcher.agent.files import write_json
from launcher.agent.records import DATA_FILE, warn
from launcher.settings.builtin_data import Record
from launcher.workloads.data.shards import Split
from launcher.workloads.stage_run import WorkloadError

Fate = Literal["cut", "dropped"]

BROKEN = "broken"
EMPTY = "empty"
EQUAL_SIDES = "equal sides"
TOO_LONG = "too long"
ALSO_TRAINED_ON = "validation record that is also trained on"
# A reason may quote a record, as an unknown role's does.
_MOST_REASONS = 20


@dataclass(frozen=True, slots=True)
class Entry:
    """Holds a record with its split, its file and its line."""

    record: Record
    side: Split
    file: str
    line: int
    is_from_validation_file: bool = False
    number: int = 0
    """Counts the file's records from 1."""
    part: str = ""
    """Names its data set in a mixture."""


@dataclass
class Reason:
    fate: Fate
    reason: str
    count: int
    file: str
    line: int | None
    """`file` and `line` locate the first such record."""

    def __str__(self) -> str:
        place = self.file if self.line is None else f"{self.file}, line {self.line}"
        return f"{self.count} {self.fate} ({self.reason}; the first is in {place})"


class Loss(NamedTuple):
    """Describes one record that is cut or dropped."""

    reason: Reason
    is_from_validation_file: bool
    needed_width: int | None


@dataclass(frozen=True)
class LossLimit:
    """Holds the share of records that may be lost, and the config keys that the error names."""

    share: float
    key: str
    width_key: str = ""
    widest: int | None = None
    """The model takes at most this many tokens."""


@dataclass
class Account:
    records: int = 0
    """Records are counted as they are read, so that one that is neither kept nor dropped is noticed."""
    trained: int = 0
    held_out: int = 0
    reasons: dict[tuple[Fate, str], Reason] = field(default_factory=dict)
    needed_widths: Counter[int] = field(default_factory=Counter)
    """Counts, for each context width, the lost records that need exactly that width."""
    validation_records: int = 0
    validation_lost: int = 0
    """These two count what validation files hold, which must not dilute a loss of training data."""
    _digest: Any = field(default_factory=hashlib.sha256)
    _identity: str = ""
    _held_back: list[Loss] | None = None

    def read(self, entry: Entry) -> None:
        self.records += 1
        self.validation_records += entry.is_from_validation_file
        if entry.record:
            self._digest.update(json.dumps([entry.side, entry.record], sort_keys=True, default=str).encode())

    def keep(self, entry: Entry) -> None:
        if entry.side == "train":
            self.trained += 1
        else:
            self.held_out += 1

    def cut(self, entry: Entry, needed_width: int) -> None:
        """Counts a record that is used, but truncated."""
        self.keep(entry)
        self._lose(entry, "cut", TOO_LONG, needed_width)

    def drop(self, entry: Entry, reason: str, needed_width: int | None = None) -> None:
        self._lose(entry, "dropped", reason, needed_width)

    @contextmanager
    def holding_back(self, losses: list[Loss]) -> Iterator[None]:
        """Within this block, losses go to the list instead. `add_outcomes` counts them when their turn has come."""
        self._held_back = losses
        try:
            yield
        finally:
            self._held_back = None

    def add_outcomes(self, trained: int, held_out: int, losses: Iterable[Loss]) -> None:
        """Counts what became of records that this account has read."""
        self.trained += trained
        self.held_out += held_out
        for found, is_from_validation_file, needed_width in losses:
            is_further = len(self.reasons) >= _MOST_REASONS and (found.fate, found.reason) not in self.reasons
            self.add_reason(replace(found, reason="further reasons") if is_further else found)
            self.validation_lost += is_from_validation_file
            if needed_width:
                self.needed_widths[needed_width] += 1

    def add_reason(self, found: Reason) -> None:
        known = self.reasons.setdefault((found.fate, found.reason), replace(found, count=0))
        known.count += found.count

    def count(self, fate: Fate) -> int:
        return sum(reason.count for reason in self.reasons.values() if reason.fate == fate)

    @property
    def lost(self) -> int:
        return self.count("cut") + self.count("dropped")

    @property
    def lost_share(self) -> float:
        """Returns the lost share of all records, or that of the training files if it is larger."""
        return max(lost / max(records, 1) for lost, records in self._losses())

    @property
    def identity(self) -> str:
        """Returns a digest of the records and their splits. File names, times and formats do not affect it."""
        return self._identity or str(self._digest.hexdigest())

    def refusal(self, limit: LossLimit) -> str | None:
        """Returns an error message with the ways to fix it, if more is lost than is allowed."""
        if self.lost_share <= limit.share:
            return None
        lost, records = max(self._losses(), key=lambda loss: loss[0] / max(loss[1], 1))
        what = "records" if records == self.records else "training records"
        accepting = f"{limit.key}={math.ceil(round(100 * self.lost_share, 9)) / 100:g}"
        return (
            f"{lost} of {records} {what} would be cut or dropped, and {limit.key} allows "
            f"{limit.share:g} of them: {self._listed()}. {self._advice(limit)}. "
            f"To accept the loss, set {accepting}."
        )

    def write_and_check(self, folder: Path, limit: LossLimit) -> None:
        """Writes the stage's data.json and then checks the losses, so that `status` can explain a refusal."""
        self.write(folder)
        self.check(limit)

    def check(self, limit: LossLimit) -> None:
        """Raises for a large loss, and warns of a small one."""
        if refusal := self.refusal(limit):
            raise WorkloadError(refusal)
        if self.lost:
            warn(f"of {self.records} records, {self._listed()}. {self._advice(limit)}.")

    def write(self, folder: Path, **more: object) -> None:
        write_json(folder / DATA_FILE, {**self.summary(), **more})

    def summary(self) -> dict[str, Any]:
        dropped = self.count("dropped")
        if self.trained + self.held_out + dropped != self.records:
            raise WorkloadError(
                f"{self.records} records were read, but {self.trained} trained on, {self.held_out} held out "
                f"and {dropped} dropped. This is a fault of the launcher; please report it."
            )
        return {
            "records": self.records,
            "trained": self.trained,
            "held_out": self.held_out,
            "dropped": dropped,
            "cut": self.count("cut"),
            "reasons": [asdict(reason) for reason in self.reasons.values()],
            "identity": self.identity,
        }

    def saved(self) -> dict[str, Any]:
        """Returns the JSON from which `load` restores the account."""
        return {
            **self.summary(),
            "needed_widths": sorted(self.needed_widths.items()),
            "validation_files": [self.validation_records, self.validation_lost],
        }

    @classmethod
    def load(cls, saved: Mapping[str, Any]) -> "Account":
        account = cls(saved["records"], saved["trained"], saved["held_out"], _identity=saved["identity"])
        for reason in saved["reasons"]:
            account.add_reason(Reason(**reason))
        account.needed_widths.update(dict(saved["needed_widths"]))
        account.validation_records, account.validation_lost = saved["validation_files"]
        return account

    @classmethod
    def total(cls, parts: Iterable["Account"], *identities: str) -> "Account":
        """Returns the sum of the parts. `identities` are digests of other content that the sum depends on."""
        whole = cls()
        whole._digest.update(" ".join(identities).encode())
        for part in parts:
            whole.records += part.records
            whole.trained += part.trained
            whole.held_out += part.held_out
            whole.validation_records += part.validation_records
            whole.validation_lost += part.validation_lost
            whole.needed_widths += part.needed_widths
            whole._digest.update(part.identity.encode())
            for reason in part.reasons.values():
                whole.add_reason(reason)
        return whole

    def _lose(self, entry: Entry, fate: Fate, reason: str, needed_width: int | None) -> None:
        loss = Loss(
            Reason(fate, reason, 1, entry.file, entry.line), entry.is_from_validation_file, needed_width
        )
        if self._held_back is None:
            self.add_outcomes(0, 0, [loss])
        else:
            self._held_back.append(loss)

    def _losses(self) -> list[tuple[int, int]]:
        in_training = self.lost - self.validation_lost, self.records - self.validation_records
        return [(self.lost, self.records), in_training]

    def _listed(self) -> str:
        return ", ".join(map(str, self.reasons.values()))

    def _advice(self, limit: LossLimit) -> str:
        if [reason for _, reason in self.reasons] == [ALSO_TRAINED_ON] and not self.held_out:
            return "val_dir holds only records of train_dir. Name other records, or use val_share"
        if not self.needed_widths:
            return "Mend or remove those records"
        longest, widest, key = max(self.needed_widths), limit.widest, limit.width_key
        enough = self._enough_width(limit)
        if widest is None or longest <= widest:
            cure = f"{key}={longest} would fit every record"
            return f"{cure}, and {enough} would fit enough" if enough and enough < longest else cure
        cure = f"The longest record needs a width of {longest}, but the model takes at most {widest} tokens"
        if enough and enough <= widest:
            return f"{cure}. {key}={enough} would fit enough"
        return f"{cure}. Shorten the records, or choose a model with a longer context"

    def _enough_width(self, limit: LossLimit) -> int | None:
        """Returns the least width at which the loss would be allowed, or None if it already is."""
        if self.lost_share <= limit.share:
            return None
        lost, records = self.lost, (self.records - self.validation_records) or self.records
        for width, count in sorted(self.needed_widths.items()):
            lost -= count
            if lost / records <= limit.share:
                return width
        return None


def checkpoint_account(checkpoint: Path) -> dict[str, Any]:
    """Returns the account of the data that a checkpoint was trained on, which is empty if it has none."""
    file = checkpoint / DATA_FILE
    return dict(json.loads(file.read_bytes())) if file.exists() else {}


def changed_data_message(checkpoint: Path | None, recorded: Mapping[str, Any], account: Account) -> str:
    """Returns the error message for data that differs from what was `recorded`."""
    then, now = recorded["records"], account.records
    if then == now:
        difference = f"it still has {now} records, but not the same ones, or not the same held out"
    else:
        difference = f"it had {then} records, and now has {now}"
    return (
        f"the data has changed since {checkpoint} was trained on it: {difference}. Going on would repeat some "
        "records, miss others, or validate on trained ones. Put the data and the keys of model.data back, "
        "or launch a new run."
    )


def other_tokens_message(checkpoint: Path | None, what: str, model_key: str) -> str:
    return (
        f"{what} would now give other tokens than those that {checkpoint} was trained on, and the run has not "
        f"kept its own. To go on from its weights, launch a new run with {model_key}={checkpoint}."
    )
