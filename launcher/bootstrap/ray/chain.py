"""The Ray job's entry point puts the run folder in place, then runs each stage as soon as its edges allow.

A run of a sweep has its job's id as an argument, and finds its folder in the sweep's package.
"""

import fcntl
import io
import json
import os
import shutil
import signal
import sys
import tarfile
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

import ray

from launcher.agent import cancellation, contract, privacy, records
from launcher.agent.graph import next_turns
from launcher.agent.records import State
from launcher.bootstrap import prefetch_process
from launcher.bootstrap.ray import head, sweep_archive
from launcher.bootstrap.ray.gang import Gang, StageError
from launcher.bootstrap.ray.layout import (
    ALIVE,
    BOARD,
    CHAIN_FILE,
    RUN_ARCHIVE,
    SWEEP_ARCHIVE,
    link_name,
    stop_now_uri,
)
from launcher.bootstrap.ray.node_actor import unpack
from launcher.bootstrap.ray.progress import Progress
from launcher.bootstrap.ray.sizing import enlarged

_POLL_SECONDS = 0.2


class StoppedError(Exception):
    pass


class Chain:
    """Each running stage has a thread. The main one gives out the turns, and hears of a stop."""

    def __init__(
        self, spec: Mapping[str, Any], secrets: Mapping[str, str], session: Path, archive: bytes
    ) -> None:
        self._spec, self._secrets, self._session, self._archive = spec, secrets, session, archive
        self._folder = Path(spec["folder"])
        self._stages = {stage["name"]: stage for stage in spec["stages"]}
        self._edges = {name: stage["needs"] for name, stage in self._stages.items()}
        board = session / "logs" / BOARD / spec["job_id"]
        self._note = Progress(spec["job_id"], self._stages, self._folder, board).note
        self._stopped = False
        self._must_end = threading.Event()
        signal.signal(signal.SIGTERM, self._stop)

    def _stop(self, number: int, frame: object) -> None:
        self._stopped = True

    def run(self) -> bool:
        """Runs the stages, and returns whether they all succeeded."""
        for job_id in self._spec["after"]:
            if not self._wait_for(job_id) and self._spec["dependency"] == "afterok":
                self._skip(dict.fromkeys(self._stages, job_id))
                return False
        if self._spec.get("prefetch") and (refusal := self._fetch_ahead()):
            for name, stage in self._stages.items():
                holds_devices = stage["bundle"].keys() & {"GPU", "neuron_cores"}
                self._note(name, State.FAILED if holds_devices else State.SKIPPED, f"not started: {refusal}")
            return False
        with ThreadPoolExecutor(len(self._stages)) as threads:
            try:
                return self._run_stages(threads)
            finally:
                self._must_end.set()

    def _wait_for(self, job_id: str) -> bool:
        """The point of a sweep has no job until the sweep's own submits it."""
        feeder = self._spec["after_feeders"].get(job_id)
        while True:
            may_come = feeder and head.status_of(feeder) in ALIVE
            status = head.status_of(job_id)
            if status not in ALIVE and (status or not may_come):
                return status == "SUCCEEDED"
            self._heed_stop([])
            for stage in (stage for stage, needs in self._edges.items() if not needs):
                self._note(stage, State.PENDING, f"waiting for {job_id}")
            time.sleep(1)

    def _fetch_ahead(self) -> str | None:
        """Fills the hub's cache before any node is reserved. Returns why the hub has refused, if it has."""

        def tick() -> None:
            self._heed_stop([])
            for stage in (stage for stage, needs in self._edges.items() if not needs):
                self._note(stage, State.PENDING, "waiting for the head to fetch from the hub")

        # Unless the launch brings a token, the workers may have one that the head lacks.
        env, doubts_access = {**os.environ, **self._secrets}, "HF_TOKEN" not in self._secrets
        folders, runtime = [self._folder], self._folder / contract.RUNTIME_FILE
        try:
            # A sweep's runs take turns, so that each finds what the others have fetched, and the head's memory lasts.
            with (self._session / f"{self._spec['sweep'] or self._spec['job_id']}.fetching").open(
                "w"
            ) as turn:
                while not _try_to_lock(turn):
                    tick()
                    time.sleep(_POLL_SECONDS)
                return prefetch_process.fetch(folders, runtime, env, folders, tick, doubts_access)
        except OSError as error:
            print(f"warning: nothing was fetched, so the stages will try: {error}", flush=True)
            return None

    def _run_stages(self, threads: ThreadPoolExecutor) -> bool:
        running: dict[str, Future[bool]] = {}
        ended: dict[str, bool] = {}
        while len(ended) < len(self._stages):
            self._heed_stop(list(running))
            due = next_turns(self._edges, running, ended, self._spec["dependency"])
            self._skip(due.skipped)
            ended |= dict.fromkeys(due.skipped, False)
            running |= {stage: threads.submit(self._run_stage, self._stages[stage]) for stage in due.ready}
            wait(running.values(), _POLL_SECONDS, FIRST_COMPLETED)
            for stage in [stage for stage, thread in running.items() if thread.done()]:
                ended[stage] = running.pop(stage).result()
        return all(ended.values())

    def _skip(self, at_fault: Mapping[str, str]) -> None:
        for stage, earlier in at_fault.items():
            # Where the launcher shares the run folder, an agent hears of `cancel` before this job does.
            if cancellation.grace_of(self._folder) is None:
                self._note(stage, State.SKIPPED, f"{earlier} did not succeed, and dependency=afterok")
            else:
                self._note(stage, State.CANCELLED, cancellation.REASON)

    def _run_stage(self, stage: Mapping[str, Any]) -> bool:
        name = stage["name"]
        secrets = {key: value for key, value in self._secrets.items() if key in stage["secrets"]}
        tick = partial(self._tick, name)
        bundle = stage["bundle"]
        if wanted := stage.get("wanted"):
            bundle = enlarged(bundle, wanted, stage["nodes"], ray.nodes())
        gang = Gang(self._folder / name, stage["nodes"], bundle, self._spec["python"], secrets, tick)
        try:
            if self._spec["visit_nodes"]:
                succeeded = gang.visit(self._spec["visit_nodes"], self._archive)
            else:
                succeeded = gang.run(self._spec["max_restarts"])
        except StageError as error:
            self._note(name, State.FAILED, str(error))
            return False
        record = records.read_record(self._folder / name) or {}
        if State(record.get("state", State.PENDING)).is_over:
            self._note(name, State(record["state"]), record.get("reason", ""))
        else:
            self._note(name, State.FAILED, "the agent ended and recorded no outcome; see its log")
        return succeeded

    def _tick(self, stage: str, state: State, reason: str) -> None:
        if self._stopped:
            # The stage keeps its nodes until all have taken their last checkpoints.
            self._must_end.wait()
        if self._must_end.is_set():
            if records.is_final(record := records.read_record(self._folder / stage)) and record:
                self._note(stage, State(record["state"]), record["reason"])
            raise StoppedError
        self._note(stage, state, reason)

    def _heed_stop(self, running: Sequence[str]) -> None:
        """Nothing but `cancel` or `ray job stop` stops a job, and the agents learn of it from the run folder."""
        if not self._stopped:
            return
        stop_now = stop_now_uri(self._spec["job_id"])
        grace = 0 if head.take(stop_now) else self._spec["grace_period"]

        def poll() -> list[dict[str, Any] | None]:
            if head.take(stop_now):
                cancellation.mark(self._folder, 0)
            return [records.read_record(self._folder / stage) for stage in running]

        with suppress(OSError):
            cancellation.mark(self._folder, grace)
            cancellation.wait_for_checkpoints(poll, grace)
        raise StoppedError


