"""The agent checks a stage's inputs, prepares the node, runs `run.sh` with the other nodes, and records the outcome."""

from __future__ import annotations

import errno
import os
import socket
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from launcher.agent import (
    cancellation,
    contract,
    full_disk,
    go_on,
    hangs,
    healing,
    network,
    preparation,
    privacy,
    process_tree,
    records,
    saved_work,
)
from launcher.agent.attempt import Attempt, end_survivors
from launcher.agent.causes import cause_of
from launcher.agent.checkpoints import CheckpointError
from launcher.agent.failure import first_failure
from launcher.agent.group import Group, GroupError, Message
from launcher.agent.group_secret import GroupSecret, SecretError
from launcher.agent.ledger import Ledger, SupersededError
from launcher.agent.node_log import NodeLog
from launcher.agent.node_setup import set_up_node
from launcher.agent.notices import Notices, TerminatedError
from launcher.agent.notifying import Notifier
from launcher.agent.records import State
from launcher.agent.spec import JobSpec
from launcher.agent.stopping import OverBudgetError, Stopping

_JOIN_SECONDS = 3600
"""Nodes start far apart when some must pull a large image."""
_SILENCE_SECONDS = 120
"""A node that does not report for this long during an attempt is lost."""
_POLL_SECONDS = 0.5
"""The shared disk is polled no more often than this."""


