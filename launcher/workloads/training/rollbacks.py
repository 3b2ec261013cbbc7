"""Keeps `rollbacks.json`: what each rollback has skipped, as positions in the stream and as records."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from launcher.agent.files import read_json, write_json
from launcher.agent.records import ROLLBACKS_FILE
from launcher.workloads.data.account import Account, Reason
from launcher.workloads.training.data_order import Origin, spans_of

_REASON = "skipped after the training diverged"
_MOST_NAMED = 8


@dataclass(frozen=True)
class Rollback:
    round: int
    """This counts how often `resume` had started the stage anew."""
    back_to: int
    first_step: int
    steps: int
    """The batches of this many steps are skipped, from `first_step` on."""
    positions: list[tuple[int, int]]
    """Each pair is the start and the end of a range in the stream."""
    records: dict[str, list[int]]
    """Maps each file to the numbers of its records."""
    sequences: list[int]
    """These examples, counted from 1, have no record of their own, as those of prepared data."""
    first_line: tuple[str, int] | None

    @property
    def named(self) -> str:
        parts = [f"{_listed('record', numbers)} of {file}" for file, numbers in self.records.items()]
        if self.sequences:
            parts.append(f"{_listed('sequence', self.sequences)} of the tokenized data")
        more = f", and records of {len(parts) - 2} more files" if len(parts) > 3 else ""
        return "; ".join(parts[:2] if more else parts) + more


def located(origins: Iterable[Origin]) -> tuple[dict[str, list[int]], list[int], tuple[str, int] | None]:
    """Returns a rollback's `records`, `sequences` and `first_line`."""
    ordered, files = sorted(set(origins)), defaultdict[str, list[int]](list)
    for origin in ordered:
        files[origin.file].append(origin.number)
    sequences = files.pop("", [])
    return dict(files), sequences, next(((one.file, one.line) for one in ordered if one.file), None)


def _listed(noun: str, numbers: Sequence[int]) -> str:
    spans = spans_of(numbers)
    shown = ", ".join(str(a) if b == a + 1 else f"{a}-{b - 1}" for a, b in spans[:_MOST_NAMED])
    more = sum(b - a for a, b in spans[_MOST_NAMED:])
    return f"{noun}{'s' if len(numbers) > 1 else ''} {shown}{f' and {more:,} more' if more else ''}"


def read_rollbacks(folder: Path) -> list[Rollback]:
    return [Rollback(**one) for one in read_json(folder / ROLLBACKS_FILE).get("rollbacks", ())]


def write_rollbacks(folder: Path, rollbacks: Sequence[Rollback]) -> None:
    if rollbacks:
        write_json(folder / ROLLBACKS_FILE, {"rollbacks": list(map(asdict, rollbacks))})
    else:
        (folder / ROLLBACKS_FILE).unlink(missing_ok=True)


def less_skipped(account: Account, rollbacks: Sequence[Rollback]) -> dict[str, object]:
    """Returns the keys of data.json with the skipped records as dropped ones. Sequences change no count."""
    records = {(file, number) for one in rollbacks for file, own in one.records.items() for number in own}
    reasons = [asdict(reason) for reason in account.reasons.values()]
    if first := next((one.first_line for one in rollbacks if one.first_line), None):
        reasons.append(asdict(Reason("dropped", _REASON, len(records), *first)))
    if sequences := {number for one in rollbacks for number in one.sequences}:
        found = {"count": len(sequences), "file": f"sequence {min(sequences)}", "line": None}
        reasons.append({"fate": "skipped", "reason": f"sequences {_REASON}", **found})
    dropped = account.count("dropped") + len(records)
    return {"trained": account.trained - len(records), "dropped": dropped, "reasons": reasons}
