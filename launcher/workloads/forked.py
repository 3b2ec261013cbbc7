"""Maps a function over batches on several cores, with the results and errors of doing so in turn."""

import gc
import multiprocessing
import os
import signal
import sys
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Generic, TypeVar

T = TypeVar("T")
R = TypeVar("R")

SECONDS_ALONE = 0.5
"""Work that is over this soon starts no process."""

_THREADS_SWITCH = "TOKENIZERS_PARALLELISM"


def forked_map(work: Callable[[T], R], batches: Iterable[T], cores: int) -> Generator[tuple[T, R]]:
    """Yields each batch with its result, in order. It reads at most one batch a core ahead, and one more.

    Workers are forks, so they share the tokenizer and import nothing. `work` must not use torch or write
    anything. A batch whose worker fails or is killed is done again here, so any error is raised here, in its turn.
    """
    batches, until = iter(batches), time.monotonic() + SECONDS_ALONE
    for batch in batches:
        yield batch, work(batch)
        # macOS's own libraries do not survive a fork.
        if cores > 1 and sys.platform == "linux" and time.monotonic() >= until:
            break
    workers: list[_Worker[T, R]] = []
    busy: deque[tuple[T, _Worker[T, R]]] = deque()
    try:
        for batch in batches:
            # Once this process is the slower side, a further worker would only take memory.
            if not busy or (len(workers) < cores and not busy[0][1].is_done):
                workers.append(worker := _Worker(work, [other.pipe for other in workers]))
                finished = []
            else:
                earlier, worker = busy.popleft()
                finished = [(earlier, worker.result_for(earlier))]
            worker.send(batch)
            busy.append((batch, worker))
            yield from finished
        yield from ((batch, worker.result_for(batch)) for batch, worker in busy)
    finally:
        for worker in workers:
            worker.end()


class _Worker(Generic[T, R]):
    """Works on one batch at a time, so that neither side can wait for the other on a full pipe."""

    def __init__(self, work: Callable[[T], R], other_pipes: Sequence[Connection]) -> None:
        self._work = work
        self.pipe, theirs = multiprocessing.Pipe()
        self._pid: int | None = None
        # A fork has none of the tokenizer's threads, and must not wait for them.
        before, os.environ[_THREADS_SWITCH] = os.environ.get(_THREADS_SWITCH), "false"
        with suppress(OSError):  # A limit on processes or memory leaves the work to this one.
            self._pid = os.fork()
        if self._pid == 0:
            try:
                _serve(work, theirs, [self.pipe, *other_pipes])
            finally:
                os._exit(0)
        theirs.close()
        if before is None:
            del os.environ[_THREADS_SWITCH]
        else:
            os.environ[_THREADS_SWITCH] = before

    @property
    def is_done(self) -> bool:
        return self.pipe.poll()

    def send(self, batch: T) -> None:
        with suppress(OSError):
            self.pipe.send(batch)

    def result_for(self, batch: T) -> R:
        with suppress(EOFError, OSError):
            result: R = self.pipe.recv()
            return result
        return self._work(batch)

    def end(self) -> None:
        self.pipe.close()
        if self._pid:
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(self._pid, signal.SIGKILL)
                os.waitpid(self._pid, 0)


def _serve(work: Callable[[T], R], pipe: Connection, parents_pipes: Sequence[Connection]) -> None:
    """Runs until anything fails, as reading does once the parent is gone."""
    gc.freeze()  # Collecting what was inherited would copy its pages, and might free the parent's tensors.
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for inherited in parents_pipes:
        inherited.close()
    while True:
        pipe.send(work(pipe.recv()))
