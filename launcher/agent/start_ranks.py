"""Becomes a program, or DeepSpeed's launcher for it, with the facts that only the node knows filled in.

python -m launcher.agent.start_ranks python|deepspeed PROCESSES (SCRIPT | -m MODULE) [ARGUMENT ...]
"""

from __future__ import annotations

import base64
import json
import os
import sys


def _one_process(program: list[str]) -> list[str]:
    os.environ.update(RANK=os.environ["NODE_RANK"], WORLD_SIZE=os.environ["NNODES"], LOCAL_RANK="0")
    return program


def _deepspeed(program: list[str], processes: int) -> list[str]:
    """Returns the half of `deepspeed` that runs on each node. The other half only reaches the nodes, by ssh."""
    # DeepSpeed overwrites CUDA_VISIBLE_DEVICES with these, so they must be the GPUs that the job was given.
    given = [name for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name]
    devices = given[:processes] if len(given) >= processes else [str(n) for n in range(processes)]
    world = {f"node-{node}": devices for node in range(int(os.environ["NNODES"]))}
    flags = ["--module"] if program[0] == "-m" else []
    return [
        *("-m", "launcher.workloads.loopback", "deepspeed.launcher.launch"),
        "--world_info=" + base64.urlsafe_b64encode(json.dumps(world).encode()).decode(),
        "--node_rank=" + os.environ["NODE_RANK"],
        "--master_addr=" + os.environ["MASTER_ADDR"],
        "--master_port=" + os.environ["MASTER_PORT"],
        *("--no_local_rank", "--log_level=warning", *flags, "--", *program[len(flags) :]),
    ]


def main() -> None:
    launcher, processes, *program = sys.argv[1:]
    # torchrun sets these two, and scripts rely on them.
    os.environ.update(LOCAL_WORLD_SIZE=processes, GROUP_RANK=os.environ["NODE_RANK"])
    arguments = _deepspeed(program, int(processes)) if launcher == "deepspeed" else _one_process(program)
    os.execv(sys.executable, [sys.executable, *arguments])


if __name__ == "__main__":
    main()
