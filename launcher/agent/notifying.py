"""Tells the webhooks of `notify` what becomes of a run. A mark on the board sees that each message goes only once.

A sweep sends the first message of each kind, whichever point it comes from, and one when all points have ended.
"""

from __future__ import annotations

import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from launcher.agent import budget, cancellation, contract, records, webhooks
from launcher.agent.board import Board, DiskBoard, folder_of
from launcher.agent.causes import cause_of
from launcher.agent.events import read_events
from launcher.agent.records import State
from launcher.agent.spec import JobSpec
from validations.secret_forms import HIDDEN, redact

_HEALING = ("out_of_memory", "rollback", "nodes", "slow_rank", "sampler")
_MOST_OF_A_KIND = 10
_POLL_SECONDS = 2
_WAIT_SECONDS = 5
"""A job that is over waits this long for its messages, all of them together."""
_LONGEST_LINE = 400
_SHORTEST_SECRET = 4


class Notifier:
    def __init__(
        self,
        stage_dir: Path,
        spec: JobSpec,
        environment: Mapping[str, str],
        board: Board,
        warn: Callable[[str], object],
    ) -> None:
        self._stage_dir, self._spec, self._board, self._warn = stage_dir, spec, board, warn
        self._settings: Mapping[str, Any] = spec.notify or {}
        self._urls = {n: environment[n] for n in self._settings.get("variables", ()) if environment.get(n)}
        values = (environment.get(name, "") for name in (*spec.secrets, *spec.optional_secrets))
        secrets = {*values, *(webhooks.form_of(url)[1] for url in self._urls.values())}
        pieces = {line for secret in secrets for line in secret.splitlines() if len(line) >= _SHORTEST_SECRET}
        self._secrets = sorted(pieces, key=len, reverse=True)
        self._sweep: Mapping[str, Any] | None = self._settings.get("sweep")
        self._run = f"{spec.run_id}.{spec.round}"
        self._seen: set[str] = set()
        self._posts: dict[str, threading.Thread] = {}
        self._lock = threading.Lock()

    @classmethod
    def of_agent(cls, stage_dir: Path, spec: JobSpec, leads: bool, warn: Callable[[str], object]) -> Notifier:
        """Returns one that is silent on all nodes but the first, and where the back end sends the messages."""
        environment = os.environ if leads and os.environ.get(contract.NOTIFIES) != "0" else {}
        return cls(stage_dir, spec, environment, DiskBoard(folder_of(stage_dir, spec)), warn)

    def start(self) -> None:
        """Follows the stage's events in a thread."""

        def follow() -> None:
            while True:
                time.sleep(_POLL_SECONDS)
                with self._lock:
                    self._tell_events()

        if self._urls:
            threading.Thread(target=follow, daemon=True).start()

    def job_ends(self, state: State, reason: str, goes_on: bool | None) -> None:
        """Sends what is left to tell. `goes_on` says whether a new job will carry the stage on, if that is known."""
        if not self._urls:
            return
        with self._lock:
            self._tell_events()
            if goes_on is False or reason == cancellation.REASON:
                self._tell_end(state, reason)
            elif goes_on is None:
                hint = "It goes on only if the cluster starts it again, as after a pre-emption."
                self._tell("interrupted", f"{time.time():.0f}", f"{self._spec.stage} {reason}", hint)
            deadline = time.monotonic() + _WAIT_SECONDS
            while self._posts:
                variable, thread = self._posts.popitem()
                thread.join(max(0.0, deadline - time.monotonic()))
                if thread.is_alive():
                    self._warn(f"notify: the webhook in {variable} did not answer in time")

    def _tell_events(self) -> None:
        if not (events := read_events(self._stage_dir)):
            return
        attempts = (records.read_record(self._stage_dir) or {}).get("attempts", ())
        # What came before the last `resume` is no news, also if nobody was told of it then.
        resumed = max(
            (a.get("ended") or 0 for a in attempts if a.get("round", 0) < self._spec.round), default=0
        )
        counts, nodes = Counter[str](), None
        for event in events:
            with suppress(TypeError, LookupError):  # a script may write events of its own
                kind = event["kind"]
                if kind == "nodes":
                    before, nodes = nodes or event["most"], event["nodes"]
                    if nodes >= before or event["attempt"] == 1:
                        continue
                if kind in _HEALING and event["time"] > resumed and counts[kind] < _MOST_OF_A_KIND:
                    counts[kind] += 1
                    self._tell(kind, f"{event['time']:.6f}", f"{self._spec.stage}: {event['message']}")

    def _tell_end(self, state: State, reason: str) -> None:
        stage, is_budget = self._spec.stage, budget.is_the_cause(reason)
        lines = [f"{stage} {state}: {reason}"] if reason else []
        if state is State.FAILED:
            lines.append(cause_of(reason).cure)
        if is_budget and (limits := self._spec.budget):
            self._send("budget", f"budget.{limits['hours']}-{limits['dollars']}", self._title, *lines)
        states = self._states_of_the_run(state, reason)
        if state is State.FAILED and not is_budget and (self._sweep or not states):
            self._tell("failed", str(self._spec.round), *lines)
        if not states:
            return
        whole = _state_of(set(states.values()))
        if not self._sweep:
            listed = ", ".join(f"{name} {own}" for name, own in states.items())
            self._send("ended", f"{self._run}.ended", f"{self._title} {whole}: {listed}", *lines, state=whole)
        elif self._sweep["is_point"]:
            self._tell_end_of_sweep(self._sweep, whole)

    def _states_of_the_run(self, state: State, reason: str) -> dict[str, str]:
        """Returns each stage's state if no stage has work left, and else nothing. Some may be yet to be skipped."""
        edges, needs = self._settings["edges"], self._settings["needs"]
        states = {self._spec.stage: state.value}
        with suppress(OSError):
            self._board.claim(self._run, f"{self._spec.stage}.{state}")
            for mark in self._board.marks(self._run):
                states.setdefault(*mark.rsplit(".", 1))
        for earlier in [name for stage in states for name in edges[stage]]:
            states.setdefault(earlier, State.FAILED.value)  # its job was killed, or could not start
        for stage in edges:
            if reason == cancellation.REASON:
                states.setdefault(stage, State.CANCELLED.value)
            elif any(states.get(name) not in (None, State.SUCCEEDED) for name in needs[stage]):
                states.setdefault(stage, State.SKIPPED.value)
        return {stage: states[stage] for stage in edges} if edges.keys() <= states.keys() else {}

    def _tell_end_of_sweep(self, sweep: Mapping[str, Any], own: str) -> None:
        with suppress(OSError):
            self._board.claim(sweep["name"], f"{self._spec.run_id}.{own}")
            points = dict(mark.rsplit(".", 1) for mark in self._board.marks(sweep["name"]))
            if len(points) >= sweep["points"]:
                counts, whole = Counter(points.values()), _state_of(set(points.values()))
                listed = ", ".join(f"{count} {state}" for state, count in counts.most_common())
                title = f"Sweep {self._spec.sweep} has ended: {listed}"
                self._send("sweep_ended", f"{sweep['name']}.ended", title, state=whole)

    @property
    def _title(self) -> str:
        return f"Run {self._spec.run_id}" + (f" of {self._spec.sweep}" if self._sweep else "")

    def _tell(self, kind: str, which: str, *lines: str) -> None:
        """Sends a message about this stage. `which` tells it from the stage's others of that kind."""
        if self._sweep:
            note = "No more messages of this kind follow for the sweep; `status` shows all points."
            self._send(kind, f"{self._sweep['name']}.{kind}", self._title, *lines, note)
        else:
            self._send(kind, f"{self._spec.run_id}.{self._spec.stage}.{kind}.{which}", self._title, *lines)

    def _send(self, kind: str, mark: str, *lines: str, state: str | None = None) -> None:
        if mark in self._seen:
            return
        self._seen.add(mark)
        try:
            if not self._board.claim("sent", mark):
                return
        except OSError as error:
            # A full disk is worth a message that may come twice, but not one from every point.
            if self._sweep:
                self._warn(f"notify: a message was held back, since other points may have sent it: {error}")
                return
        notice = {
            "event": kind,
            "run": self._spec.run_id,
            "sweep": self._spec.sweep,
            "stage": self._spec.stage,
            "state": state,
            "text": "\n".join(map(self._cleaned, lines))[: webhooks.LONGEST_TEXT],
            "time": time.time(),
        }
        self._post(notice)

    def _cleaned(self, line: str) -> str:
        """Returns one short line with no secret. It is cut last, since half a secret would not be found."""
        for secret in self._secrets:
            line = line.replace(secret, HIDDEN)
        line = " ".join(redact(line).split()).encode(errors="replace").decode()
        return line if len(line) <= _LONGEST_LINE else f"{line[: _LONGEST_LINE - 3]}..."

    def _post(self, notice: webhooks.Notice) -> None:
        """Each webhook gets its messages in order, and waits for no other."""
        # This import would slow the start of every job, and on a busy node must not use up the time for an answer.
        from launcher.agent.posting import post

        def deliver(variable: str, earlier: threading.Thread | None) -> None:
            if earlier:
                earlier.join()
            if problem := post(self._urls[variable], notice, self._settings["proxies"]):
                self._warn(f"notify: the webhook in {variable} missed a message, since {problem}")

        for variable in self._urls:
            thread = threading.Thread(target=deliver, args=[variable, self._posts.get(variable)], daemon=True)
            thread.start()
            self._posts[variable] = thread


def _state_of(states: set[str]) -> str:
    if states == {State.SUCCEEDED}:
        return State.SUCCEEDED.value
    is_cancelled = State.CANCELLED in states and State.FAILED not in states
    return str(State.CANCELLED if is_cancelled else State.FAILED)
