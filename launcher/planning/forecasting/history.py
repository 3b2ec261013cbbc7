"""Finds out how long the stages of earlier runs took. A folder that is damaged, old or closed is passed over."""

import json
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

from launcher.agent.records import RECORD_FILE, State, round_of
from launcher.runs import run
from validations.forecast import Range, Work
from validations.parallelism import counted

MOST_COMPARED = 5
BETWEEN_STARTS = 1.5
"""A start or a short stage is expected within this factor of the last, since caches and disks vary."""

_MOST_RUNS = 1000
"""Only this many of the newest runs that have begun a stage of the same name are looked at."""
_MOST_TRIED = 40
_MOST_MEASURED = 12
_END_BYTES = 1 << 14
_DIGEST = re.compile(rb'"(?:like|data)": "([0-9a-f]{20})"')
_DAMAGE = (OSError, ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError)

Line = Mapping[str, Any]


@dataclass(frozen=True)
class Measured:
    run: str
    work: Work
    fixed_seconds: float
    """This is the time before the first step and after the last, or all of it for a stage that does not train."""
    has_ended: bool = True
    seconds_per_step: float = 0.0
    """This includes the validations and checkpoints along the way."""
    tokens_per_step: float | None = None
    steps: int = 0
    epochs: float = 0.0
    """That many of its steps made this many passes over the data."""


class History:
    """Reads each folder once, however many points of a sweep ask."""

    def __init__(self, results_dir: str) -> None:
        self._results_dir = results_dir
        self._names = cache(self._list)
        self._index = cache(self._index_of)
        self._measured = cache(self._measure)
        self.of = cache(self._of)

    def _of(self, stage: str, digest: str) -> list[Measured]:
        """Returns the newest stages of this name whose `Work` has the digest, as its `like` or its `data`."""
        found = (self._measured(name, stage) for name in self._index(stage).get(digest, ())[:_MOST_TRIED])
        return list(islice(filter(None, found), _MOST_MEASURED))

    def _list(self) -> list[str]:
        with suppress(OSError):
            return os.listdir(self._results_dir)
        return []

    def _index_of(self, stage: str) -> dict[str, list[str]]:
        begun, index = [], dict[str, list[str]]()
        for name in self._names():
            try:
                begun.append((os.stat(f"{self._results_dir}/{name}/{stage}/{RECORD_FILE}").st_mtime, name))
            except OSError:
                continue
        for _, name in sorted(begun, reverse=True)[:_MOST_RUNS]:
            with suppress(OSError):
                for digest in set(_DIGEST.findall(_read(f"{self._results_dir}/{name}/{run.RECORD_FILE}"))):
                    index.setdefault(digest.decode(), []).append(name)
        return index

    def _measure(self, name: str, stage: str) -> Measured | None:
        with suppress(*_DAMAGE):
            return _measured(Path(self._results_dir, name), stage)
        return None


def spanning(values: Sequence[float], margin: float) -> Range:
    """Returns the median, in a range that reaches beyond all of the values by this factor."""
    ordered = sorted(values)
    median = (ordered[len(ordered) // 2] + ordered[(len(ordered) - 1) // 2]) / 2
    return Range(ordered[0] / margin, median, ordered[-1] * margin)


def named(runs: Sequence[Measured]) -> str:
    return runs[0].run + (f" and {counted(len(runs) - 1, 'other run')}" if len(runs) > 1 else "")


def _measured(folder: Path, stage: str) -> Measured | None:
    stages = {one["name"]: one for one in json.loads(_read(folder / run.RECORD_FILE))["stages"]}
    planned, record = (
        run.StageRecord.model_validate(stages[stage]),
        json.loads(_read(folder / stage / RECORD_FILE)),
    )
    if planned.reused_from or not (work := planned.forecast and planned.forecast.work):
        return None
    for number in (
        work.cost,
        work.batch,
        work.ranks,
        work.parameters,
        1 + work.validation,
        work.with_validations,
    ):
        _positive(number)
    # run.json describes the last resume, on all of its nodes.
    last_round = round_of(folder / stage)
    attempts = {
        one["number"]: one
        for one in record["attempts"]
        if one.get("round", 0) == last_round and one.get("nodes", planned.nodes) == planned.nodes
    }
    if work.data:
        lines = [line for line in _ends_of(folder / stage / "metrics.jsonl") if line["attempt"] in attempts]
        return _of_training(folder.name, work, attempts, lines)
    if record["state"] != State.SUCCEEDED or last_round:
        return None
    kept = (one for one in attempts.values() if one["outcome"] == "succeeded" or one.get("progressed"))
    return Measured(folder.name, work, _positive(sum(one["ended"] - one["started"] for one in kept)))


def _read(path: str | Path, start: int = 0, most: int = 1 << 22) -> bytes:
    """Reads from `start`, which counts from the end if it is negative. It never waits for a pipe."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        size = os.fstat(descriptor).st_size
        return os.pread(descriptor, min(size, most), max(0, size + start) if start < 0 else start)
    finally:
        os.close(descriptor)


def _ends_of(path: Path) -> Iterator[Line]:
    """Yields the lines of training steps at both ends of metrics.jsonl."""
    texts = [*_read(path, 0, _END_BYTES).splitlines(), *_read(path, -_END_BYTES).splitlines()]
    for text in dict.fromkeys(texts):
        with suppress(ValueError):  # Each end cuts a line.
            if isinstance(line := json.loads(text), dict) and "learning_rate" in line:
                yield line


def _of_training(name: str, work: Work, attempts: Mapping[int, Line], lines: list[Line]) -> Measured:
    spans = [(a, b) for a, b in pairwise(lines) if a["attempt"] == b["attempt"] and b["step"] > a["step"]]
    # The first steps fill caches. What they take beyond the others counts as start-up.
    warm = spans[1:] if len(spans) > 2 else spans
    pace = _positive(
        sum(b["time"] - a["time"] for a, b in warm) / sum(b["step"] - a["step"] for a, b in warm)
    )
    first, last = warm[0][0] if warm[0][0]["attempt"] == lines[0]["attempt"] else lines[0], lines[-1]
    steps_before = first["step"] - lines[0]["step"] + 1
    fixed = first["time"] - attempts[first["attempt"]]["started"] - pace * steps_before
    if has_ended := attempts[last["attempt"]].get("outcome") == "succeeded":
        fixed += attempts[last["attempt"]]["ended"] - last["time"]
    rates = sorted(b["tokens_per_second"] for _, b in warm if b.get("tokens_per_second"))
    tokens = _positive(rates[len(rates) // 2] * pace / work.with_validations) if rates else None
    steps = sum(b["step"] - a["step"] for a, b in spans)
    epochs = _positive(sum(b["epoch"] - a["epoch"] for a, b in spans)) if last.get("epoch") else 0.0
    return Measured(name, work, _positive(max(fixed, pace)), has_ended, pace, tokens, steps, epochs)


def _positive(number: float) -> float:
    if not (math.isfinite(number) and 1e-12 < number < 1e12):
        raise ValueError(number)
    return number
