"""Divides tasks among nodes and workers. A finished task leaves a receipt, so that a rerun skips it."""

import errno
import hashlib
import json
import multiprocessing
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from launcher.agent.files import remove_partial_files, write_json
from launcher.settings.sharded import ShardedSettings
from launcher.workloads.cores import usable_cores
from launcher.workloads.stage_run import StageRun, WorkloadError

T = TypeVar("T")
S = TypeVar("S", bound=ShardedSettings)

_HEARTBEAT_SECONDS = 1.0
_POLL_SECONDS = 0.2


class StopRequestedError(Exception):
    """The job is about to be ended. Finished tasks are kept."""


@dataclass(frozen=True)
class Result:
    files: Sequence[Path]
    """The task wrote these files. If one goes missing, the task runs again."""
    figures: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Task:
    name: str
    """The name must be unique in the stage, and valid as a file name."""
    work: Callable[[], Result]
    """This is pickled for a worker process, so it must be a `partial` of a module-level function."""
    depends_on: object = None
    """This JSON holds whatever decides the result. When it changes, the task runs again."""


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def with_heartbeat(run: StageRun[Any], items: Iterable[T]) -> Iterator[T]:
    """Yields the items while it sends heartbeats to the agent. Raises when the agent asks for a stop."""
    due = 0.0
    for item in items:
        if time.monotonic() >= due:
            due = time.monotonic() + _HEARTBEAT_SECONDS
            run.heartbeat()
            raise_if_stop_requested(run)
        yield item


def raise_if_stop_requested(run: StageRun[Any]) -> None:
    if run.stop_requested():
        raise StopRequestedError


@dataclass(frozen=True)
class Node:
    run: StageRun[Any]
    rank: int
    count: int

    @property
    def sees_all_shards(self) -> bool:
        return self.count == 1 or self.run.shared_storage

    @property
    def writes_report(self) -> bool:
        """Says whether this node is one that calls `collect` and `write_report`."""
        return self.rank == 0 or not self.sees_all_shards

    def require_shared_storage(self, purpose: str, cure: str) -> None:
        if not self.sees_all_shards:
            raise WorkloadError(f"{purpose} needs nodes that share a disk. Set run.nodes=1, or {cure}.")

    def share(self, tasks: Sequence[Task], *, workers: int | None = None) -> None:
        """Runs this node's part of the tasks. `workers` is the stage's default for `run.workers`."""
        mine = tasks[self.rank :: self.count]
        pending = [task for task in mine if self._figures(task) is None]
        done = len(mine) - len(pending)
        if done:
            print(f"{done} of {len(mine)} shards on this node are finished already", flush=True)
        for task, result in _run_tasks(pending, self.run.settings.run.workers or workers):
            self._write_receipt(task, result)
            done += 1
            print(f"finished {task.name} ({done} of {len(mine)})", flush=True)
            if self.rank == 0:
                self.run.log_metrics(done, total_steps=len(mine))

    def once(self, task: Task) -> dict[str, Any]:
        """Runs a task whose result every node needs. The first node runs it, and the others wait."""
        if self.writes_report and self._figures(task) is None:
            self._write_receipt(task, task.work())
        return self._wait_for(task)

    def collect(self, tasks: Sequence[Task]) -> list[dict[str, Any]]:
        """Waits for the results of all tasks, or of this node's if the nodes share no disk."""
        return [
            self._wait_for(task)
            for task in (tasks if self.sees_all_shards else tasks[self.rank :: self.count])
        ]

    def write_report(self, content: dict[str, object]) -> Path:
        self.run.require_newest_attempt()
        remove_partial_files(self.run.output_dir)
        path = self.run.output_dir / (
            "report.json" if self.sees_all_shards else f"report-node{self.rank}.json"
        )
        write_json(path, content)
        return path

    def _wait_for(self, task: Task) -> dict[str, Any]:
        while (figures := self._figures(task)) is None:
            time.sleep(next(with_heartbeat(self.run, [_POLL_SECONDS])))
        return figures

    def _receipt(self, task: Task) -> Path:
        return self.run.checkpoint_dir / "receipts" / f"{task.name}.json"

    def _write_receipt(self, task: Task, result: Result) -> None:
        self.run.require_newest_attempt()
        files = {str(file.relative_to(self.run.folder)): file.stat().st_size for file in result.files}
        content = {"depends_on": digest(task.depends_on), "files": files, "figures": dict(result.figures)}
        write_json(self._receipt(task), content)

    def _figures(self, task: Task) -> dict[str, Any] | None:
        try:
            receipt = json.loads(self._receipt(task).read_bytes())
            whole = all((self.run.folder / name).stat().st_size == n for name, n in receipt["files"].items())
        except (FileNotFoundError, ValueError):
            return None
        return (
            dict(receipt["figures"]) if whole and receipt["depends_on"] == digest(task.depends_on) else None
        )


def _run_tasks(tasks: Sequence[Task], workers: int | None) -> Iterator[tuple[Task, Result]]:
    cores = usable_cores()
    workers = min(workers or cores, len(tasks))
    if workers <= 1:
        yield from ((task, task.work()) for task in tasks)
        return
    # Otherwise each worker's tokenizer starts a thread for every core.
    os.environ.setdefault("RAYON_NUM_THREADS", str(max(1, cores // workers)))
    earlier = set(multiprocessing.active_children())
    # A fork would inherit the locks of the libraries' threads.
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        futures = {pool.submit(task.work): task for task in tasks}
        try:
            for future in as_completed(futures):
                yield futures[future], future.result()
        except BaseException as error:
            # A shard can take hours, and the error should not wait for it.
            for worker in set(multiprocessing.active_children()) - earlier:
                worker.terminate()
            if isinstance(error, BrokenProcessPool):
                raise WorkloadError("a worker was killed, perhaps for memory. Lower run.workers.") from None
            raise


def is_disk_full(error: Exception) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def run_on_node(work: Callable[[StageRun[S], Node], None], run: StageRun[S]) -> None:
    """Runs a data stage's work, which ends early and cleanly if the agent asks."""
    try:
        work(run, Node(run, int(os.environ.get("NODE_RANK", "0")), int(os.environ.get("NNODES", "1"))))
    except StopRequestedError:
        print("stopping as asked; finished shards are kept", flush=True)
        run.mark_paused()
    except OSError as error:
        if not is_disk_full(error):
            raise
        raise WorkloadError(f"the disk under {run.output_dir} is full. Make room, then resume.") from None
