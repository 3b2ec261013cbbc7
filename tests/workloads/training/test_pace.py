"""The interval between checkpoints under `auto`, and the naming of a slow rank."""

import json
import math
import socket
import time
from functools import partial

import pytest

from launcher.agent import records
from launcher.agent.events import EVENTS_FILE, add_event, read_events
from launcher.settings.training import TrainingSettings
from launcher.workloads.stage_run import StageRun, run_workload
from launcher.workloads.training.checkpoint_clock import CheckpointClock, best_interval
from tests.support.training_runs import CHECKPOINTS, attempt, stage_config

AUTO = {f"{CHECKPOINTS}.train_time_interval": "auto"}


@pytest.mark.parametrize("cost", [0.5, 5, 60])
def test_the_interval_wastes_least(cost):
    to_a_fault = 54 * 86400 / 419
    wastes_least = min(range(1, 7200), key=lambda interval: cost / interval + interval / 2 / to_a_fault)
    assert best_interval(cost, 16384, faults=0, seconds=0) == pytest.approx(wastes_least, abs=1)


def test_checkpoints_never_take_over():
    assert best_interval(60, 8, faults=100, seconds=1000) == 600


def test_faults_in_the_record_shorten_the_interval_and_pre_emptions_do_not(tmp_path):
    run = StageRun(TrainingSettings.model_validate(stage_config(AUTO)), tmp_path)
    intervals = []
    for outcome in ("interrupted", "lost"):
        attempts = [{"started": 0, "ended": 3600, "outcome": outcome}] * 2
        records.write_record(tmp_path, {"state": "running", "attempts": attempts})
        clock = CheckpointClock(run, devices=8)
        assert "held training up for 2 s" in clock.note_checkpoint(2)
        intervals.append(clock.interval)
    assert intervals == pytest.approx([math.sqrt(4 * 86400), math.sqrt(4 * 3600)], rel=0.05)


def test_half_a_line_costs_no_later_event(tmp_path):
    add_event(tmp_path, "first", "one")
    with (tmp_path / EVENTS_FILE).open("a") as file:
        file.write(json.dumps({"kind": "cut"})[:9])
    add_event(tmp_path, "second", "two", 7)
    assert [(event["kind"], event["step"]) for event in read_events(tmp_path)] == [
        ("first", None),
        ("second", 7),
    ]


def _with_a_slow_rank(what):
    import os

    import torch

    from launcher.workloads.training import slow_ranks
    from launcher.workloads.training.__main__ import main
    from launcher.workloads.training.data_order import Stream

    def delayed(function, seconds):
        return lambda *args, **kwargs: (time.sleep(seconds), function(*args, **kwargs))[1]

    slow_ranks.SECONDS_BETWEEN_PROBES = 0
    if os.environ["RANK"] == "1" and what == "compute":
        torch.mm = delayed(torch.mm, 0.01)
    elif os.environ["RANK"] == "1":
        Stream.__getitem__ = delayed(Stream.__getitem__, 0.15)
    slow_ranks._TIMES_SLOWER = 3 if what == "compute" else math.inf
    run_workload(TrainingSettings, main)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("what", "words"), [("compute", "as long to compute"), ("data", "waits for its data")]
)
def test_a_slow_rank_is_named_once_with_its_host(tmp_path, what, words):
    config = stage_config(
        {"trainer.devices": 2, "trainer.max_steps": 6, "trainer.limit_val_batches": 0, **AUTO}
    )
    done = attempt(tmp_path, config, partial(_with_a_slow_rank, what))
    (event,) = read_events(tmp_path)
    assert (event["rank"], event["host"]) == (1, socket.gethostname())
    assert words in event["message"]
    assert event["message"] in done.log
    assert "so the next is due in" in done.log
