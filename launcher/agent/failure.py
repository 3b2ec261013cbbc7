"""Finds the real error in a failed program's output, among what torchrun and the other ranks print after it."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from launcher.agent import deadlines

_MOST_LINES = 12
_RANK = re.compile(r"\[rank(\d+)\]: ?")
_ERROR = re.compile(r"(\w+\.)*\w*(Error|Exception|Interrupt|Exit)\w*(: .*)?|(\S+: )?error: .*")
_WATCHDOG = re.compile(r"Watchdog caught collective operation timeout.*")
_FATAL = re.compile(r"(CUDA|HIP) error: .*|std::bad_alloc")
_FRAME = re.compile(r'\s*File "(.*)", line \d+')
_LIBRARY = re.compile(r"-packages/|/lib/python\d|\.zip/|^<")
_TORCHRUN_LOG = re.compile(r"[WE]\d{4} [\d:.]+ +\d+ .*torch/distributed/")
_TORCHRUN_VERDICT = re.compile(r"failed \(exitcode: (-?\d+)\) local_rank: (\d+)")
_PEER_WAS_LOST = re.compile(
    r"Connection (closed|reset) by peer|Broken pipe|remote process exited|SignalException|DistNetworkError",
    re.I,
)


@dataclass(frozen=True)
class Failure:
    reason: str
    lines: list[str]
    is_echo: bool
    """This is true if the failure may only be the result of another node's."""


def explain(output: Sequence[str], exit_status: int) -> Failure:
    verdict = next(filter(None, map(_TORCHRUN_VERDICT.search, output)), None)
    end = next((i for i, line in enumerate(output) if _TORCHRUN_VERDICT.search(line)), len(output))
    lines = [line for line in output[:end] if not _TORCHRUN_LOG.match(line)]
    status = int(verdict[1]) if verdict else exit_status
    ending = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
    plain = f"{f'local rank {verdict[2]}' if verdict else 'the command'} {ending}"

    # NCCL's watchdog aborts the process, so there is no traceback.
    if timeout := next(filter(None, map(_WATCHDOG.search, lines)), None):
        return Failure(f"NCCL: {timeout[0]}", lines[-_MOST_LINES:], is_echo=True)

    if reason := deadlines.missed(lines):
        return Failure(reason, lines[-_MOST_LINES:], is_echo="collective" in reason)

    if status < 0 and (fault := next(filter(None, map(_FATAL.search, lines)), None)):
        return Failure(f"{fault[0]}; {plain}", lines[-_MOST_LINES:], is_echo=False)

    errors = [i for i, line in enumerate(lines) if _ERROR.fullmatch(_RANK.sub("", line, count=1))]
    own = [i for i in errors if not _PEER_WAS_LOST.search(lines[i])]
    if not own or status < 0:
        return Failure(plain, lines[-_MOST_LINES:], is_echo=bool(errors) and status > 0)
    rank = _RANK.match(lines[own[-1]])
    before = [line for line in lines[: own[-1] + 1] if not rank or line.startswith(rank[0].rstrip())]
    message = _RANK.sub("", lines[own[-1]], count=1).removeprefix("error: ")
    # Our own message on faulty settings is a heading, and then a line for each fault.
    after = [line for line in lines[own[-1] + 1 :] if not rank or line.startswith(rank[0].rstrip())]
    faults = list(takewhile(lambda line: _RANK.sub("", line, count=1).startswith("  - "), after))
    message = " ".join([message, *(line.partition("- ")[2] for line in faults)])
    before += faults
    # NCCL's own error says only what kind it is. The cause follows it.
    details = [_RANK.sub("", line, count=1) for line in after[:4]]
    if "Last error:" in details[:-1]:
        place = details.index("Last error:") + 1
        message, before = f"{message} Last error: {details[place]}", before + after[: place + 1]
    return Failure(f"rank {rank[1]}: {message}" if rank else message, _excerpt(before), is_echo=False)


def error_in(output: Sequence[str]) -> Failure | None:
    """Returns the error of its own that a program printed before the agent ended it, if it did."""
    failure = explain(output, 1)
    return None if failure.is_echo or failure.reason == explain((), 1).reason else failure


def first_failure(reports: Sequence[Mapping[str, Any]]) -> tuple[int, Mapping[str, Any]]:
    """Returns the node to blame for an attempt that has not succeeded, and its failure."""
    failures = [(node, report["failure"]) for node, report in enumerate(reports) if report["failure"]]
    if not failures:
        return 0, {"reason": "the program paused without being asked to", "lines": []}
    # The program that failed first may be slower to exit than one that has only lost its connection to it.
    failures += [(node, report["last_error"]) for node, report in enumerate(reports) if report["last_error"]]
    return min(failures, key=lambda found: found[1]["is_echo"])


def _excerpt(lines: list[str]) -> list[str]:
    """Returns the last lines. If the traceback's last frame in the user's code lies before them, that comes first."""
    for place in range(len(lines) - 1, -1, -1):
        line = _RANK.sub("", lines[place], count=1)
        if line.startswith("Traceback "):
            break
        if (frame := _FRAME.match(line)) and not _LIBRARY.search(frame[1]):
            if place < len(lines) - _MOST_LINES:
                return [*lines[place : place + 2], "  ...", *lines[3 - _MOST_LINES :]]
            break
    return lines[-_MOST_LINES:]
