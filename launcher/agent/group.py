"""A stage's agents act as one: each reports to the first node, which decides for all. It needs no shared disk."""

from __future__ import annotations

import json
import resource
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

Message = dict[str, Any]

_HELLO_SECONDS = 10
_LONGEST_MESSAGE = 1 << 20


class GroupError(Exception):
    """A node was lost, or never came."""


class _Link:
    def __init__(self, connection: socket.socket, peer: str) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self._connection = connection
        self._reader = connection.makefile("rb")
        self.peer = peer

    def send(self, message: Message) -> None:
        try:
            self._connection.sendall(json.dumps(message).encode() + b"\n")
        except OSError as error:
            raise GroupError(f"{self.peer} was lost") from error

    def receive(self, timeout: float | None) -> Message:
        try:
            self._connection.settimeout(timeout)
            return dict(json.loads(self._reader.readline(_LONGEST_MESSAGE)))
        except (OSError, ValueError, TypeError) as error:
            raise GroupError(f"{self.peer} was lost") from error

    def close(self) -> None:
        self._reader.close()
        self._connection.close()


class Group:
    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self._links: dict[int, _Link] = {}

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def form(self, address: str, port: int, name: str, timeout: float) -> None:
        """Wait until all nodes that give this name are there."""
        self.close()
        deadline = time.monotonic() + timeout
        if not self.leads:
            self._join(address, port, name, deadline)
        elif self.size > 1:
            self._gather(port, name, deadline)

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

    def _gather(self, port: int, name: str, deadline: float) -> None:
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < self.size + 100:
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
        try:
            server = _listen(port)
        except OSError as error:
            raise GroupError(f"the first node cannot listen on port {port}: {error.strerror}") from error
        with server:
            while missing := sorted(set(range(1, self.size)) - set(self._links)):
                server.settimeout(max(0.01, deadline - time.monotonic()))
                try:
                    self._admit(_Link(server.accept()[0], "a node"), name)
                except socket.timeout:
                    raise GroupError(
                        f"node {', '.join(map(str, missing[:10]))} did not join in time"
                    ) from None
        for link in self._links.values():
            link.send({"welcome": name})

    def _admit(self, link: _Link, name: str) -> None:
        hello: Message = {}
        with suppress(GroupError):
            hello = link.receive(_HELLO_SECONDS)
        if hello.get("name") != name or hello.get("rank") not in range(1, self.size):
            link.close()
            return
        link.peer = f"node {hello['rank']} ({hello.get('host')})"
        if hello["rank"] in self._links:
            self._links[hello["rank"]].close()
        self._links[hello["rank"]] = link

    def _join(self, address: str, port: int, name: str, deadline: float) -> None:
        # At first the address may not resolve, and nobody may listen.
        while True:
            try:
                link = self._links[0] = _Link(
                    socket.create_connection((address, port), _HELLO_SECONDS), "node 0"
                )
                link.send({"name": name, "rank": self.rank, "host": socket.gethostname()})
                if link.receive(max(0.01, deadline - time.monotonic())).get("welcome") == name:
                    return
            except (OSError, GroupError) as error:
                if time.monotonic() > deadline:
                    raise GroupError(f"cannot reach node 0 at {address}:{port}: {error}") from error
            self.close()
            time.sleep(0.1)


def _listen(port: int) -> socket.socket:
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=4096)
    return socket.create_server(("", port), backlog=4096)


def free_port() -> int:
    with _listen(0) as probe:
        return int(probe.getsockname()[1])
