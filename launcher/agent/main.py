"""The agent: checks a stage's inputs, prepares the node, runs `run.sh` in step with the other nodes, and records."""

from __future__ import annotations

import os
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from launcher.agent import contract, preparation, process_tree, records
from launcher.agent.attempt import Attempt
from launcher.agent.group import Group, GroupError, Message, free_port
from launcher.agent.ledger import Ledger, SupersededError
from launcher.agent.node_log import NodeLog
from launcher.agent.node_setup import set_up_node
from launcher.agent.notices import Notices, TerminatedError
from launcher.agent.records import State
from launcher.agent.spec import JobSpec

_JOIN_SECONDS = 3600
"""Nodes start far apart when some must pull a large image."""
_SILENCE_SECONDS = 120
"""A node that does not report for this long during an attempt is lost."""


class Agent:
    """Every node runs the same steps. Methods that take `reports` run on the first node alone, and decide."""

    def __init__(self, stage_dir: Path) -> None:
        self.stage_dir = stage_dir
        self.spec = spec = JobSpec.read(stage_dir)
        self.group = Group(int(os.environ.get("NODE_RANK", "0")), int(os.environ.get("NNODES", "1")))
        secrets = [os.environ.get(name, "") for name in (*spec.secrets, *spec.optional_secrets)]
        echo = os.environ.get(contract.ECHO_LOG) != "0"
        self.log = NodeLog(records.log_file(stage_dir, self.group.rank), secrets, echo)
        self.ledger = Ledger(stage_dir, spec.max_restarts)
        self.rejoin_seconds = float(os.environ.get(contract.REJOIN_SECONDS) or 0)
        self.prepared: set[Callable[..., None]] = set()
        self.notices = Notices(spec.time_limit)

    def run(self) -> int:
        patience: float = _JOIN_SECONDS
        while True:
            formed = False
            try:
                self._form_group(patience)
                formed = True
                status = self._work()
            except GroupError as error:
                self.log.say(str(error))
                status = self._interrupted("lost", str(error))
            if status != records.EXIT_INTERRUPTED or self.notices.terminated or not self.rejoin_seconds:
                return status
            if not formed:
                return records.EXIT_FAILED
            self.log.say("waiting for the group to be whole again")
            patience = self.rejoin_seconds

    def _form_group(self, patience: float) -> None:
        name = f"{self.spec.run_id}/{self.spec.stage}/{os.environ.get(contract.GROUP, '')}"
        address, port = (
            os.environ.get("MASTER_ADDR", "127.0.0.1"),
            int(os.environ.get("MASTER_PORT", "29500")),
        )
        self.group.form(address, port, name, patience)

    def _work(self) -> int:
        """Each step's decision holds `exit` once the stage is over."""
        decision = self.group.decide({}, self._open, None)
        steps = ((preparation.prepare_node, True), (preparation.prepare_folder, self.group.leads))
        for step, is_my_turn in (*steps, (preparation.prepare_folder, True), (set_up_node, True)):
            if "exit" not in decision:
                decision = self.group.decide(
                    self._prepare(step) if is_my_turn else {}, self._judge_preparation, None
                )
        while "exit" not in decision:
            with self.notices.deferred():
                decision = self._attempt()
            if "exit" not in decision and (line := os.environ.get(contract.RESTART_SOCKET)):
                os.write(int(line), b".")
                os.read(int(line), 1)
        if decision["summary"]:
            self.log.say(decision["summary"])
        return int(decision["exit"])

    def _close(
        self, state: State, reason: str = "", lines: list[str] | None = None, **more: object
    ) -> Message:
        status = self.ledger.close(state, reason, lines or (), **more)
        return {"exit": status, "summary": f"{self.spec.stage} {state}{': ' if reason else ''}{reason}"}

    def _open(self, reports: list[Message]) -> Message:
        if records.is_final(self.ledger.record):
            return {"exit": records.exit_status(self.ledger.record), "summary": "this stage is over already"}
        if (self.stage_dir.parent / "cancelled").exists():
            return self._close(State.CANCELLED, "cancelled by the user")
        if missing := preparation.missing_input(self.spec, self.stage_dir):
            return self._close(State.SKIPPED, missing[0], at_fault=missing[1])
        self.ledger.open()
        if not self.ledger.may_restart():
            return self._close(
                State.FAILED, f"{self.ledger.record['attempts'][-1]['reason']}; no restart is left"
            )
        return {}

    def _prepare(self, step: Callable[[JobSpec, Path, NodeLog], None]) -> Message:
        try:
            if step not in self.prepared:
                step(self.spec, self.stage_dir, self.log)
        except (preparation.PreparationError, OSError) as error:
            return {"error": str(error), "lines": self.log.take_recent()[-12:]}
        self.prepared.add(step)
        return {}

    def _judge_preparation(self, reports: list[Message]) -> Message:
        for node, report in enumerate(reports):
            if report:
                return self._close(State.FAILED, self._on(node, report["error"]), report["lines"])
        return {}

    def _on(self, node: int, reason: str) -> str:
        return f"node {node}: {reason}" if self.group.size > 1 else reason

    def _attempt(self) -> Message:
        start = self.group.decide(
            {}, lambda _: {"number": self.ledger.begin_attempt(), "port": free_port()}, None
        )
        token = self.group.decide({}, lambda _: {"token": os.urandom(32).hex()}, None)["token"]
        os.environ[contract.ATTEMPT_TOKEN] = token
        self.log.hide(token)
        self.log.say(f"attempt {start['number']} on {socket.gethostname()}, node {self.group.rank}")
        attempt = Attempt(self.stage_dir, start["number"], start["port"], self.log)
        try:
            self._watch(attempt)
        finally:
            outcome = attempt.end()
        outcome |= {"warning": self.notices.warning, "out_of_time": self.notices.out_of_time}
        return self.group.decide(outcome, self._judge_attempt, _SILENCE_SECONDS)

    def _watch(self, attempt: Attempt) -> None:
        """Until every node's program has ended, one has failed, or a node must go."""
        pause = max(0.1, self.group.size / 500)
        while True:
            notices = self.notices
            must_go = notices.grace_is_over or (notices.terminated and not attempt.cooperates)
            report = {"status": attempt.exit_status, "warned": bool(notices.warning), "must_go": must_go}
            decision = self.group.decide(report, _judge_tick, _SILENCE_SECONDS)
            if decision["over"]:
                return
            if decision["warned"]:
                attempt.ask_to_stop()
            if attempt.exit_status is None:
                attempt.wait(pause)
            else:
                time.sleep(pause)

    def _judge_attempt(self, reports: list[Message]) -> Message:
        paused = any(report["paused"] for report in reports)
        if not paused and all(report["exit_status"] == 0 for report in reports):
            self.ledger.end_attempt("succeeded", "")
            return self._close(State.SUCCEEDED)
        if warned := next((report for report in reports if report["warning"]), None):
            reason = warned["warning"] + (", and saved its work" if paused else "")
            self.ledger.end_attempt("interrupted", reason)
            cancelled = not paused and not warned["out_of_time"]
            return self._close(State.CANCELLED if cancelled else State.FAILED, reason, interrupted=True)
        failures = [(node, report["failure"]) for node, report in enumerate(reports) if report["failure"]]
        unasked: tuple[int, Message] = (
            0,
            {"reason": "the program paused without being asked to", "lines": []},
        )
        node, failure = min(failures, key=lambda found: found[1]["is_echo"], default=unasked)
        reason = self._on(node, failure["reason"])
        self.ledger.end_attempt("failed", reason)
        if self.ledger.may_restart():
            self.log.say(f"{reason}; restarting")
            return {}
        return self._close(State.FAILED, reason, failure["lines"])

    def _interrupted(self, outcome: str, reason: str, state: State = State.FAILED) -> int:
        self.group.close()
        if self.group.leads and not records.is_final(self.ledger.record):
            self.ledger.end_attempt(outcome, reason)
            self.ledger.close(state, reason, interrupted=True)
        return records.EXIT_INTERRUPTED

    def run_to_the_end(self) -> int:
        with suppress(SupersededError):
            try:
                return self.run()
            except TerminatedError:
                process_tree.end_descendants(patience=1)
                state = State.FAILED if self.notices.out_of_time else State.CANCELLED
                return self._interrupted("interrupted", self.notices.warning or "", state)
        return records.EXIT_INTERRUPTED


def _judge_tick(reports: list[Message]) -> Message:
    statuses = [report["status"] for report in reports]
    over = any(statuses) or None not in statuses or any(report["must_go"] for report in reports)
    return {"over": over, "warned": any(report["warned"] for report in reports)}


def main() -> int:
    process_tree.adopt_orphans()
    return Agent(Path(os.path.abspath(sys.argv[1]))).run_to_the_end()
