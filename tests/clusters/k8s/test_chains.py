"""The order in which the sequencer gives out turns, from any state in which a new pod may find the stages."""

from collections import Counter

import pytest

from launcher.bootstrap.k8s import chains
from launcher.bootstrap.k8s.turns import HELD_BY, SUCCESSES, TURN


class Stages:
    """Stands for the API. A released stage ends once it has been looked at three times, or as often as `slow` says."""

    def __init__(self, turns, failing=(), slow=(), sweep=None):
        held = {HELD_BY: sweep} if sweep else {}
        self.annotations = {name: {TURN: turn, **held} for name, turn in turns.items()}
        self.failing, self.slow, self.looks, self.events = failing, dict(slow), Counter(), []

    def call(self, target, patch):
        name = target["name"]
        if name not in self.annotations:
            return None
        own, lasts = self.annotations[name], self.slow.get(name, 3)
        if patch:
            own |= patch["metadata"]["annotations"]
            self.events += [f"{name} {own[TURN]}"] * (TURN in patch["metadata"]["annotations"])
        elif own[TURN] == "released":
            self.looks[name] += 1
            self.events += [f"{name} ends"] * (self.looks[name] == lasts)
        ending = {"type": "Failed" if name in self.failing else "Complete", "status": "True"}
        conditions = [ending] * (self.looks[name] >= lasts)
        return {"metadata": {"annotations": dict(own)}, "status": {"conditions": conditions}}

    def delete(self, target):
        self.events.append(f"{target['name']} deleted")


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(chains, "POLL_SECONDS", 0)


def chain(edges, after="", dependency="afterok"):
    return {
        "dependency": dependency,
        "after": [{"name": name, "path": name} for name in after],
        "stages": [{"name": name, "path": name, "needs": list(needs)} for name, needs in edges.items()],
        "release": {"metadata": {"annotations": {TURN: "released"}}},
    }


def waiting(names):
    return dict.fromkeys(names, "waiting")


@pytest.mark.parametrize(
    ("turns", "failing", "events"),
    [
        ({"a": "released", **waiting("bc")}, "a", ["a ends", "b skipped", "c skipped"]),
        ({"b": "released", "c": "waiting"}, "", ["b ends", "c released"]),
        ({"a": "released", "c": "waiting"}, "", ["c skipped"]),
        (waiting("abc"), "", ["a released", "a ends", "b released", "b ends", "c released"]),
    ],
    ids=["a failure", "the first was cleaned up", "the second was deleted", "nothing has begun"],
)
def test_a_chain_goes_on_from_any_state(turns, failing, events):
    stages = Stages(turns, failing)
    chains.sequence(stages.call, stages.delete, chain({"a": "", "b": "a", "c": "ab"}))
    assert stages.events == events


@pytest.mark.parametrize(("dependency", "turn"), [("afterok", "skipped"), ("afterany", "released")])
def test_a_failure_in_a_graph_concerns_only_its_own_branch(dependency, turn):
    stages = Stages(waiting("abcd"), failing="a", slow={"b": 9})
    chains.sequence(
        stages.call, stages.delete, chain({"a": "", "b": "", "c": "a", "d": "b"}, dependency=dependency)
    )
    assert stages.events == ["a released", "b released", "a ends", f"c {turn}", "b ends", "d released"]


def test_a_success_that_is_noted_outlasts_its_object():
    stages = Stages({"b": "released", "c": "waiting"})
    stages.annotations["c"][SUCCESSES] = '["a"]'
    chains.sequence(stages.call, stages.delete, chain({"a": "", "b": "", "c": "ab"}))
    assert stages.events == ["b ends", "c released"]


def run_sweep(stages, cap):
    points = [chain({name: ""}, after="s") for name in "abcd"]
    sweep = {"name": "sweep", "cap": cap, "shared": chain({"s": ""}), "points": points, "succeeded": []}
    chains.sequence_sweep(stages.call, stages.delete, sweep)
    return stages.events


def test_points_follow_the_shared_run_and_any_that_ends_makes_room():
    assert run_sweep(Stages(waiting("sabcd"), slow={"a": 99}, sweep="sweep"), cap=2) == [
        *("s released", "s ends", "a released", "b released"),
        *("b ends", "c released", "c ends", "d released"),
    ]


def test_a_failed_shared_run_skips_every_point():
    events = run_sweep(Stages(waiting("sabcd"), failing="s", sweep="sweep"), cap=1)
    assert events[2:] == [f"{name} skipped" for name in "abcd"]


def test_a_new_pod_keeps_to_the_cap_although_earlier_runs_were_cleaned_up():
    events = run_sweep(Stages({"b": "released", **waiting("cd")}, sweep="sweep"), cap=1)
    assert events == ["b ends", "c released", "c ends", "d released"]


def test_a_point_that_was_resumed_is_left_to_its_own_sequencer():
    stages = Stages(waiting("sabcd"), sweep="sweep")
    del stages.annotations["b"][HELD_BY]
    assert run_sweep(stages, cap=None) == ["s released", "s ends", "a released", "c released", "d released"]


def test_each_runs_secret_goes_at_its_own_end_also_if_its_last_stage_is_skipped():
    stages = Stages(waiting("abc"), failing="a", slow={"c": 9}, sweep="sweep")
    points = [
        chain({"a": "", "b": "a"}) | {"secret": {"name": "x"}},
        chain({"c": ""}) | {"secret": {"name": "y"}},
    ]
    sweep = {"name": "sweep", "cap": None, "shared": None, "points": points, "succeeded": []}
    chains.sequence_sweep(stages.call, stages.delete, sweep)
    assert stages.events[2:] == ["a ends", "b skipped", "x deleted", "c ends", "y deleted"]


@pytest.mark.parametrize("failing", ["", "p"])
def test_stages_start_once_the_prefetch_job_has_ended_even_if_it_failed(failing):
    stages = Stages({"x": "released", "p": "waiting", "a": "waiting"}, failing)
    spec = chain({"a": ""}, after="x")
    spec["prefetch"] = {"name": "p", "path": "p", "release": spec["release"]}
    chains.sequence(stages.call, stages.delete, spec)
    assert stages.events == ["x ends", "p released", "p ends", "a released"]


def test_stages_start_although_the_account_has_no_rights_on_the_prefetch_job():
    def call(target, patch):
        if target["name"] == "p":
            raise chains.RefusedError("jobs.batch is forbidden")
        return stages.call(target, patch)

    stages = Stages({"a": "waiting"})
    chains.sequence(call, stages.delete, chain({"a": ""}) | {"prefetch": {"name": "p", "path": "p"}})
    assert stages.events == ["a released"]
