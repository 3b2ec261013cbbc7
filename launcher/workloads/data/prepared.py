"""Reads the DATASET artifact, which holds packed tokens, their tokenizer and a description.

dataset.json                          format, sequence_length, dtype, vocab_size, eos_token_id, shards
account.json                          what became of each record
tokenizer/                            for `AutoTokenizer.from_pretrained`
train/*.bin, validation/*.bin         little-endian token ids, document after document
"""

import bisect
import hashlib
import itertools
import json
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher.workloads.data.account import BROKEN, EMPTY, Account, Reason
from launcher.workloads.data.shards import SPLITS, Split
from launcher.workloads.stage_run import WorkloadError

DESCRIPTION = "dataset.json"
TOKENIZER = "tokenizer"
TYPE_CODES = {"uint16": "H", "uint32": "I"}
ACCOUNT = "account"

_SAMPLED_BYTES = 1 << 16


def is_prepared(location: str | Path) -> bool:
    """Says whether a `train_dir` is the output of data preparation, rather than raw data."""
    return Path(location, DESCRIPTION).is_file() and Path(location, TOKENIZER).is_dir()


def account_of_figures(figures: Mapping[str, int], place: str) -> Account:
    """Builds an account from a report's totals, for prepared data that has no account.json."""
    account = Account(trained=figures["train_documents"], held_out=figures["validation_documents"])
    for reason, name in ((EMPTY, "empty_documents"), (BROKEN, "broken_lines")):
        if count := figures.get(name):
            account.add_reason(Reason("dropped", reason, count, place, None))
    account.records = account.trained + account.held_out + account.count("dropped")
    return account


class PackedSequences:
    """Cuts token files, as one stream, into equal sequences: a map-style data set of `{"input_ids": [...]}`.

    Only the sequence asked for is read. The last tokens, too few for a sequence, are left out.
    """

    def __init__(self, files: Sequence[Path], dtype: str, sequence_length: int) -> None:
        self.sequence_length = sequence_length
        self._files = files
        self._code = TYPE_CODES[dtype]
        self._width = struct.calcsize(f"<{self._code}")
        self._starts = [0, *itertools.accumulate(file.stat().st_size for file in files)]

    @property
    def tokens(self) -> int:
        return self._starts[-1] // self._width

    def __len__(self) -> int:
        return self.tokens // self.sequence_length

    def __iter__(self) -> Iterator[dict[str, list[int]]]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> dict[str, list[int]]:
        size = self.sequence_length * self._width
        start = range(len(self))[index] * size
        number = bisect.bisect_right(self._starts, start) - 1
        offset, data = start - self._starts[number], b""
        while len(data) < size:
            with self._files[number].open("rb", buffering=0) as file:
                file.seek(offset)
                data += file.read(size - len(data))
            number, offset = number + 1, 0
        return {"input_ids": list(struct.unpack(f"<{self.sequence_length}{self._code}", data))}


class WeightedSequences(PackedSequences):
    """Mixes groups of sequences by weight. Small groups repeat, so that one pass sees all of every group."""

    def __init__(self, groups: Sequence[tuple[PackedSequences, float]]) -> None:
        self.sequence_length = groups[0][0].sequence_length
        total = max(len(group) / weight for group, weight in groups)
        self._groups = [group for group, _ in groups]
        self._firsts = [0, *itertools.accumulate(round(total * weight) for _, weight in groups)]

    @property
    def tokens(self) -> int:
        return self._firsts[-1] * self.sequence_length

    def __getitem__(self, index: int) -> dict[str, list[int]]:
        index = range(len(self))[index]
        number = bisect.bisect_right(self._firsts, index) - 1
        group = self._groups[number]
        return group[(index - self._firsts[number]) % len(group)]


@dataclass(frozen=True)
class PreparedDataset:
    folder: Path
    description: dict[str, Any]

    @classmethod
    def load(cls, folder: str | Path) -> "PreparedDataset":
        if not is_prepared(folder):
            raise WorkloadError(f"{folder} is not the output of data_preparation: it lacks {DESCRIPTION}.")
        description = json.loads(Path(folder, DESCRIPTION).read_text(encoding="utf-8"))
        if description.get("format") != 1:
            raise WorkloadError(f"{folder} is in a format that this release cannot read. Prepare it again.")
        return cls(Path(folder), description)

    @property
    def tokenizer_dir(self) -> Path:
        return self.folder / TOKENIZER

    @property
    def sequence_length(self) -> int:
        return int(self.description["sequence_length"])

    @property
    def vocab_size(self) -> int:
        return int(self.description["vocab_size"])

    def account(self) -> Account:
        """Returns the account of the preparation. Its identity also covers the token files and their weights."""
        parts = [Account.load(saved) for saved in self._written_by_nodes(ACCOUNT)]
        parts = parts or [
            account_of_figures(report, str(self.folder)) for report in self._written_by_nodes("report")
        ]
        files = (
            self.folder / side / f"{shard}.bin" for side in SPLITS for shard in self.description["shards"]
        )
        mixture = json.dumps(self.description.get("mixture"), sort_keys=True)
        return Account.total(parts, mixture, *(_sampled_digest(file) for file in files if file.is_file()))

    def _written_by_nodes(self, name: str) -> list[dict[str, Any]]:
        """Loads every node's file of this name. Nodes that share no disk write one each."""
        return [json.loads(file.read_bytes()) for file in sorted(self.folder.glob(f"{name}*.json"))]

    def split(self, name: Split, sequence_length: int | None = None) -> PackedSequences:
        """Returns a split's sequences. Any `sequence_length` works; by default it is the prepared one."""
        if name == "train" and (weights := self.weights()):
            groups = self._groups(sequence_length)
            return WeightedSequences([(groups[group], weight) for group, weight in weights.items()])
        return self._sequences(name, self.description["shards"], sequence_length)

    def weights(self) -> dict[str, float]:
        """Returns each language's share of the training sequences, if the data is a mixture."""
        if not (mixture := self.description.get("mixture")):
            return {}
        sizes = {name: group.tokens for name, group in self._groups(None).items()}
        weights = mixture["weights"] or {name: size ** mixture["exponent"] for name, size in sizes.items()}
        return {name: weight / sum(weights.values()) for name, weight in weights.items()}

    def _groups(self, length: int | None) -> dict[str, PackedSequences]:
        listed = self.description["mixture"]["groups"]
        groups = {name: self._sequences("train", shards, length) for name, shards in listed.items()}
        if short := [name for name, group in groups.items() if not len(group)]:
            raise WorkloadError(
                f"the text in {short[0]} does not fill one sequence. Take more, or leave it out."
            )
        return groups

    def _sequences(self, side: Split, shards: list[str], sequence_length: int | None) -> PackedSequences:
        files = [self.folder / side / f"{shard}.bin" for shard in shards]
        if missing := [file for file in files if not file.is_file()]:
            raise WorkloadError(
                f"{missing[0]} is missing ({len(missing)} in all). Run data_preparation again."
            )
        return PackedSequences(files, self.description["dtype"], sequence_length or self.sequence_length)


def _sampled_digest(path: Path) -> str:
    """Hashes only a file's size and both ends, since reading terabytes of tokens at each start would take hours."""
    size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(_SAMPLED_BYTES)
        file.seek(max(0, size - _SAMPLED_BYTES))
        return f"{size}:{hashlib.sha256(start + file.read()).hexdigest()}"
