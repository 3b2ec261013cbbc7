"""Turns a location into shards: the files, or parts of a hub data set, that can be read independently."""

import io
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal
from urllib.parse import urlsplit

from launcher.agent import fetched
from launcher.agent.records import warn
from launcher.settings.builtin_data import BUILTINS, PREFIX
from launcher.settings.data_source import Reading, is_hub_name
from launcher.settings.files import formats
from launcher.workloads.data import folders, hub_client
from launcher.workloads.data.tasks import is_disk_full
from launcher.workloads.stage_run import WorkloadError

Split = Literal["train", "validation"]
SPLITS: tuple[Split, ...] = ("train", "validation")


@dataclass(frozen=True)
class Shard:
    location: str
    reading: Reading
    split: Split = "train"
    """For a hub data set, this chooses between `reading.split` and `reading.val_split`."""
    part: tuple[int, int] = (0, 1)
    """For a hub data set, these are the part's index and the number of parts."""
    data_set: str = ""
    """Names its data set in a mixture."""

    def __str__(self) -> str:
        # A signed address holds its credentials in the query.
        name = self.location.partition("?")[0] if "://" in self.location else self.location
        return name if self.part[1] == 1 else f"{name} (part {self.part[0] + 1} of {self.part[1]})"

    def rows(self) -> formats.Rows:
        if self.location.startswith(PREFIX):
            return enumerate(BUILTINS[self.location.removeprefix(PREFIX)](), 1)
        return self._hub_rows() if is_hub_name(self.location) else self._file_rows()

    def parts(self) -> list["Shard"]:
        """Returns the smallest pieces that workers can divide among them."""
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
            rows = stream.shard(count, index) if count > 1 else stream
            yield from enumerate(map(formats.without_filling, rows), 1)

    def _file_rows(self) -> formats.Rows:
        kind = formats.format_of(urlsplit(self.location).path if "://" in self.location else self.location)
        if kind is None and not self.reading.format and not folders.is_bare_text(self.location):
            if self.location.lower().endswith((".xlsx", ".xls", ".ods", ".numbers")):
                raise WorkloadError(
                    f"{self} is a workbook. Save its sheet as CSV in UTF-8, and name that file."
                )
            raise WorkloadError(f"{self}: its name does not tell its format. {folders.FORMATS}.")
        try:
            with self._open() as file:
                yield from formats.parse(file, kind or "txt", self.reading)
        except formats.UnreadableError as error:
            raise WorkloadError(f"{self}: {error}.") from None
        except (WorkloadError, ImportError):
            raise
        except Exception as error:  # Each decompressor has its own type of error.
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
    """Opens a streaming data set once, since listing it for each of a thousand parts would hit the rate limit."""
    import datasets

    if copy := fetched.data_set(name, revision):
        stream = datasets.load_dataset(copy["folder"], subset, split=split, streaming=True)
    else:
        stream = datasets.load_dataset(name, subset, split=split, revision=revision, streaming=True)
    # Images are refused or left out, so no library need decode them.
    return stream.decode(False) if stream.features else stream


@contextmanager
def hub_errors(name: str) -> Iterator[None]:
    """Turns the many errors that the hub's libraries raise for the same few mistakes into one message."""
    try:
        hub_client.install()
        yield
    except (WorkloadError, ImportError):
        raise
    except Exception as error:
        if is_disk_full(error):
            raise
        reason = " ".join(str(error).split())[:400]
        raise WorkloadError(
            f"{name} is no local path, and the hub did not serve it ({type(error).__name__}: {reason}). "
            "Check the name, subset, split and revision, and that this node reaches the hub; "
            "for a gated or private one, set hf_access_token."
        ) from None


def find_shards(location: str, reading: Reading, split: Split) -> list[Shard]:
    """Returns the shards at `location`. For `train`, these include any validation data that it has."""
    if is_hub_name(location):
        both = split == "train" and reading.val_split
        return [Shard(location, reading, side) for side in (SPLITS if both else (split,))]
    if not location.startswith("/") or os.path.isfile(location):
        return [Shard(location, reading, split)]
    folder, files = folders.divide(location, split)
    if os.environ.get("RANK", "0") == os.environ.get("NODE_RANK", "0") == "0":
        for line in folders.left_out_warnings(files.left_out):
            _warn_once(f"{location}: {line}")
    sides = zip(SPLITS, (files.train, files.validation), strict=True)
    return [Shard(os.path.join(folder, path), reading, side) for side, paths in sides for path in paths]


_warn_once = cache(warn)


def name_shards(shards: Iterable[Shard]) -> dict[str, Shard]:
    """Returns the smallest parts, by names that are valid file names and equal on every node."""
    parts = (part for shard in shards for part in shard.parts())
    return {f"{index:05}-{_stem(part.location)}": part for index, part in enumerate(parts)}


def _stem(location: str) -> str:
    name = location.partition("?")[0].removeprefix(PREFIX).rpartition("/")[2].partition(".")[0]
    return re.sub(r"[^A-Za-z0-9_-]+", "_", name)[:40]