class Agent:
    """Every node runs the same steps. Methods that take `reports` run on the first node alone, and decide."""

    def __init__(self, stage_dir: Path) -> None:
        self.stage_dir = stage_dir
        self.spec = spec = JobSpec.read(stage_dir)
        self.group = Group(int(os.environ.get("NODE_RANK", "0")), int(os.environ.get("NNODES", "1")))
        self.group_name = f"{spec.run_id}/{spec.stage}/{os.environ.get(contract.GROUP, '')}"
        self.group_secret = GroupSecret(stage_dir, self.group_name)
        self.address = (self.group.size > 1 and os.environ.get("MASTER_ADDR")) or network.LOOPBACK
        secrets = [os.environ.get(name, "") for name in (*spec.secrets, *spec.optional_secrets)]
        echo = os.environ.get(contract.ECHO_LOG) != "0"
        self.log = NodeLog(records.log_file(stage_dir, self.group.rank), secrets, echo)
        self.ledger = Ledger(stage_dir, spec.max_restarts)
        self.rejoin_seconds = float(os.environ.get(contract.REJOIN_SECONDS) or 0)
        self.prepared: set[Callable[..., None]] = set()
        self.last_attempt = 0
        self._next_poll, self._hands_over, self._was_terminated = 0.0, False, False
        self._is_faulty = False
        self.notices = Notices(spec.time_limit)
        self.stopping = Stopping(stage_dir, spec, self.ledger, self.group.size)
        self.notifier = Notifier.of_agent(stage_dir, spec, self.group.leads, self._warn)

    def run(self) -> int:
        timeout: float = _JOIN_SECONDS
        while True:
            formed = False
            try:
                self._form_group(timeout)
                formed = True
                status = self._work()
            except SecretError as error:
                self.log.say(str(error))
                return self._record(State.FAILED, str(error)) if self.group.leads else records.EXIT_FAILED
            except GroupError as error:
                # Slurm answers a lost task with SIGTERM for the others, which is no cancellation.
                with self.notices.deferred():
                    self.log.say(str(error))
                    end_survivors(self.stage_dir, self.last_attempt)
                    status = self._interrupted("lost", str(error))
            must_leave = self.notices.terminated or self._is_faulty
            if status != records.EXIT_INTERRUPTED or must_leave or not self.rejoin_seconds:
                return status
            if not formed:
                self.notifier.job_ends(State.FAILED, self.ledger.record.get("reason", ""), goes_on=False)
                return records.EXIT_FAILED
            self.log.say("waiting for the group to be whole again")
            timeout, self.notices.warning, self._was_terminated = self.rejoin_seconds, None, False

    def _form_group(self, timeout: float) -> None:
        port = int(os.environ.get("MASTER_PORT", "29500"))
        with self.group_secret.offered(self.group.leads, self.group.size):
            self.group.form(self.address, port, self.group_name, self.group_secret.read, timeout)

    def _work(self) -> int:
        """Takes the stage from its checks to its end. Each step's decision holds `exit` once the stage is over."""
        decision = self.group.decide({}, self._open, None)
        end_survivors(self.stage_dir, decision.get("attempts", 0))
        steps: list[tuple[Callable[[JobSpec, Path, NodeLog], None], bool]] = [
            (self._protect, True),
            (preparation.prepare_node, True),
            (preparation.prepare_folder, self.group.leads),
            (preparation.prepare_folder, True),
            (set_up_node, True),
            # Node set-up may have mounted or fetched the data. A step is done once, so this is another function.
            (lambda *_: self._protect(), True),
        ]
        for step, is_my_turn in steps:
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
        return self._leave(decision)

    def _leave(self, decision: Message) -> int:
        if decision.get("faulty") == self.group.rank:
            self._is_faulty = go_on.name_faulty_node(self.group.rank)
        if decision["summary"]:
            self.log.say(decision["summary"])
        return int(decision["exit"])

    def _record(self, state: State, reason: str, lines: Sequence[str] = (), **more: object) -> int:
        """Messages go first, since the job may be ended once any node leaves, and the record takes their warnings."""
        more |= self.stopping.of_record()
        if self.notices.terminated:  # and then no webhook may hold the record up
            self.ledger.close(state, reason, lines, **more)
        self.ledger.require_current()
        is_open = more.get("interrupted") and not self.notices.out_of_time
        self.notifier.job_ends(state, reason, go_on.expected(self.notices.terminated) if is_open else False)
        return self.ledger.close(state, reason, lines, **more)

    def _close(self, state: State, reason: str = "", lines: Sequence[str] = (), **more: object) -> Message:
        status = self._record(state, reason, lines, **more)
        if status != records.EXIT_INTERRUPTED:
            go_on.ask(False)
        return {"exit": status, "summary": f"{self.spec.stage} {state}{': ' if reason else ''}{reason}"}

    def _open(self, reports: list[Message]) -> Message:
        self.ledger.read()
        if records.is_final(self.ledger.record):
            return {"exit": records.exit_status(self.ledger.record), "summary": "this stage is over already"}
        if self.stopping.look():
            return self._stop()
        if missing := preparation.missing_input(self.spec, self.stage_dir):
            return self._close(State.SKIPPED, missing[0], at_fault=missing[1])
        self.ledger.open()
        earlier = {"attempts": len(self.ledger.attempts)}
        if gave_up := self.ledger.reason_to_give_up():
            return earlier | self._close(State.FAILED, f"{self.ledger.attempts[-1]['reason']}; {gave_up}")
        return earlier

    def _stop(self) -> Message:
        go_on.ask(False)
        return self._close(**self.stopping.outcome(self._was_terminated))

    def _prepare(self, step: Callable[[JobSpec, Path, NodeLog], None]) -> Message:
        try:
            if step not in self.prepared:
                step(self.spec, self.stage_dir, self.log)
        except (preparation.PreparationError, OSError) as error:
            return {"error": str(error), "lines": self.log.take_recent()[-12:]}
        self.prepared.add(step)
        return {}

    def _protect(self, *_: object) -> None:
        """Closes the run to whoever cannot read its sources, as they are now."""
        self.ledger.has_private_source |= privacy.protect(self.stage_dir, thorough=self.group.leads)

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

    def _await_room(self) -> Message:
        """Waits for room on a full disk, as long as for a hung program. Returns the decision if the job is to end."""
        notices, timeout = self.notices, self.spec.hang_timeout or hangs.DEFAULT_SECONDS
        for shortage in full_disk.wait(self.ledger, self.stage_dir, self.log, timeout):
            notices.read_file()
            if self.stopping.look():
                break
            if notices.warning:
                ending = {"terminated": notices.terminated, "out_of_time": notices.out_of_time}
                return self._hand_over(notices.warning, ending, paused=False)
            if shortage.has_lasted:
                return self._close(
                    State.FAILED, shortage.reason, gave_up=f"it stayed so for {timeout} seconds"
                )
        return {}

    def _begin(self, reports: list[Message]) -> Message:
        if ending := self._await_room():
            return ending
        if self.stopping.look():
            return self._stop()
        try:
            resume_from = saved_work.resume_point_of(self.stage_dir, self.ledger.attempts, self._warn)
        except CheckpointError as error:
            return self._close(State.FAILED, str(error))
        try:
            number = self.ledger.begin_attempt(**self.stopping.of_attempt())
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            self.ledger.end_attempt("failed", reason := f"cannot write to {self.stage_dir}: {error.strerror}")
            return self._close(State.FAILED, reason)
        go_on.ask(True)
        port = network.free_port()
        variables = {
            contract.RESUME_FROM: str(resume_from or ""),
            # New ports for each attempt keep the processes of an old one out.
            "MASTER_PORT": str(port),
            contract.SECOND_PORT: str(network.free_port(other_than=port)),
            **healing.variables(self.ledger.attempts),
        }
        if network.is_loopback(self.address):
            variables |= {"MASTER_ADDR": self.address, **network.loopback_variables()}
        return {"number": number, "variables": variables, "salt": os.urandom(16).hex()}

    def _attempt(self) -> Message:
        start = self.group.decide({}, self._begin, None)
        if "exit" in start:
            return start
        self.last_attempt = start["number"]
        token = start["variables"][contract.ATTEMPT_TOKEN] = self.group.token(start["salt"])
        self.log.hide(token)
        self.log.say(f"attempt {start['number']} on {socket.gethostname()}, node {self.group.rank}")
        kills = healing.KernelKills()
        attempt = Attempt(self.stage_dir, start["number"], start["variables"], self.log)

        def on_termination() -> None:
            if cancellation.grace_of(self.stage_dir.parent) != 0:
                attempt.create_stop_file()

        self.notices.on_termination = on_termination
        try:
            hang = self._watch(attempt)
        finally:
            outcome = kills.explaining(attempt.end())
        with suppress(OSError):  # pre_script may have made a source
            self._protect()
        notices = self.notices
        outcome |= {"warning": notices.warning, "out_of_time": notices.out_of_time}
        outcome |= {"terminated": notices.terminated, "hang": hang}
        return self.group.decide(outcome, self._judge_attempt, _SILENCE_SECONDS)

    def _watch(self, attempt: Attempt) -> str | None:
        """Waits until every node's program has ended, one has failed, or a node must go. Returns the hang, if any."""
        pause, notices = max(0.1, self.group.size / 500), self.notices
        metrics = self.stage_dir / "metrics.jsonl" if self.group.leads else None
        monitor = hangs.ProgressMonitor(self.spec.hang_timeout, attempt.heartbeat_file, metrics, self.log)
        decision: Message = {}
        while True:
            if self.group.leads:
                self._poll_shared_disk()
            report = {
                "status": attempt.exit_status,
                "warning": notices.warning,
                "terminated": notices.terminated,
                "must_go": notices.grace_is_over or (notices.terminated and not attempt.cooperates),
                "response": attempt.response() if decision.get("stops") else None,
                **monitor.report(),
            }
            decision = self.group.decide(report, self._judge_tick, _SILENCE_SECONDS)
            if decision["hung"]:
                hang = f"made no progress for {monitor.timeout} seconds"
                self.log.say(f"the program has {hang}")
                hangs.dump_stacks(self.log)
                return hang
            if decision["over"]:
                return None
            if decision["warned"] or decision["stops"]:
                attempt.ask_to_stop()
            else:
                attempt.kill_stuck_ranks()
            if attempt.exit_status is None:
                attempt.wait(pause)
            else:
                time.sleep(pause)

    def _poll_shared_disk(self) -> None:
        if time.monotonic() >= self._next_poll or (self.notices.terminated and not self._was_terminated):
            self._next_poll = time.monotonic() + _POLL_SECONDS
            self.stopping.look()
            self.ledger.require_current()
            self.ledger.note_remarks()
            self.notices.read_file()
            # A program that has saved nothing keeps every second, since it may yet finish.
            self._hands_over = self.notices.limit_is_at_hand and self.ledger.job_has_progressed()

    def _judge_tick(self, reports: list[Message]) -> Message:
        statuses = [report["status"] for report in reports]
        must_go = self._hands_over or any(report["must_go"] for report in reports)
        stops = self.stopping.is_due
        over = any(statuses) or None not in statuses or must_go
        over = over or (stops and not self.stopping.may_save(reports))
        if any(report["working"] for report in reports):
            self.ledger.note("working", time.time())
        if warning := next(filter(None, (report["warning"] for report in reports)), None):
            self.ledger.note_warning(warning)
        if any(report["terminated"] for report in reports) and not self._was_terminated:
            self._was_terminated = True
            go_on.ask(True, unless_cancelled=True)
        running = [report for report in reports if report["status"] is None]
        hung = not over and hangs.has_hung(running, self.spec.hang_timeout or hangs.DEFAULT_SECONDS)
        return {"over": over, "warned": bool(warning), "stops": stops, "hung": hung}

    def _judge_attempt(self, reports: list[Message]) -> Message:
        if self.stopping.is_cancelled or self.stopping.has_asked:
            self.stopping.end_attempt(reports)
            return self._stop()
        signalled = any(report["signalled"] for report in reports)
        # A script that answers the signal with a checkpoint and leaves has not finished, whatever its status.
        may_have_heard = signalled or (self._was_terminated and contract.NOTICES_FILE in os.environ)
        paused = any(r["paused"] for r in reports) or (may_have_heard and self.ledger.saved_since_warning())
        if not paused and all(report["exit_status"] == 0 for report in reports):
            self.ledger.end_attempt("succeeded", "")
            return self._close(State.SUCCEEDED)
        has_failed = any(report["failure"] for report in reports)
        ends = [report for report in reports if report["terminated"]] or [r for r in reports if r["warning"]]
        if ends and (ends[0]["terminated"] or paused or signalled or not (has_failed or reports[0]["hang"])):
            reason = ends[0]["warning"] + (", and saved its work" if paused else "")
            self.ledger.end_attempt("interrupted", reason, paused)
            return self._hand_over(reason, ends[0], paused)
        node, failure = first_failure(reports)
        reason = reports[0]["hang"] or self._on(node, failure["reason"])
        self.ledger.end_attempt("failed", reason)
        if gave_up := self.ledger.reason_to_give_up():
            return self._close(State.FAILED, reason, failure["lines"], gave_up=gave_up)
        if ends:
            return self._hand_over(ends[0]["warning"], ends[0], paused=False)
        if cause_of(reason).blames_node and go_on.name_faulty_node(node):
            go_on.ask(True)
            return self._close(State.FAILED, reason, failure["lines"], interrupted=True) | {"faulty": node}
        self.log.say(f"{reason}; restarting")
        return {}

    def _hand_over(self, reason: str, warned: Message, paused: bool) -> Message:
        """Ends this job with work left. Another is worth its time if this one was cut short, or got somewhere."""
        if self.stopping.is_due:
            return self._stop()
        taken_away = warned["terminated"] and not warned["out_of_time"]
        if not warned["terminated"] and not self.ledger.job_has_progressed():
            go_on.ask(False)
            return self._close(State.FAILED, reason, gave_up="a whole job saved no progress")
        go_on.ask(not warned["out_of_time"], unless_cancelled=taken_away)
        return self._close(
            State.CANCELLED if taken_away and not paused else State.FAILED, reason, interrupted=True
        )

    def _interrupted(self, outcome: str, reason: str, state: State = State.FAILED) -> int:
        self.group.close()
        if self.group.leads and not records.is_final(self.ledger.record):
            self.ledger.end_attempt(outcome, reason)
            was_lost, began = outcome == "lost" and not self._was_terminated, self.last_attempt > 0
            is_worth_it = (
                (began or not was_lost)
                and not self.notices.out_of_time
                and not self.ledger.reason_to_give_up()
            )
            go_on.ask(is_worth_it, unless_cancelled=not was_lost)
            self._record(state, reason, interrupted=True)
        return records.EXIT_INTERRUPTED

    def run_to_the_end(self) -> int:
        with suppress(SupersededError):
            try:
                if self.group.leads:
                    self.stopping.start(self._warn, self.notices)
                    self.notifier.start()
                return self.run()
            except OverBudgetError:
                return self._leave(self._stop())
            except TerminatedError:
                process_tree.end_descendants(timeout=1)
                state = State.FAILED if self.notices.out_of_time else State.CANCELLED
                return self._interrupted("interrupted", self.notices.warning or "", state)
            finally:
                self.stopping.close()
        self.log.say("a newer attempt has taken over, so this one has ended")
        go_on.ask(False)
        return records.EXIT_INTERRUPTED


def main() -> int:
    process_tree.adopt_orphans()
    return Agent(Path(os.path.abspath(sys.argv[1]))).run_to_the_end()