def _try_to_lock(file: IO[str]) -> bool:
    with suppress(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def _install(folder: Path, archive: bytes, chain: bytes) -> None:
    """Unpacks the run folder, unless the submitting machine shares it. A resumed run goes over the old one."""
    if (folder / CHAIN_FILE).exists():
        if (folder / CHAIN_FILE).read_bytes() != chain:
            (folder / cancellation.FILE).unlink(missing_ok=True)
            unpack(archive, folder)
        return
    draft = folder.with_name(f".{folder.name}.draft")
    try:
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(mode=0o700, parents=True)
        copy = draft / folder.name
        copy.mkdir()
        unpack(archive, copy)
        for sources in filter(None, map(privacy.Sources.read, filter(Path.is_dir, copy.iterdir()))):
            privacy.close(copy, sources.elsewhere)
        copy.rename(folder)
        draft.rmdir()
    except OSError as error:
        sys.exit(
            f"error: the cluster cannot write {folder}: {error.strerror or error}. Set cluster.results_dir"
        )


def _own_files(job_id: str | None = None) -> tuple[bytes, bytes]:
    """Returns the run's archive and its chain.json, from the job's package."""
    if not job_id:
        return Path(RUN_ARCHIVE).read_bytes(), Path(CHAIN_FILE).read_bytes()
    archive = sweep_archive.run_archive(Path(SWEEP_ARCHIVE), job_id)
    with tarfile.open(fileobj=io.BytesIO(archive)) as run:
        chain = run.extractfile(f"./{CHAIN_FILE}")
        assert chain is not None
        return archive, chain.read()


def main() -> int:
    archive, chain = _own_files(*sys.argv[1:])
    spec = json.loads(chain)
    session = ray.init(log_to_driver=False).address_info["session_dir"]
    secrets = json.loads(head.take(spec["secrets_uri"]) or "{}")
    _install(Path(spec["folder"]), archive, chain)
    link = Path(session, "logs", link_name(spec["job_id"]))
    link.parent.mkdir(exist_ok=True)
    link.unlink(missing_ok=True)
    link.symlink_to(spec["folder"])
    try:
        return 0 if Chain(spec, secrets, Path(session), archive).run() else records.EXIT_FAILED
    except StoppedError:
        return records.EXIT_INTERRUPTED


if __name__ == "__main__":
    sys.exit(main())
