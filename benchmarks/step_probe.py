"""Runs inside each contestant of training.py: reports to the benchmark, then waits for its next turn."""

import json
import os
import socket
import sys
from functools import cache
from typing import Any

PAD_TOKEN = 0


@cache
def _line() -> socket.socket:
    line = socket.socket(socket.AF_UNIX)
    line.connect(os.environ["BENCHMARK_SOCKET"])
    return line


def report(**counts: int) -> None:
    _line().sendall(json.dumps({"pid": os.getpid(), **counts}).encode() + b"\n")
    if not _line().recv(1):
        raise SystemExit("the benchmark has ended")


def watch_steps() -> None:
    """Report as training begins and after each step, with the tokens and positions of that step."""
    sys.modules.setdefault("deepspeed", None)  # type: ignore[arg-type]
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook

    counts = {"tokens": 0, "positions": 0}
    embed = torch.nn.Embedding.forward

    def counting(module: Any, ids: torch.Tensor) -> torch.Tensor:
        if torch.is_grad_enabled():
            if not _line.cache_info().currsize:
                report()
            counts["tokens"] += int((ids != PAD_TOKEN).sum())
            counts["positions"] += ids.numel()
        return embed(module, ids)

    def after_step(*_: object) -> None:
        report(**counts)
        counts.update(tokens=0, positions=0)

    torch.nn.Embedding.forward = counting
    register_optimizer_step_post_hook(after_step)
