"""The pods' own code, where it needs no cluster."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from launcher.agent import records
from launcher.bootstrap.k8s import reader, sequencer, start
from launcher.bootstrap.k8s.turns import TURN
from launcher.clusters.k8s import payload


def test_many_pods_lay_out_one_folder_and_a_later_payload_keeps_the_records(launcher, tmp_path):
    run = launcher.dry_run("cluster=k8s", *launcher.script("print(1)"))
    mounted, folder = tmp_path / "mounted", tmp_path / "volume" / run.name
    mounted.mkdir()
    (mounted / "runtime.zip").write_bytes((run / "runtime.zip").read_bytes())

    def lay_out():
        (mounted / start.ARCHIVE).write_bytes(payload.packed(run)[start.ARCHIVE])
        with ThreadPoolExecutor(8) as pods:
            list(pods.map(start.lay_out, [mounted] * 8, [folder] * 8))

    lay_out()
    assert (folder / "training/code/script.py").read_text() == "print(1)"
    (folder / "training/status.json").write_text("the pod's")
    (run / "training/status.json").write_text("the launcher's")
    (run / "training/run.sh").write_text("edited")
    lay_out()
    assert (folder / "training/status.json").read_text() == "the pod's"
    assert (folder / "training/run.sh").read_text() == "edited"
    assert not list(folder.rglob("*.partial"))


def test_a_long_record_is_cut_to_fit_a_termination_message_and_keeps_the_verdict():
    record = {
        "state": "failed",
        "reason": "ValueError: " + "長" * 500,
        "attempts": [{"outcome": "failed", "reason": "x" * 500}] * 40,
        "last_lines": [f"{n} " + "y" * 498 for n in range(12)],
        "metrics": {f"figure_{n}": 0.1 for n in range(500)},
    }
    message = start.as_message(record)
    short = json.loads(message)
    assert len(message.encode()) <= 4096
    assert (short["state"], len(short["attempts"])) == ("failed", 40)
    assert short["reason"].startswith("ValueError: 長")
    assert short["last_lines"][-1] == record["last_lines"][-1]


def test_the_samples_are_fetched_with_the_metrics(tmp_path, capsys):
    for name in ("metrics.jsonl", records.SAMPLES_FILE, "config.yaml"):
        (tmp_path / name).touch()
    reader.results(tmp_path)
    listed = [json.loads(line)[0] for line in capsys.readouterr().out.splitlines()]
    assert listed == ["metrics.jsonl", records.SAMPLES_FILE]


class Stages:
    """Stands for the API. A released stage ends, as `endings` says, once it has been looked at twice."""

    def __init__(self, turns, endings):
        self.turns, self.endings, self.looks, self.events = turns, endings, Counter(), []

    def call(self, target, patch=None):
        name = target["name"]
        if name not in self.turns:
            return None
        if patch:
            self.turns[name] = patch["metadata"]["annotations"][TURN]
            self.events.append(f"{name} {self.turns[name]}")
        elif self.turns[name] == "released":
            self.looks[name] += 1
            self.events += [f"{name} ends"] * (self.looks[name] == 3)
        conditions = [{"type": self.endings.get(name, "Complete"), "status": "True"}] * (self.looks[name] > 2)
        return {"metadata": {"annotations": {TURN: self.turns[name]}}, "status": {"conditions": conditions}}


@pytest.mark.parametrize(
    ("turns", "endings", "last_events"),
    [
        (
            {"a": "released", "b": "waiting", "c": "waiting"},
            {"a": "Failed"},
            ["a ends", "b skipped", "c skipped"],
        ),
        ({"b": "released", "c": "waiting"}, {}, ["b ends", "c released"]),
        ({"a": "released", "c": "waiting"}, {}, ["a ends", "c skipped"]),
        (
            {"a": "waiting", "b": "released", "c": "waiting"},
            {},
            ["a released", "a ends", "b ends", "c released"],
        ),
    ],
    ids=[
        "a failure",
        "the first was cleaned up",
        "the second was deleted",
        "the second is from an earlier submission",
    ],
)
def test_a_new_sequencer_carries_on_from_any_state(monkeypatch, turns, endings, last_events):
    monkeypatch.setattr(sequencer, "_POLL_SECONDS", 0)
    stages, release = Stages(turns, endings), {"metadata": {"annotations": {TURN: "released"}}}
    chain = {"dependency": "afterok", "after": [], "stages": [{"name": n} for n in "abc"], "release": release}
    sequencer.sequence(stages, chain)
    assert stages.events == last_events
