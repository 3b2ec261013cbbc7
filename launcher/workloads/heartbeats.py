"""Heartbeats for work that happens inside a library's one long call."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from launcher.workloads.stage_run import StageRun

_INTERVAL = 2.0
# Well above what the watching thread itself uses, and below what reading a slow disk does.
_LEAST_CPU_SECONDS = 0.01


@contextmanager
def while_computing(run: StageRun[Any]) -> Iterator[None]:
    """Beat as long as this process uses the CPU. Not for work on a GPU, where a hung process spins."""
    done = threading.Event()

    def watch() -> None:
        used = time.process_time()
        while not done.wait(_INTERVAL):
            if time.process_time() - used > _LEAST_CPU_SECONDS:
                run.heartbeat()
            used = time.process_time()

    run.heartbeat()
    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def on_each_pass(run: StageRun[Any], model: Any) -> None:
    """Beat whenever the model is called, also from inside `generate`."""
    last = -_INTERVAL

    def beat(*_: object) -> None:
        nonlocal last
        if time.monotonic() - last >= _INTERVAL:
            last = time.monotonic()
            run.heartbeat()

    model.get_input_embeddings().register_forward_pre_hook(beat)
    if (head := model.get_output_embeddings()) is not None:
        head.register_forward_pre_hook(beat)
