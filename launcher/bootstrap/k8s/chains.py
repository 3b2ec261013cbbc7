"""Releases the suspended stages of runs as their edges allow. All state is in annotations, so any pod can carry on.

A chain is one run: {"dependency", "after": [target], "stages": [target], "release": merge patch}.
A target has a `name` to show and an API `path`, with `{}` for the namespace. A stage's also has `needs`, the names
of the stages that it waits for. A chain may also have a "secret", a target with a `uid`, to delete at its end.
With "watched", the label of its pods, those are watched for faulty nodes until its end.
A run or a sweep may have a "prefetch", the target of a Job with its own `release`, which goes between `after` and
the stages. A sweep's may have a "secret" too.
"""

from __future__ import annotations

import json
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence

from launcher.agent.graph import next_turns
from launcher.bootstrap.k8s import turns
from launcher.bootstrap.k8s.turns import Object

POLL_SECONDS = 1
_READS_A_POLL = 20
"""The runs of a large sweep are looked at less often, to spare the API."""
SWEEP_KEY = "sweep.json.gz"
"""A sweep's chains are too long for an argument, and lie in its ConfigMap under this key."""

Call = Callable[[Object, "Object | None"], "Object | None"]
"""This reads a target, or patches it. It returns the object, or None if that is gone."""

Delete = Callable[[Object], None]

Watch = Callable[[Sequence[str]], None]
"""This is called every second with the labels of the watched runs that are going."""


class RefusedError(Exception):
    """The API does not let the sequencer's account do this."""


class Outcomes:
    """Remembers how objects have ended, by path, since the cluster may remove them afterwards."""

    def __init__(self, call: Call, succeeded: Iterable[str] = ()) -> None:
        self._call = call
        self._ended: dict[str, bool] = {}
        self._gone: set[str] = set()
        self._going: set[str] = set()
        self.vouched_for = set(succeeded)
        """These were seen to succeed earlier. If one is gone, it was cleaned up, and is no failure."""

    def of(self, target: Object) -> bool | None:
        """Returns whether the object has succeeded, or None if it is yet to end."""
        path = target["path"]
        if not (path in self._ended or path in self._gone or path in self._going):
            if not (found := self._call(target, None)):
                self._gone.add(path)
            elif turns.is_over(found):
                self._ended[path] = turns.succeeded(found)
            else:
                self._going.add(path)
        return path in self.vouched_for if path in self._gone else self._ended.get(path)

    def look_again(self) -> None:
        self._going.clear()


class Prefetch:
    """Follows the Job that fetches ahead, if there is one. All runs of a sweep wait for the same."""

    def __init__(self, call: Call, delete: Delete, target: Object | None) -> None:
        self._call, self._delete, self._target = call, delete, target
        self._secret: Object | None = target and target.get("secret")
        self._is_going = self.was_refused = False

    def is_over(self) -> bool:
        """Releases the Job if it still waits, and returns whether there is no more to wait for."""
        if self._target and not self._is_going:
            try:
                self._is_going = self._look(self._target)
            except RefusedError as error:  # A site's own account may have rights on the stages' kind only.
                print(f"{self._target['name']} is left out: {error}", flush=True)
            if not self._is_going:
                self._target = None
                self.delete_secret()
        return not self._target

    def _look(self, target: Object) -> bool:
        """Returns whether the Job is going."""
        if not (found := self._call(target, None)):
            return False
        if turns.turn(found) == turns.WAITING:
            self._call(target, target["release"])
        if turns.was_refused(found):
            # Its pod holds the cause, and so must stay.
            self._call(target, {"spec": {"ttlSecondsAfterFinished": None}})
            self.was_refused = True
        return not turns.is_over(found)

    def look_again(self) -> None:
        self._is_going = False

    def delete_secret(self) -> None:
        if self._secret:
            self._delete(self._secret)
            self._secret = None


