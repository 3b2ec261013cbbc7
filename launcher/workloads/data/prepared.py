"""The DATASET artifact: packed tokens, their tokenizer and a description.

dataset.json                          format, sequence_length, dtype, vocab_size, eos_token_id, shards
tokenizer/                            for `AutoTokenizer.from_pretrained`
train/*.bin, validation/*.bin         little-endian token ids, document after document
"""

import bisect
import itertools
import json
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher.workloads.data.shards import Split
from launcher.workloads.data.tokenizer import train_tokenizer
from launcher.workloads.stage_run import WorkloadError

__all__ = ["DESCRIPTION", "PackedSequences", "PreparedDataset", "is_prepared", "train_tokenizer"]

DESCRIPTION = "dataset.json"
TOKENIZER = "tokenizer"


def is_prepared(location: str | Path) -> bool:
    """Whether a `train_dir` is the output of data preparation, rather than raw data."""
    return Path(location, DESCRIPTION).is_file() and Path(location, TOKENIZER).is_dir()


class PackedSequences:
    """Token files as one stream, cut into equal sequences: a map-style data set of `{"input_ids": [...]}`.

    Only the sequence asked for is read. The last tokens, too few for a sequence, are left out.
    """

    def __init__(self, files: Sequence[Path], dtype: str, sequence_length: int) -> None:
        self.sequence_length = sequence_length
        self._files = files
        self._code, self._width = {"uint16": ("H", 2), "uint32": ("I", 4)}[dtype]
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

    def split(self, name: Split, sequence_length: int | None = None) -> PackedSequences:
        """`train` or `validation`. Any `sequence_length` works; by default it is the prepared one."""
        files = [self.folder / name / f"{shard}.bin" for shard in self.description["shards"]]
        if missing := [file for file in files if not file.is_file()]:
            raise WorkloadError(
                f"{missing[0]} is missing ({len(missing)} in all). Run data_preparation again."
            )
        return PackedSequences(files, self.description["dtype"], sequence_length or self.sequence_length)
