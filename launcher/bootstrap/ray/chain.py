"""The Ray job's entry point puts the run folder in place, then runs the stages in turn.

It tells the launcher how things stand in progress.json:
{"format": 1, "job_id", "stages": {<name>: {"state", "reason", "record"}}}, where `record` is the agent's status.json.
"""

import json
import shutil
import signal
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import ray

from launcher.agent import cancellation, privacy, records
from launcher.agent.files import write_atomically
from launcher.agent.records import State
from launcher.bootstrap.ray.gang import Gang, StageError
from launcher.bootstrap.ray.layout import (
    BOARD,
    CHAIN_FILE,
    PROGRESS_FILE,
    RUN_ARCHIVE,
    link_name,
    stop_now_uri,
)
from launcher.bootstrap.ray.node_actor import unpack


class StoppedError(Exception):
    pass


class Chain:
    def __init__(self, spec: Mapping[str, Any], secrets: Mapping[str, str], board: Path) -> None:
        self._spec, self._secrets, self._board = spec, secrets, board
        self._folder = Path(spec["folder"])
        self._stages: dict[str, dict[str, Any]] = {
            stage["name"]: {"state": State.PENDING, "reason": ""} for stage in spec["stages"]
        }
        self._published = ""
        self._stopped = False
        signal.signal(signal.SIGTERM, self._stop)

    def _stop(self, number: int, frame: object) -> None:
        self._stopped = True

    def run(self) -> bool:
        """Runs the stages, and returns whether they all succeeded."""
        keep_going = self._spec["dependency"] == "afterany"
        first = self._spec["stages"][0]["name"]
        for job_id in self._spec["after"]:
            if not self._wait_for(job_id, first) and not keep_going:
                self._note(first, State.SKIPPED, f"{job_id} did not succeed, and dependency=afterok")
                return False
        succeeded = True
        for stage in self._spec["stages"]:
            if succeeded or keep_going:
                succeeded &= self._run_stage(stage)
        return succeeded

    def _wait_for(self, job_id: str, stage: str) -> bool:
        from ray.job_submission import JobStatus, JobSubmissionClient

        client = JobSubmissionClient()
        while not (status := client.get_job_status(job_id)).is_terminal():
            self._tick(stage, State.PENDING, f"waiting for {job_id}")
            time.sleep(1)
        return bool(status == JobStatus.SUCCEEDED)

    def _run_stage(self, stage: Mapping[str, Any]) -> bool:
        name = stage["name"]
        secrets = {key: value for key, value in self._secrets.items() if key in stage["secrets"]}
        tick = partial(self._tick, name)
        gang = Gang(self._folder / name, stage["nodes"], stage["bundle"], self._spec["python"], secrets, tick)
        try:
            if self._spec["visit_nodes"]:
                succeeded = gang.visit(self._spec["visit_nodes"], Path(RUN_ARCHIVE).read_bytes())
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
            self._take_last_checkpoint(stage)
            raise StoppedError
        self._note(stage, state, reason)

    def _take_last_checkpoint(self, stage: str) -> None:
        """Nothing but `cancel` or `ray job stop` stops a job, and the agents learn of it from the run folder."""
        stop_now = stop_now_uri(self._spec["job_id"])
        grace = 0 if _take(stop_now) else self._spec["grace_period"]

        def poll() -> list[dict[str, Any] | None]:
            if _take(stop_now):
                cancellation.mark(self._folder, 0)
            return [records.read_record(self._folder / stage)]

        with suppress(OSError):
            cancellation.mark(self._folder, grace)
            cancellation.wait_for_checkpoints(poll, grace)
        if records.is_final(record := records.read_record(self._folder / stage)) and record:
            self._note(stage, State(record["state"]), record["reason"])

    def _note(self, stage: str, state: State, reason: str) -> None:
        if (state, reason) != (self._stages[stage]["state"], self._stages[stage]["reason"]):
            print(f"{stage} {state}{': ' if reason else ''}{reason}", flush=True)
        record = records.read_record(self._folder / stage)
        if record:
            record["metrics"] = records.latest_metrics(self._folder / stage)
        self._stages[stage] = {"state": state, "reason": reason, "record": record}
        text = json.dumps({"format": 1, "job_id": self._spec["job_id"], "stages": self._stages})
        if text != self._published:
            # A disk that is full for a moment must not end the stage.
            with suppress(OSError):
                write_atomically(self._folder / PROGRESS_FILE, text)
                self._published = text
        self._mark(stage, state)

    def _mark(self, stage: str, state: State) -> None:
        mark = self._board / f"{stage}.{state}"
        with suppress(OSError):
            if earlier := next(self._board.glob(f"{stage}.*"), None):
                earlier.rename(mark)
            else:
                self._board.mkdir(parents=True, exist_ok=True)
                mark.touch()


def _install(folder: Path) -> None:
    """Unpacks the run folder, unless the submitting machine shares it. A resumed run goes over the old one."""
    chain = folder / CHAIN_FILE
    if chain.exists():
        if chain.read_bytes() != Path(CHAIN_FILE).read_bytes():
            (folder / cancellation.FILE).unlink(missing_ok=True)
            unpack(Path(RUN_ARCHIVE).read_bytes(), folder)
        return
    draft = folder.with_name(f".{folder.name}.draft")
    try:
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(mode=0o700, parents=True)
        copy = draft / folder.name
        copy.mkdir()
        unpack(Path(RUN_ARCHIVE).read_bytes(), copy)
        for sources in filter(None, map(privacy.Sources.read, filter(Path.is_dir, copy.iterdir()))):
            privacy.close(copy, sources.elsewhere)
        copy.rename(folder)
        draft.rmdir()
    except OSError as error:
        sys.exit(
            f"error: the cluster cannot write {folder}: {error.strerror or error}. Set cluster.results_dir"
        )


def _take(uri: str) -> bytes:
    """Reads an uploaded package and deletes it, so that it is in the memory of this job's processes alone."""
    from ray.experimental.internal_kv import _internal_kv_del, _internal_kv_get

    content = _internal_kv_get(uri)
    _internal_kv_del(uri)
    return bytes(content or b"")


def main() -> int:
    spec = json.loads(Path(CHAIN_FILE).read_bytes())
    session = ray.init(log_to_driver=False).address_info["session_dir"]
    secrets = json.loads(_take(spec["secrets_uri"]) or "{}")
    _install(Path(spec["folder"]))
    link = Path(session, "logs", link_name(spec["job_id"]))
    link.parent.mkdir(exist_ok=True)
    link.unlink(missing_ok=True)
    link.symlink_to(spec["folder"])
    board = Path(session, "logs", BOARD, spec["job_id"])
    try:
        return 0 if Chain(spec, secrets, board).run() else records.EXIT_FAILED
    except StoppedError:
        return records.EXIT_INTERRUPTED


if __name__ == "__main__":
    sys.exit(main())
