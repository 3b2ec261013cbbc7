"""Turns a location into shards: the files, or parts of a hub data set, that can be read apart."""

import glob
import io
import lzma
import os
import re
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

from launcher.stages.data_source import Reading, is_hub_name
from launcher.workloads.data import formats
from launcher.workloads.data.builtin import BUILTINS, PREFIX
from launcher.workloads.stage_run import WorkloadError

Split = Literal["train", "validation"]
SPLITS: tuple[Split, ...] = ("train", "validation")

_FORMATS = "Use .jsonl, .json, .csv, .tsv, .parquet, .txt or .md, plain or as .gz, .zst, .bz2 or .xz"
_NOT_DATA = re.compile(r"(readme|licen[sc]e|notice|changelog|dataset_infos?)\.(md|txt|json)", re.IGNORECASE)
_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}


@dataclass(frozen=True)
class Shard:
    location: str
    reading: Reading
    split: Split = "train"
    """For a hub data set, whether `reading.split` or `reading.val_split` is meant."""
    part: tuple[int, int] = (0, 1)
    """For a hub data set: which of how many."""

    def __str__(self) -> str:
        # A signed address holds its credentials in the query.
        name = self.location.partition("?")[0] if "://" in self.location else self.location
        return name if self.part[1] == 1 else f"{name} (part {self.part[0] + 1} of {self.part[1]})"

    def rows(self) -> formats.Rows:
        if self.location.startswith(PREFIX):
            return enumerate(BUILTINS[self.location.removeprefix(PREFIX)](), 1)
        return self._hub_rows() if is_hub_name(self.location) else self._file_rows()

    def parts(self) -> list["Shard"]:
        """The smallest pieces that workers can share."""
        if not is_hub_name(self.location):
            return [self]
        with hub_errors(self.location):
            count = self._hub_stream().num_shards
        return [Shard(self.location, self.reading, self.split, (index, count)) for index in range(count)]

    def _hub_stream(self) -> Any:
        reading = self.reading
        split = (self.split == "validation" and reading.val_split) or reading.split
        return _open_on_hub(self.location, reading.subset, split, reading.revision)

    def _hub_rows(self) -> formats.Rows:
        with hub_errors(self.location):
            index, count = self.part
            stream = self._hub_stream()
            yield from enumerate(stream.shard(count, index) if count > 1 else stream, 1)

    def _file_rows(self) -> formats.Rows:
        kind = formats.format_of(urlsplit(self.location).path if "://" in self.location else self.location)
        if kind is None:
            raise WorkloadError(f"{self}: its name does not tell its format. {_FORMATS}.")
        try:
            with self._open() as file:
                yield from formats.parse(file, kind, self.reading)
        except formats.UnreadableError as error:
            raise WorkloadError(f"{self}: {error}.") from None
        except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError) as error:
            raise WorkloadError(
                f"{self} cannot be read to its end ({error}). Fetch or save it again."
            ) from None

    def _open(self) -> io.BufferedReader:
        if "://" not in self.location:
            return open(self.location, "rb")
        from launcher.workloads.data.transfer import RemoteFile

        return io.BufferedReader(RemoteFile(self.location), 1 << 16)


@cache
def _open_on_hub(name: str, subset: str | None, split: str, revision: str | None) -> Any:
    """Cached, since listing a data set for each of a thousand parts would meet the hub's rate limit."""
    import datasets

    return datasets.load_dataset(name, subset, split=split, revision=revision, streaming=True)


@contextmanager
def hub_errors(name: str) -> Iterator[None]:
    """The hub's libraries raise many types, from several packages, for the same few mistakes."""
    try:
        yield
    except (WorkloadError, ImportError):
        raise
    except Exception as error:
        reason = " ".join(str(error).split())[:400]
        raise WorkloadError(
            f"{name} is no local path, and the hub did not serve it ({type(error).__name__}: {reason}). "
            "Check the name, subset, split and revision, and that this node reaches the hub; "
            "for a gated or private one, set hf_access_token."
        ) from None


def find_shards(location: str, reading: Reading, split: Split) -> list[Shard]:
    """For `train`, this includes the validation data that the location brings along."""
    if is_hub_name(location):
        both = split == "train" and reading.val_split
        return [Shard(location, reading, side) for side in (SPLITS if both else (split,))]
    if not location.startswith("/") or os.path.isfile(location):
        return [Shard(location, reading, split)]
    if os.path.isdir(location):
        found = _folder_splits(Path(location), split)
    else:
        matches = map(Path, sorted(glob.glob(location, recursive=True)))
        files = (file for path in matches for file in (_data_files(path) if path.is_dir() else [path]))
        found = dict.fromkeys(files, split)
    if not found:
        problem = (
            f"holds no data file. {_FORMATS}" if os.path.isdir(location) else "matches no file on this node"
        )
        raise WorkloadError(f"{location} {problem}.")
    return [Shard(str(file), reading, side) for file, side in found.items()]


def name_shards(shards: Iterable[Shard]) -> dict[str, Shard]:
    """The smallest parts, by names that suit files and that every node gives alike."""
    parts = (part for shard in shards for part in shard.parts())
    return {f"{index:05}-{_stem(part.location)}": part for index, part in enumerate(parts)}


def _stem(location: str) -> str:
    name = location.partition("?")[0].removeprefix(PREFIX).rpartition("/")[2].partition(".")[0]
    return re.sub(r"[^A-Za-z0-9_-]+", "_", name)[:40]


def is_data_file(path: str) -> bool:
    return bool(formats.format_of(path)) and not _NOT_DATA.fullmatch(os.path.basename(path))


def _data_files(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if path.name.startswith((".", "__MACOSX", "~$")):
            continue
        if path.is_dir():
            yield from _data_files(path)
        elif is_data_file(path.name):
            yield path


def _folder_splits(folder: Path, split: Split) -> dict[Path, Split]:
    """A folder that is divided already stays so: its validation and test files are not trained on."""
    files = [file.relative_to(folder) for file in _data_files(folder)]
    if (folder / "train").is_dir():
        labels = {file: _SPLIT_WORDS.get(file.parts[0].partition(".")[0], "") for file in files}
    else:
        labels = label_files(files)
        others = (path for path in folder.iterdir() if path.is_file() and not path.name.startswith("."))
        left_out = [path.name for path in others if not formats.format_of(path.name)]
        left_out += [str(file) for file in files if labels[file] == "test"]
        if files and left_out:
            some = ", ".join(sorted(left_out)[:5])
            print(f"{folder}: leaving out {len(left_out)} test or non-data files ({some})", file=sys.stderr)
    if split not in labels.values():
        return {} if (folder / "train").is_dir() else {folder / file: split for file in files}
    sides = SPLITS if split == "train" else (split,)
    return {folder / file: side for side in sides for file in files if labels[file] == side}


def label_files(files: Iterable[Path]) -> dict[Path, str]:
    """`train`, `validation` or `test`, by the words in their paths, if some path says `train`."""
    labels = {file: _label(file) for file in files}
    divided = "train" in labels.values()
    return {file: (divided and label) or "train" for file, label in labels.items()}


def _label(path: Path) -> str:
    words = re.findall(r"[a-z]+", str(path).lower())
    return next((_SPLIT_WORDS[word] for word in words if word in _SPLIT_WORDS), "")
