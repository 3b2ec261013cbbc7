"""Keeps a job that has one machine to itself off the network."""

from __future__ import annotations

import ipaddress
import socket

LOOPBACK = "127.0.0.1"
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
