"""The container's entry point lays out the run folder, runs the agent, and keeps S3 up to date."""

from __future__ import annotations

import importlib.util
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from launcher.agent import contract, process_tree, records
from launcher.agent.budget import Meter
from launcher.agent.group import Group, GroupError, Message
from launcher.agent.ledger import Ledger
from launcher.agent.notifying import Notifier
from launcher.agent.records import State
from launcher.bootstrap.sagemaker.aws import delete_secret
from launcher.bootstrap.sagemaker.host import SCRATCH, Host
from launcher.bootstrap.sagemaker.workspace import Workspace
from validations.errors import LauncherError

_FAILURE = Path("/opt/ml/output/failure")
_JOIN_SECONDS = 1800
"""Hosts start apart, and their names do not resolve at first."""
_PUBLISH_SECONDS = 5
_FETCH_SECONDS = 2
"""A slow S3 may take no more than this from the time for a checkpoint."""


class Entry:
    def __init__(self, stage: str, started: float) -> None:
        self.host = Host.read()
        self.group = Group(self.host.rank, len(self.host.hosts))
        self.workspace = Workspace(stage, self.group.leads)
        # The messages go from here, since a stage has succeeded only once its results are in S3.
        own = {contract.HELD_SINCE: repr(started), contract.NOTIFIES: "0"}
        self.environment = self.host.environment() | own
        space = self.workspace
        is_metered = self.group.leads and space.spec.budget
        self._meter = Meter(space.stage_dir, space.spec, self.group.size, started) if is_metered else None
        self.agent: subprocess.Popen[bytes] | None = None
        self._fatal = ""
        """This says why this process has ended the agent, if it has."""
        signal.signal(signal.SIGTERM, self._terminate)

    def _terminate(self, number: int, frame: object) -> None:
        if self.agent is None:
            os._exit(records.EXIT_INTERRUPTED)
        # `cancel` has written how long the program may take. S3 is not called within a handler.
        threading.Thread(target=self._pass_on, args=[self.agent, number], daemon=True).start()

    def _pass_on(self, agent: subprocess.Popen[bytes], number: int) -> None:
        fetch = threading.Thread(target=self._fetch_cancellation, daemon=True)
        fetch.start()
        fetch.join(_FETCH_SECONDS)
        agent.send_signal(number)

    def _fetch_cancellation(self) -> None:
        with suppress(LauncherError, OSError):
            self.workspace.bring_cancellation()

    def run(self) -> tuple[int, str]:
        """Returns the exit status, and the reason for one that is not 0."""
        space, status = self.workspace, records.EXIT_FAILED
        problem = self._meet()
        if not self.group.leads and (problem or not space.has_work):
            return status if problem else 0, problem
        urls = self.environment if self.group.leads else {}
        notifier = Notifier(space.stage_dir, space.spec, urls, space.board, self._warn)
        if problem := problem or self._together(self._exchange_spend) or self._fill():
            self._record_failure(problem)
        else:
            notifier.start()
            status = self._supervise()
            # SIGKILL may come during the uploads, and the attempt must be on record by then.
            self._publish_progress()
            problem = self._together(self._send_results)
            if self._fatal:
                status = records.EXIT_FAILED
                self._record_failure(self._fatal)
            elif problem and not status:
                status = records.EXIT_FAILED
                self._record_failure(f"its results did not reach S3: {problem}")
        with suppress(LauncherError, OSError):
            self._exchange_spend(is_over=True)
        # SageMaker ends all hosts once one has failed, so none leaves before the outcome is published.
        if unpublished := self._together(lambda: space.publish(outcome_too=True)):
            status, problem = status or records.EXIT_FAILED, problem or unpublished
        record = records.read_record(space.stage_dir) or {}
        self._notify(notifier, record, unpublished)
        is_last = space.stage == space.manifest.last_stage
        if self.group.leads and is_last and space.secret_name and records.is_final(record):
            # The role may lack the right, and `status` then deletes it.
            with suppress(LauncherError):
                delete_secret(space.secret_name, space.region)
        shared = self._share(
            record.get("reason", "") if State(record.get("state", "pending")).is_over else ""
        )
        return status, shared or problem or f"the agent ended with status {status}; see the log"

    def _meet(self) -> str:
        """Joins the other hosts by the run's secret. If that fails or is needless, the first goes on by itself."""
        space, problem = self.workspace, ""
        try:
            space.bring_state()
            self.environment.update(space.secrets(self.group.size))
        except (LauncherError, OSError) as error:
            problem = f"{self.host.hosts[self.host.rank]}: {error}"
        if not problem and space.has_work:
            address, port, name = self.host.hosts[0], self.host.port + 1, space.manifest.run_id
            self.group.form(
                address, port, name, lambda: self.environment[contract.GROUP_SECRET], _JOIN_SECONDS
            )
        elif self.group.leads:
            self.group, self.environment["NNODES"] = Group(0, 1), "1"
        return problem

    def _exchange_spend(self, is_over: bool = False) -> None:
        if meter := self._meter:
            if is_over:
                meter.close()
            meter.write()
            self.workspace.board.exchange_spend(meter)
            meter.read()

    def _fill(self) -> str:
        """A stage that the budget will keep from starting does not pay for downloading its inputs."""
        is_over_budget = self._share((self._meter and self._meter.reason()) or "")
        return self._together(lambda: self.workspace.fill(with_inputs=not is_over_budget))

    def _notify(self, notifier: Notifier, record: Mapping[str, Any], unpublished: str) -> None:
        if not self.workspace.spec.notify:
            return
        if record.get("interrupted"):
            # SageMaker starts a job anew after a spot interruption or a repair, and does not say so beforehand.
            notifier.job_ends(State(record["state"]), record["reason"], goes_on=None)
        elif records.is_final(record) and not unpublished:
            notifier.job_ends(State(record["state"]), record["reason"], goes_on=False)
        else:
            notifier.job_ends(State.FAILED, unpublished or "its agent was lost", goes_on=False)
        with suppress(LauncherError, OSError):  # for the warning of a webhook that has failed
            self.workspace.publish(outcome_too=True)

    def _share(self, message: str) -> str:
        """Returns the first message that any host has, once all have come this far."""

        def first(reports: list[Message]) -> Message:
            return next((report for report in reports if report["message"]), reports[0])

        try:
            return str(self.group.decide({"message": message}, first, None)["message"])
        except GroupError as error:
            return message or str(error)

    def _together(self, work: Callable[[], None]) -> str:
        """Every host does the work. Returns what went wrong on any of them."""
        try:
            work()
        except (LauncherError, OSError) as error:
            return self._share(f"{self.host.hosts[self.host.rank]}: {error}")
        return self._share("")

    def _send_results(self) -> None:
        # SageMaker copies checkpoints too, but does not say when it has finished.
        self.workspace.checkpoints.push()
        self.workspace.results.push()

    def _record_failure(self, reason: str) -> None:
        _say(reason)
        if self.group.leads:
            Ledger(self.workspace.stage_dir, 0).close(State.FAILED, reason)

    def _supervise(self) -> int:
        space = self.workspace
        line, its_end = socket.socketpair()
        with line:
            with its_end:
                self.agent = subprocess.Popen(
                    [sys.executable, str(space.run_dir / contract.RUNTIME_FILE), str(space.stage_dir)],
                    env={**self.environment, contract.RESTART_SOCKET: str(its_end.fileno())},
                    pass_fds=[its_end.fileno()],
                )
            with suppress(ConnectionError):
                while True:
                    if not select.select([line], [], [], _PUBLISH_SECONDS)[0]:
                        self._publish_progress()
                        self._publish_spend()
                    elif line.recv(1):
                        if self._exchange_checkpoints():
                            line.sendall(b".")
                        else:
                            self.agent.terminate()
                    else:
                        break
        return process_tree.shell_status(self.agent.wait())

    def _exchange_checkpoints(self) -> bool:
        """Gives each host the others' checkpoint files before a restart, which SageMaker does not do within a job."""
        checkpoints = self.workspace.checkpoints
        if self.group.size > 1 and (
            problem := self._together(checkpoints.push) or self._together(checkpoints.pull)
        ):
            # A host that lacks the others' pieces would start from an older step than it need, or from none.
            self._fatal = f"the hosts could not exchange their checkpoints through S3: {problem}"
        return not self._fatal

    def _publish_progress(self) -> None:
        """An S3 that is away for a while must not end the training. The last upload sends all that is missing."""
        try:
            self.workspace.publish(outcome_too=False)
        except (LauncherError, OSError) as error:
            self._warn(f"`status` lagged behind the job: {error}")

    def _publish_spend(self) -> None:
        try:
            self._exchange_spend()
        except (LauncherError, OSError) as error:
            self._warn(f"budget: what other jobs spend was missed for a while: {error}")

    def _warn(self, message: str) -> None:
        _say(f"warning: {message}")
        with suppress(OSError):
            records.add_warning(self.workspace.stage_dir, message)


def _say(message: str) -> None:
    print(f"[launcher] {message}", flush=True)


def _require_boto3() -> None:
    if importlib.util.find_spec("boto3"):
        return
    _say("installing boto3; an image that has it starts sooner")
    target = str(SCRATCH / "boto3")
    if subprocess.call([sys.executable, "-m", "pip", "install", "--quiet", "--target", target, "boto3"]):
        raise LauncherError("the image lacks boto3, and pip cannot install it. Add it to the image")
    sys.path.insert(1, target)


def main() -> None:
    started = time.time()
    try:
        _require_boto3()
        status, reason = Entry(sys.argv[1], started).run()
    except Exception as error:
        traceback.print_exc()
        status, reason = records.EXIT_FAILED, str(error)
    if status:
        with suppress(OSError):
            _FAILURE.write_text(reason, encoding="utf-8", errors="replace")
    sys.exit(status)
