"""Sends heartbeats during work that happens inside a library's one long call."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

from launcher.workloads.stage_run import StageRun

_INTERVAL = 2.0
# Well above what the watching thread itself uses, and below what reading a slow disk does.
_LEAST_CPU_SECONDS = 0.01


def while_computing(run: StageRun[Any]) -> AbstractContextManager[None]:
    """Sends heartbeats while this process uses the CPU. It is unfit for work on a GPU, where a hung process spins."""
    return _while_changing(run, time.process_time, _LEAST_CPU_SECONDS)


def while_growing(run: StageRun[Any], folder: Path) -> AbstractContextManager[None]:
    """Sends heartbeats while the folder grows. Writing a large model can take longer than a hang is allowed to."""

    def size() -> float:
        total = 0
        with suppress(OSError):  # files come and go
            for path in folder.rglob("*"):
                total += path.stat().st_size
        return total

    return _while_changing(run, size, 0)


@contextmanager
def _while_changing(run: StageRun[Any], measure: Callable[[], float], least: float) -> Iterator[None]:
    done = threading.Event()

    def watch() -> None:
        before = measure()
        while not done.wait(_INTERVAL):
            if abs((now := measure()) - before) > least:
                run.heartbeat()
            before = now

    run.heartbeat()
    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def on_each_pass(run: StageRun[Any], model: Any) -> None:
    """Sends a heartbeat whenever the model is called, also from inside `generate`."""
    last = -_INTERVAL

    def beat(*_: object) -> None:
        nonlocal last
        if time.monotonic() - last >= _INTERVAL:
            last = time.monotonic()
            run.heartbeat()

    model.get_input_embeddings().register_forward_pre_hook(beat)
    if (head := model.get_output_embeddings()) is not None:
        head.register_forward_pre_hook(beat)
