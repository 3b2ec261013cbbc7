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
    from transformers.trainer_callback import CallbackHandler

    counts = {"tokens": 0, "positions": 0}
    on_step_begin, training_step = CallbackHandler.on_step_begin, Trainer.training_step

    def before_step(handler: Any, args: Any, state: Any, *rest: Any, **kwargs: Any) -> Any:
        if not state.global_step:
            report()
        if state.global_step + 1 == state.max_steps:
            # The last step is not timed, and its fewer rows would be compiled anew.
            torch.compiler.set_stance("force_eager")
        # This also drops the passes of any trial before the first step.
        counts.update(tokens=0, positions=0)
        return on_step_begin(handler, args, state, *rest, **kwargs)

    def counting(trainer: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        counts["tokens"] += int((inputs["input_ids"] != PAD_TOKEN).sum())
        counts["positions"] += inputs["input_ids"].numel()
        return training_step(trainer, model, inputs, *args, **kwargs)

    def after_step(*_: object) -> None:
        report(**counts, graphs=counters["stats"]["unique_graphs"])

    CallbackHandler.on_step_begin, Trainer.training_step = before_step, counting
    register_optimizer_step_post_hook(after_step)
