"""What the agent passes on from a running job, and which stages it holds back."""

import json

from launcher import api
from launcher.bootstrap.k8s.start import as_message
from tests.support.faults import submitted

REMARKS = """
import os, pathlib, time
stage = pathlib.Path(os.environ["LAUNCHER_STAGE_DIR"])
(stage / "data.json").write_text('{"records": 9}')
with open(stage / "warnings.txt", "a") as file:
    print("the well is dry", file=file)
time.sleep(600)
"""
DIES_AFTER_40 = """
import json, os
with open(os.environ["TARGET"], "w") as file:
    for number in range(1000):
        assert number < 40, "the source went away"
        print(json.dumps({"text": f"record {number} " * 40}), file=file, flush=True)
"""


def test_a_running_jobs_warnings_and_data_reach_its_record(launcher):
    with submitted(launcher, *launcher.script(REMARKS)) as (run, victim):
        file = run.folder / "training/status.json"
        victim.until(lambda: file.exists() and "the well is dry" in file.read_text())
        record = json.loads(file.read_text())
    assert (record["state"], record["data"]) == ("running", {"records": 9})


def test_a_pods_last_message_keeps_the_counts_and_the_first_warnings():
    data = {"records": 9, "reasons": [{"reason": "r" * 200}] * 50}
    warnings = [f"{number} {'w' * 900}" for number in range(40)]
    record = {"state": "succeeded", "reason": "", "attempts": [{}], "data": data, "warnings": warnings}
    text = as_message(record)
    assert len(text) <= 4096
    kept = json.loads(text)
    assert (kept["data"]["records"], kept["warnings"][0][:3]) == (9, "0 w")
    assert kept["warnings"][-1] == "35 more warnings are in the log"


def test_training_is_skipped_when_the_script_that_writes_its_data_dies(launcher):
    data = launcher.folder / "data.jsonl"
    script = *launcher.script(DIES_AFTER_40, "custom"), f"env_vars.TARGET={data}", "max_restarts=0"
    run = launcher.launch(
        "stages=[custom,training]", *script, f"recipes.model.data.train_dir={data}", expect=1
    )
    custom, training = api.status(api.find(run)).stages
    assert len(data.read_text().splitlines()) == 40
    assert (custom.state, training.state, training.attempts) == ("failed", "skipped", 0)
    assert "custom, which failed" in training.reason
