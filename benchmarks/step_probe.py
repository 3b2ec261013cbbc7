"""Runs inside each contestant: reports to the benchmark, then waits for its next turn."""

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
    """Reports as training begins and after each step, with the tokens and positions of that step.

    It counts outside the model, where it breaks no compiled graph. Every contestant is built on `Trainer`.
    """
    sys.modules.setdefault("deepspeed", None)  # type: ignore[arg-type]
    import torch
    from torch._dynamo.utils import counters
    from torch.optim.optimizer import register_optimizer_step_post_hook
    from transformers import Trainer

    counts = {"tokens": 0, "positions": 0}
    training_step = Trainer.training_step

    def counting(trainer: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if not _line.cache_info().currsize:
            report()
        counts["tokens"] += int((inputs["input_ids"] != PAD_TOKEN).sum())
        counts["positions"] += inputs["input_ids"].numel()
        if trainer.state.global_step + 1 == trainer.state.max_steps:
            # The last step is not timed, and its fewer rows would be compiled anew.
            torch.compiler.set_stance("force_eager")
        return training_step(trainer, model, inputs, *args, **kwargs)

    def after_step(*_: object) -> None:
        if counts["positions"]:
            report(**counts, graphs=counters["stats"]["unique_graphs"])
            counts.update(tokens=0, positions=0)

    Trainer.training_step = counting
    register_optimizer_step_post_hook(after_step)
