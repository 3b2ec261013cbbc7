"""Keeps a job that has one machine to itself off the network."""

from __future__ import annotations

import ipaddress
import random
import socket
from contextlib import suppress

LOOPBACK = "127.0.0.1"
_UNCONTESTED_PORTS = range(61000, 65536)
"""Linux gives lower ones to any process that connects, or that listens on a port of the system's choice."""
_INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "TP_SOCKET_IFNAME")


def is_loopback(address: str) -> bool:
    """Only an address counts. A host's name may mean loopback there, and another interface to the other nodes."""
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False


def loopback_variables() -> dict[str, str]:
    """Returns the variables that keep the collective libraries on the loopback interface."""
    interface = "lo0" if "lo0" in (name for _, name in socket.if_nameindex()) else "lo"
    return dict.fromkeys(_INTERFACE_VARIABLES, interface)


def listen(address: str, port: int) -> socket.socket:
    """Listens for peers that look for us at `address`, and only on loopback if they are all on this machine."""
    if is_loopback(address):
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        return socket.create_server((address, port), family=family, backlog=4096)
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=4096)
    return socket.create_server(("", port), backlog=4096)


def free_port(other_than: int = 0) -> int:
    """Returns a port that is free on every interface, and likely to stay so while a program starts."""
    is_dual = socket.has_dualstack_ipv6()
    with socket.socket(socket.AF_INET6 if is_dual else socket.AF_INET) as probe:
        if is_dual:
            probe.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        for port in filter(other_than.__ne__, random.SystemRandom().sample(_UNCONTESTED_PORTS, 100)):
            with suppress(OSError):
                probe.bind(("", port))
                return port
        probe.bind(("", 0))
        return int(probe.getsockname()[1])