class Chain:
    def __init__(
        self, call: Call, outcomes: Outcomes, prefetch: Prefetch, spec: Object, sweep: str | None
    ) -> None:
        self._call, self._outcomes, self._spec, self._sweep = call, outcomes, spec, sweep
        self.secret: Object | None = spec.get("secret")
        self.watched: str | None = spec.get("watched")
        self._prefetch = prefetch
        self._targets = {target["path"]: target for target in (*spec["after"], *spec["stages"])}
        before = [target["path"] for target in spec["after"]]
        paths = {stage["name"]: stage["path"] for stage in spec["stages"]}
        self._edges: dict[str, list[str]] = {path: [] for path in before}
        self.waiting: dict[str, list[str]] = {}
        """Maps each stage that is yet to have its turn to the successes that are noted on it."""
        for stage in spec["stages"]:
            path = stage["path"]
            self._edges[path] = [*before, *(paths[name] for name in stage.get("needs", ()))]
            found = call(stage, None)
            if found and self._is_ours_to_release(found):
                self.waiting[path] = json.loads(found["metadata"]["annotations"].get(turns.SUCCESSES, "[]"))
                outcomes.vouched_for.update(self.waiting[path])
            elif found and turns.turn(found) == turns.RELEASED and turns.holder(found) == sweep:
                outcomes.vouched_for.update(self._edges[path])

    def _is_ours_to_release(self, found: Object) -> bool:
        """A point that was resumed, or submitted by itself, has a sequencer of its own."""
        return turns.turn(found) == turns.WAITING and turns.holder(found) == self._sweep

    def is_over(self) -> bool:
        return not self.waiting and all(self._outcomes.of(each) is not None for each in self._spec["stages"])

    def advance(self) -> None:
        """Releases or skips each stage whose turn has come."""
        begun = self._edges.keys() - self.waiting
        awaited = begun.intersection(name for stage in self.waiting for name in self._edges[stage])
        outcomes = {path: self._outcomes.of(self._targets[path]) for path in awaited}
        ended = {path: outcome for path, outcome in outcomes.items() if outcome is not None}
        due = next_turns(self._edges, begun, ended, self._spec["dependency"])
        for stage, at_fault in due.skipped.items():
            marks = {turns.TURN: turns.SKIPPED, turns.SKIPPED_BECAUSE: self._targets[at_fault]["name"]}
            self._give_turn(stage, {"metadata": {"annotations": marks}}, turns.SKIPPED)
        for stage in due.ready if due.ready and self._has_fetched() else ():
            self._give_turn(stage, self._spec["release"], turns.RELEASED)
        if self._spec["dependency"] == "afterok":
            self._note_successes([path for path, succeeded in ended.items() if succeeded])

    def _has_fetched(self) -> bool:
        """Returns whether the stages may start. Only the hub's refusal skips them."""
        if not self._prefetch.is_over():
            return False
        marks = {turns.TURN: turns.SKIPPED, turns.HUB_REFUSED: "true"}
        for stage in list(self.waiting) if self._prefetch.was_refused else ():
            self._give_turn(stage, {"metadata": {"annotations": marks}}, turns.SKIPPED)
        return not self._prefetch.was_refused

    def _give_turn(self, stage: str, patch: Object, turn: str) -> None:
        target = self._targets[stage]
        if (found := self._call(target, None)) and self._is_ours_to_release(found):
            self._call(target, patch)
            print(f"{stage.rpartition('/')[2]}: {turn}", flush=True)
        del self.waiting[stage]

    def _note_successes(self, succeeded: Sequence[str]) -> None:
        """A stage may wait for a slow one long after a quick one has been cleaned up, and this pod replaced."""
        for stage, noted in self.waiting.items():
            if news := [path for path in self._edges[stage] if path in succeeded and path not in noted]:
                noted.extend(news)
                patch = {"metadata": {"annotations": {turns.SUCCESSES: json.dumps(noted)}}}
                self._call(self._targets[stage], patch)


def sequence(call: Call, delete: Delete, chain: Object, watch: Watch = lambda runs: None) -> None:
    """Returns once every stage of the run has had its turn. With a Secret, or if it is watched, it must have ended."""
    sweep = {"name": None, "cap": None, "shared": None, "points": [chain], "succeeded": []}
    sequence_sweep(call, delete, sweep | {"prefetch": chain.get("prefetch")}, watch)


def sequence_sweep(call: Call, delete: Delete, sweep: Object, watch: Watch = lambda runs: None) -> None:
    """Returns once the shared run and all points have come as far as `sequence` says.

    Points take their places in order, so a pod that starts anew comes to the very ones that hold them.
    """
    outcomes, prefetch = Outcomes(call, sweep["succeeded"]), Prefetch(call, delete, sweep.get("prefetch"))
    queue, cap = deque(sweep["points"]), sweep["cap"] or len(sweep["points"])
    followed: list[Chain] = []

    def begin(spec: Object) -> Chain:
        chain = Chain(call, outcomes, prefetch, spec, sweep["name"])
        if chain.secret or chain.watched:
            followed.append(chain)
        return chain

    shared = [begin(sweep["shared"])] if sweep["shared"] else []
    active: list[Chain] = []
    while True:
        for chain in (*shared, *active):
            chain.advance()
        for chain in [chain for chain in followed if chain.is_over()]:
            followed.remove(chain)
            if chain.secret:
                delete(chain.secret)
        active = [chain for chain in active if chain.waiting or (queue and not chain.is_over())]
        if queue and len(active) < cap:
            active += [begin(queue.popleft()) for _ in range(min(cap - len(active), len(queue)))]
        elif queue or followed or any(chain.waiting for chain in (*shared, *active)):
            for _ in range(max(1, len(followed) // _READS_A_POLL)):
                time.sleep(POLL_SECONDS)
                watch([chain.watched for chain in followed if chain.watched])
            outcomes.look_again()
            prefetch.look_again()
        else:
            prefetch.delete_secret()
            return
