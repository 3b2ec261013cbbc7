"""Reads a node's log from its pod, where no volume holds it.

A living pod has the whole log in a file. Afterwards there is only its output, of which Kubernetes serves the newest
part (10 MiB or less, by default). The last bytes that were read show where to go on there, or that there is a gap.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from launcher.bootstrap.k8s.turns import Object
from launcher.clusters.base import LogChunk
from launcher.clusters.k8s import diagnosis
from launcher.clusters.k8s.api import Api
from launcher.clusters.k8s.pods import FIRST_OUTPUT
from validations.errors import ClusterError

CHUNK_BYTES = 4 * 2**20
_ANCHOR_BYTES = 1024
_ROTATED = (
    "[launcher] lines may be missing here: Kubernetes keeps only the newest part of a pod's output. "
    "With a volume, the whole log stays.\n"
)
_GONE = "[launcher] lines may be missing here: the pod {} is gone, and its log with it.\n"

ReadFile = Callable[[Object, int], bytes]
"""This returns up to CHUNK_BYTES of the log file in a living pod, from an offset."""


@dataclass(frozen=True)
class Cursor:
    pod: str | None
    """This is None once the pod is gone."""
    offset: int = 0
    anchor: bytes = b""
    """These bytes come just before the offset."""
    is_in_file: bool = True


def whole_lines(data: bytes) -> bytes:
    return data[: data.rfind(b"\n") + 1 or (len(data) if len(data) >= CHUNK_BYTES else 0)]


def read(api: Api, pods: Sequence[Object], cursor: Cursor | None, read_file: ReadFile | None) -> LogChunk:
    """Returns what follows the cursor in the pods of one node, which come oldest first."""
    names = [pod["metadata"]["name"] for pod in pods]
    if cursor and cursor.pod and cursor.pod not in names:
        return LogChunk(_GONE.format(cursor.pod), Cursor(None))
    first = names.index(cursor.pod) if cursor and cursor.pod else 0
    for pod, name in zip(pods[first:], names[first:], strict=True):
        chunk = _read_pod(api, pod, cursor if cursor and cursor.pod == name else Cursor(name), read_file)
        if chunk.text:
            return chunk
    return LogChunk("", cursor)


def _read_pod(api: Api, pod: Object, cursor: Cursor, read_file: ReadFile | None) -> LogChunk:
    if read_file and cursor.is_in_file and diagnosis.is_running(pod):
        with suppress(ClusterError):  # it has just ended, or the user may not exec
            return _advanced(cursor, cursor.offset, read_file(pod, cursor.offset), is_in_file=True)
    if not (output := api.pod_log(pod)):
        return LogChunk("", cursor)
    first_line = f"{FIRST_OUTPUT}\n".encode()
    has_lost_its_start = FIRST_OUTPUT in str(pod["spec"]) and not output.startswith(first_line)
    output, anchor = output.removeprefix(first_line), cursor.anchor
    if not anchor:
        start, has_gap = 0, has_lost_its_start
    elif output[: cursor.offset].endswith(anchor) and len(output) >= cursor.offset:
        start, has_gap = cursor.offset, False
    elif (found := output.find(anchor)) >= 0:
        start, has_gap = found + len(anchor), False
    elif cursor.is_in_file and diagnosis.is_running(pod) and not has_lost_its_start:
        return LogChunk("", cursor)  # the output lags behind the file
    else:
        start, has_gap = 0, True
    before = Cursor(cursor.pod, anchor=output[max(0, start - _ANCHOR_BYTES) : start])
    chunk = _advanced(before, start, output[start:], is_in_file=False)
    if not chunk.text:
        return LogChunk("", cursor)
    return LogChunk(_ROTATED + chunk.text, chunk.cursor) if has_gap else chunk


def _advanced(cursor: Cursor, start: int, data: bytes, *, is_in_file: bool) -> LogChunk:
    data = whole_lines(data)
    anchor = (cursor.anchor + data[-_ANCHOR_BYTES:])[-_ANCHOR_BYTES:]
    return LogChunk(data.decode(errors="replace"), Cursor(cursor.pod, start + len(data), anchor, is_in_file))
