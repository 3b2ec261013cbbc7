"""Gives vLLM the job's last nodes. They connect to rank 0, do as it asks, and end when it does.

python -m launcher.workloads.vllm_engine.own_nodes TRAINER_NODES TORCHRUN_ARGUMENT ...

Every node runs this, and the first TRAINER_NODES become torchrun.
"""

import os
import queue
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from pathlib import Path
from typing import Any

from launcher.agent import contract, network
from launcher.workloads.vllm_engine.messages import Beat, Message, VllmError, ask_all, receive, send
from launcher.workloads.vllm_engine.servers import Servers

_CHUNK_BYTES = 2**24
_JOIN_SECONDS = 1800
"""`pre_script` may take far longer on one node than on another."""


def _address() -> tuple[str, int]:
    return os.environ["MASTER_ADDR"], int(os.environ[contract.SECOND_PORT])


def _key() -> bytes:
    return os.environ[contract.ATTEMPT_TOKEN].encode()


class OwnNodes:
    """Stands, on rank 0, for the `Servers` of all of those nodes."""

    def __init__(self, count: int) -> None:
        self._count, self._staging = count, Servers()
        self._nodes: dict[int, Connection] = {}
        self._arrivals: queue.Queue[tuple[int, Connection]] = queue.Queue()
        self._has_news = False
        threading.Thread(target=self._accept, args=[network.listen(*_address())], daemon=True).start()

    def empty_folder(self) -> Path:
        self._has_news = True
        return self._staging.empty_folder()

    def ask(self, question: Message, beat: Beat) -> list[Any]:
        nodes = self._joined(beat)
        if self._has_news:
            self._has_news = False
            self._send_weights(nodes, beat)
        return ask_all(nodes, question, beat, 2 * question["patience"])

    def close(self) -> None:
        """Lets the nodes go. One that is yet to connect must still hear that."""
        with suppress(VllmError):
            self._joined(lambda: None)
        for node in self._nodes.values():
            node.close()
        self._staging.close()

    def _accept(self, listener: socket.socket) -> None:
        while True:
            peer = Connection(listener.accept()[0].detach())
            threading.Thread(target=self._admit, args=[peer], daemon=True).start()

    def _admit(self, peer: Connection) -> None:
        try:
            deliver_challenge(peer, _key())
            answer_challenge(peer, _key())
            self._arrivals.put((receive(peer)["node"], peer))
        except (AuthenticationError, AssertionError, OSError, EOFError):
            peer.close()

    def _joined(self, beat: Beat) -> list[Connection]:
        deadline = time.monotonic() + _JOIN_SECONDS
        while len(self._nodes) < self._count:
            if time.monotonic() > deadline:
                raise VllmError(f"only {len(self._nodes)} of its {self._count} nodes have connected")
            with suppress(queue.Empty):
                self._nodes.update([self._arrivals.get(timeout=1)])
            beat()
        return [node for _, node in sorted(self._nodes.items())]

    def _send_weights(self, nodes: list[Connection], beat: Beat) -> None:
        files = {file.name: file.stat().st_size for file in self._staging.folder.iterdir()}
        try:
            for node in nodes:
                send(node, {"do": "receive", "files": files})
            for name in files:
                with (self._staging.folder / name).open("rb") as file:
                    while chunk := file.read(_CHUNK_BYTES):
                        for node in nodes:
                            node.send_bytes(chunk)
                        beat()
        except OSError as error:
            raise VllmError(f"the weights did not reach its nodes: {error}") from error


def _connect() -> Connection:
    """Waits for as long as the trainers take to start. Should they fail, the agent ends this process."""
    while True:
        with suppress(OSError):
            leader = Connection(socket.create_connection(_address()).detach())
            break
        time.sleep(0.5)
    answer_challenge(leader, _key())
    deliver_challenge(leader, _key())
    send(leader, {"node": int(os.environ["NODE_RANK"])})
    return leader


def _receive_files(leader: Connection, sizes: dict[str, int], folder: Path) -> None:
    for name, size in sizes.items():
        try:
            with (folder / Path(name).name).open("wb") as file:
                while file.tell() < size:
                    file.write(leader.recv_bytes())
        except ConnectionError:
            raise
        except OSError as error:
            sys.exit(f"error: vLLM's weights cannot be written to {folder}: {error}. Set env_vars.TMPDIR.")


def _serve() -> None:
    # The trainers hear of the job's end too, and need this node until their last checkpoint.
    signal.signal(signal.SIGTERM, lambda *_: None)
    servers = Servers()
    try:
        # The trainers report how they ended.
        with suppress(EOFError, ConnectionError), _connect() as leader:
            while True:
                question = receive(leader)
                if question["do"] == "receive":
                    _receive_files(leader, question["files"], servers.empty_folder())
                    continue
                try:
                    reply: Message = {"results": servers.ask(question, lambda: send(leader, {}))}
                except VllmError as error:
                    reply = {"error": f"on {socket.gethostname()}, {error}"}
                send(leader, reply)
    finally:
        servers.close()


def main(trainer_nodes: str, *arguments: str) -> None:
    if int(os.environ["NODE_RANK"]) >= int(trainer_nodes):
        _serve()
        return
    os.environ["NNODES"] = trainer_nodes
    torchrun = ("-m", "launcher.workloads.loopback", "torch.distributed.run")
    os.execv(sys.executable, [sys.executable, *torchrun, *arguments])


if __name__ == "__main__":
    main(*sys.argv[1:])
