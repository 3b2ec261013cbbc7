"""Runs a process launcher. If the whole job is on this machine, torch's store listens on loopback alone.

python -m launcher.workloads.loopback MODULE [ARGUMENT ...]

A store's server takes every interface unless it is handed a socket, and no launcher hands it one. But within a
process, stores with one port share a server, so the one that is started here first serves the launcher too.
"""

from __future__ import annotations

import os
import runpy
import sys

from launcher.agent import network, records

_STORES: list[object] = []
"""A server lasts as long as its store."""


def serve_store(address: str, port: int) -> int:
    """Starts the store's server at this loopback address, and returns its port. Port 0 means any free one."""
    from torch.distributed import TCPStore

    listener = network.listen(address, port)
    port = int(listener.getsockname()[1])
    options = {"is_master": True, "wait_for_workers": False, "multi_tenant": True}
    try:
        _STORES.append(TCPStore(address, port, master_listen_fd=listener.fileno(), **options))
    except TypeError:
        listener.close()
        records.warn("PyTorch before 2.1 cannot keep its store on loopback, so it listens on every interface")
    else:
        listener.detach()
    return port


def _prepare(module: str, address: str) -> None:
    for name, value in network.loopback_variables().items():
        os.environ.setdefault(name, value)
    if module.startswith("accelerate."):
        # accelerate avoids a port that is in use, but leaves torchrun's own variables in force.
        if os.environ["NNODES"] == "1":
            os.environ["PET_RDZV_ENDPOINT"] = f"{address}:{serve_store(address, 0)}"
        return
    if os.environ["NODE_RANK"] == "0":
        serve_store(address, int(os.environ["MASTER_PORT"]))
    if module.startswith("deepspeed.") and (_STORES or os.environ["NODE_RANK"] != "0"):
        # As under torchrun, rank 0 then joins that store and starts none.
        os.environ.update(TORCHELASTIC_USE_AGENT_STORE="True", TORCHELASTIC_RESTART_COUNT="0")


def main() -> None:
    del sys.argv[0]
    module, address = sys.argv[0], os.environ.get("MASTER_ADDR", "")
    if network.is_loopback(address):
        _prepare(module, address)
    runpy.run_module(module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
