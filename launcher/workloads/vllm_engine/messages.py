"""Carries questions to vLLM's processes, and their replies back, as JSON. Nothing is ever unpickled.

A question has `do`, and maybe `requests`. Any number of empty replies say that work goes on, and the last has
`results` or `error`.
"""

import json
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any

Message = dict[str, Any]
Beat = Callable[[], object]


class VllmError(Exception):
    """vLLM failed, or cannot sample from this model."""


def send(peer: Connection, message: Message) -> None:
    peer.send_bytes(json.dumps(message).encode())


def receive(peer: Connection) -> Message:
    return dict(json.loads(peer.recv_bytes()))


def ask_all(peers: Sequence[Connection], question: Message, beat: Beat, patience: float) -> list[Any]:
    """Asks every peer, each for an equal part of any `requests`, and returns their results in order.

    It waits for all of them even after an error, so that none has a reply left for the next question.
    """
    requests, replies = question.get("requests", []), dict[Any, Message]()
    share = -(-len(requests) // len(peers))
    for number, peer in enumerate(peers):
        try:
            send(peer, question | {"requests": requests[number * share : (number + 1) * share]})
        except OSError:
            replies[peer] = {"error": "its process has ended"}
    while busy := [peer for peer in peers if peer not in replies]:
        ready: list[Any] = wait(busy, patience)
        if not ready:
            raise VllmError(f"it has made no progress for {patience:.0f} seconds")
        for peer in ready:
            try:
                if reply := receive(peer):
                    replies[peer] = reply
            except (OSError, EOFError):
                replies[peer] = {"error": "its process has ended"}
        beat()
    if error := next((reply["error"] for reply in replies.values() if "error" in reply), None):
        raise VllmError(error)
    return [result for peer in peers for result in replies[peer]["results"]]
