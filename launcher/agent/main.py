"""The agent: checks a stage's inputs, prepares the node, runs `run.sh` in step with the other nodes, and records."""

from __future__ import annotations

import os
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from launcher.agent import contract, hangs, preparation, process_tree, records, saved_work
from launcher.agent.attempt import Attempt, end_survivors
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
_LOOK_SECONDS = 0.5
"""Between two looks at the shared disk."""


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
        self.last_attempt = 0
        self._next_look, self._hands_over, self._was_terminated = 0.0, False, False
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
                # Slurm answers a lost task with SIGTERM for the others, which is no cancellation.
                with self.notices.deferred():
                    self.log.say(str(error))
                    end_survivors(self.stage_dir, self.last_attempt)
                    status = self._interrupted("lost", str(error))
            if status != records.EXIT_INTERRUPTED or self.notices.terminated or not self.rejoin_seconds:
                return status
            if not formed:
                return records.EXIT_FAILED
            self.log.say("waiting for the group to be whole again")
            patience, self.notices.warning, self._was_terminated = self.rejoin_seconds, None, False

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
        end_survivors(self.stage_dir, decision.get("attempts", 0))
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
        if status != records.EXIT_INTERRUPTED:
            self._go_on(False)
        return {"exit": status, "summary": f"{self.spec.stage} {state}{': ' if reason else ''}{reason}"}

    def _go_on(self, wanted: bool, unless_cancelled: bool = False) -> None:
        """Tell the back end whether to follow this job with another."""
        if path := os.environ.get(contract.GO_ON_FILE):
            with suppress(OSError):
                if wanted:
                    records.write_atomically(Path(path), "if-preempted\n" if unless_cancelled else "always\n")
                else:
                    os.unlink(path)

    def _open(self, reports: list[Message]) -> Message:
        self.ledger.read()
        if records.is_final(self.ledger.record):
            return {"exit": records.exit_status(self.ledger.record), "summary": "this stage is over already"}
        if (self.stage_dir.parent / "cancelled").exists():
            return self._close(State.CANCELLED, "cancelled by the user")
        if missing := preparation.missing_input(self.spec, self.stage_dir):
            return self._close(State.SKIPPED, missing[0], at_fault=missing[1])
        self.ledger.open()
        earlier = {"attempts": len(self.ledger.attempts)}
        if obstacle := self.ledger.obstacle():
            return earlier | self._close(State.FAILED, f"{self.ledger.attempts[-1]['reason']}; {obstacle}")
        return earlier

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

    def _warn(self, message: str) -> None:
        self.log.say(f"warning: {message}")
        with suppress(OSError):
            records.add_warning(self.stage_dir, message)

    def _begin(self, reports: list[Message]) -> Message:
        # Where nodes share no disk, each lacks the others' pieces, and the program must gather them.
        warn = self._warn if os.environ.get(contract.SHARED_STORAGE) != "0" else lambda _: None
        number = self.ledger.begin_attempt()
        self._go_on(True)
        variables = {
            contract.RESUME_FROM: str(saved_work.resume_point(self.stage_dir / "checkpoints", warn) or ""),
            contract.ATTEMPT_TOKEN: os.urandom(32).hex(),
            # A new port for each attempt keeps the processes of an old one out.
            "MASTER_PORT": str(free_port()),
        }
        return {"number": number, "variables": variables}

    def _attempt(self) -> Message:
        start = self.group.decide({}, self._begin, None)
        self.last_attempt = start["number"]
        self.log.hide(start["variables"][contract.ATTEMPT_TOKEN])
        self.log.say(f"attempt {start['number']} on {socket.gethostname()}, node {self.group.rank}")
        attempt = Attempt(self.stage_dir, start["number"], start["variables"], self.log)
        self.notices.on_termination = attempt.raise_stop_sign
        try:
            hang = self._watch(attempt)
        finally:
            outcome = attempt.end()
        notices = self.notices
        outcome |= {"warning": notices.warning, "out_of_time": notices.out_of_time}
        outcome |= {"terminated": notices.terminated, "hang": hang}
        return self.group.decide(outcome, self._judge_attempt, _SILENCE_SECONDS)

    def _watch(self, attempt: Attempt) -> str | None:
        """Until every node's program has ended, one has failed, or a node must go. Returns the hang, if it was one."""
        pause, notices = max(0.1, self.group.size / 500), self.notices
        metrics = self.stage_dir / "metrics.jsonl" if self.group.leads else None
        pulse = hangs.Pulse(self.spec.hang_timeout, attempt.heartbeat_file, metrics, self.log)
        while True:
            if self.group.leads:
                self._look_outside()
            report = {
                "status": attempt.exit_status,
                "warning": notices.warning,
                "terminated": notices.terminated,
                "must_go": notices.grace_is_over or (notices.terminated and not attempt.cooperates),
                **pulse.report(),
            }
            decision = self.group.decide(report, self._judge_tick, _SILENCE_SECONDS)
            if decision["hung"]:
                hang = f"made no progress for {pulse.timeout} seconds"
                self.log.say(f"the program has {hang}")
                hangs.dump_stacks(self.log)
                return hang
            if decision["over"]:
                return None
            if decision["warned"]:
                attempt.ask_to_stop()
            else:
                attempt.hurry_torchrun()
            if attempt.exit_status is None:
                attempt.wait(pause)
            else:
                time.sleep(pause)

    def _look_outside(self) -> None:
        if time.monotonic() >= self._next_look:
            self._next_look = time.monotonic() + _LOOK_SECONDS
            self.ledger.require_current()
            self.ledger.note_remarks()
            self.notices.read_file()
            # A program that has saved nothing keeps every second, since it may yet finish.
            self._hands_over = self.notices.limit_is_at_hand and self.ledger.job_has_progressed()

    def _judge_tick(self, reports: list[Message]) -> Message:
        statuses = [report["status"] for report in reports]
        must_go = self._hands_over or any(report["must_go"] for report in reports)
        over = any(statuses) or None not in statuses or must_go
        if any(report["working"] for report in reports):
            self.ledger.note("working", time.time())
        if warning := next(filter(None, (report["warning"] for report in reports)), None):
            self.ledger.note_warning(warning)
        if any(report["terminated"] for report in reports) and not self._was_terminated:
            self._was_terminated = True
            self._go_on(True, unless_cancelled=True)
        running = [report for report in reports if report["status"] is None]
        hung = not over and hangs.has_hung(running, self.spec.hang_timeout or hangs.DEFAULT_SECONDS)
        return {"over": over, "warned": bool(warning), "hung": hung}

    def _judge_attempt(self, reports: list[Message]) -> Message:
        signalled = any(report["signalled"] for report in reports)
        # A script that answers the signal with a checkpoint and leaves has not finished, whatever its status.
        may_have_heard = signalled or (self._was_terminated and contract.NOTICES_FILE in os.environ)
        paused = any(r["paused"] for r in reports) or (may_have_heard and self.ledger.saved_since_warning())
        if not paused and all(report["exit_status"] == 0 for report in reports):
            self.ledger.end_attempt("succeeded", "")
            return self._close(State.SUCCEEDED)
        failures = [(node, report["failure"]) for node, report in enumerate(reports) if report["failure"]]
        ends = [report for report in reports if report["terminated"]] or [r for r in reports if r["warning"]]
        if ends and (ends[0]["terminated"] or paused or signalled or not (failures or reports[0]["hang"])):
            reason = ends[0]["warning"] + (", and saved its work" if paused else "")
            self.ledger.end_attempt("interrupted", reason, paused)
            return self._hand_over(reason, ends[0], paused)
        unasked: tuple[int, Message] = (
            0,
            {"reason": "the program paused without being asked to", "lines": []},
        )
        node, failure = min(failures, key=lambda found: found[1]["is_echo"], default=unasked)
        reason = reports[0]["hang"] or self._on(node, failure["reason"])
        self.ledger.end_attempt("failed", reason)
        if obstacle := self.ledger.obstacle():
            return self._close(State.FAILED, reason, failure["lines"], gave_up=obstacle)
        if ends:
            return self._hand_over(ends[0]["warning"], ends[0], paused=False)
        self.log.say(f"{reason}; restarting")
        return {}

    def _hand_over(self, reason: str, warned: Message, paused: bool) -> Message:
        """This job ends with work left. Another is worth its time if this one was cut short, or got somewhere."""
        taken_away = warned["terminated"] and not warned["out_of_time"]
        if not warned["terminated"] and not self.ledger.job_has_progressed():
            self._go_on(False)
            return self._close(State.FAILED, reason, gave_up="a whole job saved no progress")
        self._go_on(not warned["out_of_time"], unless_cancelled=taken_away)
        return self._close(
            State.CANCELLED if taken_away and not paused else State.FAILED, reason, interrupted=True
        )

    def _interrupted(self, outcome: str, reason: str, state: State = State.FAILED) -> int:
        self.group.close()
        if self.group.leads and not records.is_final(self.ledger.record):
            self.ledger.end_attempt(outcome, reason)
            self.ledger.close(state, reason, interrupted=True)
            was_lost, began = outcome == "lost" and not self._was_terminated, self.last_attempt > 0
            is_worth_it = (
                (began or not was_lost) and not self.notices.out_of_time and not self.ledger.obstacle()
            )
            self._go_on(is_worth_it, unless_cancelled=not was_lost)
        return records.EXIT_INTERRUPTED

    def run_to_the_end(self) -> int:
        with suppress(SupersededError):
            try:
                return self.run()
            except TerminatedError:
                process_tree.end_descendants(patience=1)
                state = State.FAILED if self.notices.out_of_time else State.CANCELLED
                return self._interrupted("interrupted", self.notices.warning or "", state)
        self.log.say("a newer attempt has taken over, so this one has ended")
        self._go_on(False)
        return records.EXIT_INTERRUPTED


def main() -> int:
    process_tree.adopt_orphans()
    return Agent(Path(os.path.abspath(sys.argv[1]))).run_to_the_end()
