"""A stage's agents act as one: each reports to the first node, which decides for all. It needs no shared disk."""

from __future__ import annotations

import hmac
import json
import os
import resource
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from launcher.agent import network

Message = dict[str, Any]

_HELLO_SECONDS = 10
_CHALLENGE_BYTES = 32
_LONGEST_MESSAGE = 1 << 20


class GroupError(Exception):
    """A node was lost, or never came."""


def _digest(key: bytes, *parts: bytes) -> bytes:
    return hmac.new(key, b"\0".join(parts), "sha256").hexdigest().encode()


class _Link:
    """Connects two agents. Each line is signed with a key of this connection, so none can be forged or replayed."""

    def __init__(self, connection: socket.socket, peer: str) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self._connection = connection
        self._reader = connection.makefile("rb")
        self._sending_key = self._receiving_key = b""
        self._sent = self._received = 0
        self.peer = peer

    def greet(self, key: bytes, leads: bool) -> None:
        """Trades random challenges. The first signed line then proves that the peer knows the key."""
        own = os.urandom(_CHALLENGE_BYTES)
        try:
            self._connection.settimeout(_HELLO_SECONDS)
            self._connection.sendall(own)
            other = self._reader.read(_CHALLENGE_BYTES)
        except OSError as error:
            raise GroupError(f"{self.peer} was lost") from error
        challenges = (own, other) if leads else (other, own)
        down, up = (_digest(key, way, *challenges) for way in (b"down", b"up"))
        self._sending_key, self._receiving_key = (down, up) if leads else (up, down)

    def send(self, message: Message) -> None:
        text = json.dumps(message).encode() + b"\n"
        self._sent += 1
        try:
            self._connection.sendall(_digest(self._sending_key, b"%d" % self._sent, text) + b" " + text)
        except OSError as error:
            raise GroupError(f"{self.peer} was lost") from error

    def receive(self, timeout: float | None) -> Message:
        try:
            self._connection.settimeout(timeout)
            signature, _, text = self._reader.readline(_LONGEST_MESSAGE).partition(b" ")
        except (OSError, ValueError) as error:
            raise GroupError(f"{self.peer} was lost") from error
        self._received += 1
        if not hmac.compare_digest(signature, _digest(self._receiving_key, b"%d" % self._received, text)):
            raise GroupError(f"{self.peer} was lost")
        return dict(json.loads(text))

    def close(self) -> None:
        self._reader.close()
        self._connection.close()


class Group:
    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self._links: dict[int, _Link] = {}
        self._key = os.urandom(32)

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def form(self, address: str, port: int, name: str, secret: Callable[[], str], timeout: float) -> None:
        """Waits until all nodes that have this name and secret are there. Neither is ever sent."""

        def read_key() -> bytes:
            return _digest(os.fsencode(secret()), os.fsencode(name))

        self.close()
        deadline = time.monotonic() + timeout
        if not self.leads:
            self._join(address, port, read_key, deadline)
        elif self.size > 1:
            self._key = read_key()
            self._gather(address, port, deadline)

    def token(self, salt: str) -> str:
        """Returns a secret that every node of the group derives from the same salt, so that it need not be sent."""
        return _digest(self._key, b"token", salt.encode()).decode()

    def decide(
        self, report: Message, rule: Callable[[list[Message]], Message], timeout: float | None
    ) -> Message:
        """Every node calls this in step. The first applies `rule` to the reports, by rank; all get the result."""
        if not self.leads:
            self._links[0].send(report)
            return self._links[0].receive(timeout)
        links = [self._links[rank] for rank in range(1, self.size)]
        decision = rule([report, *(link.receive(timeout) for link in links)])
        for link in links:
            # A node that is gone shows at the next report. The others must still hear this decision.
            with suppress(GroupError):
                link.send(decision)
        return decision

    def close(self) -> None:
        while self._links:
            self._links.popitem()[1].close()

    def _gather(self, address: str, port: int, deadline: float) -> None:
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < self.size + 100:
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
        try:
            server = network.listen(address, port)
        except OSError as error:
            raise GroupError(f"the first node cannot listen on port {port}: {error.strerror}") from error
        with server:
            while missing := sorted(set(range(1, self.size)) - set(self._links)):
                server.settimeout(max(0.01, deadline - time.monotonic()))
                try:
                    self._admit(_Link(server.accept()[0], "a node"))
                except socket.timeout:
                    raise GroupError(
                        f"node {', '.join(map(str, missing[:10]))} did not join in time"
                    ) from None
        for link in self._links.values():
            link.send({})

    def _admit(self, link: _Link) -> None:
        hello: Message = {}
        with suppress(GroupError):
            link.greet(self._key, leads=True)
            hello = link.receive(_HELLO_SECONDS)
        if hello.get("rank") not in range(1, self.size):
            link.close()
            return
        link.peer = f"node {hello['rank']} ({hello.get('host')})"
        if hello["rank"] in self._links:
            self._links[hello["rank"]].close()
        self._links[hello["rank"]] = link

    def _join(self, address: str, port: int, read_key: Callable[[], bytes], deadline: float) -> None:
        # At first the secret may not be written, the address may not resolve, and nobody may listen.
        while True:
            try:
                self._key = read_key()
                link = self._links[0] = _Link(
                    socket.create_connection((address, port), _HELLO_SECONDS), "node 0"
                )
                link.greet(self._key, leads=False)
                link.send({"rank": self.rank, "host": socket.gethostname()})
                link.receive(max(0.01, deadline - time.monotonic()))
                return
            except (OSError, GroupError) as error:
                if time.monotonic() > deadline:
                    raise GroupError(f"cannot reach node 0 at {address}:{port}: {error}") from error
            self.close()
            time.sleep(0.1)
