"""Uses up a budget at a moment of the test's choice, and takes a sweep through its budget on any back end."""

import json

from launcher import api
from launcher.agent.files import write_json
from tests.support import sweeps, webhook
from tests.support.waiting import until

WORKS_UNTIL_STOPPED = """
import json, os, pathlib, sys, time
from launcher.agent import checkpoints
env = os.environ
output = pathlib.Path(env["LAUNCHER_OUTPUT_DIR"])
if sys.argv[1:] in ([], ["stays"]) and not env["LAUNCHER_RESUME_FROM"]:
    pathlib.Path(env["LAUNCHER_HEEDS_STOP_FILE"]).write_text("1")
    (output / f"at-work-{env['NODE_RANK']}").touch()
    while not os.path.exists(env["LAUNCHER_STOP_FILE"]):
        time.sleep(0.05)
    if env["NODE_RANK"] == "0":
        folder = checkpoints.folder_for(pathlib.Path(env["LAUNCHER_CHECKPOINT_DIR"]), 7)
        folder.mkdir(parents=True)
        (folder / "work").write_text("7")
        checkpoints.seal(folder, 7)
    pathlib.Path(env["LAUNCHER_PAUSED_FILE"]).touch()
"""
"""Ends at once, unless it has no checkpoint and no argument but `stays`. Then it works until it is asked to save."""


def job_that_spent(hours, nodes=1, dollars_per_hour=None):
    return {"hours": hours, "nodes": nodes, "dollars_per_hour": dollars_per_hour, "is_over": True}


def spend(folder, *arguments):
    """Notes one more job on the board of the run or sweep in this folder, since no test can wait for hours."""
    write_json(folder / ".board/spend/another.json", job_that_spent(*arguments))


def files_with_the_url(*folders):
    files = (file for folder in folders for file in folder.rglob("*") if file.is_file())
    return [file for file in files if webhook.TOKEN.encode() in file.read_bytes()]


def take_a_sweep_through_its_budget(launcher, results, url, posts, *cluster):
    """Of three points on two nodes each, the second meets the budget. The jobs keep their folders in `results`."""
    points = *launcher.script(WORKS_UNTIL_STOPPED), "training_cfg.script_args=first,stays,last"
    limits = "budget.dollars=100", "prices.cpu=5", "sweep.max_parallel=1", f"notify={url}"
    sweep = sweeps.written_sweep(launcher, *points, "training_cfg.run.nodes=2", *limits, *cluster)
    launcher.env["NOTIFY_URL"] = url
    submitting = launcher.start("submit", sweep.folder)
    output = results / sweep.runs[1].folder.name / "training/output"
    until(lambda: len(list(output.glob("at-work-*"))) == 2, timeout=600)
    spend(results / sweep.folder.name, 10, 2, 5)
    submitting.communicate()

    first, stays, last = (point.stages[0] for point in api.wait(sweep).points)
    assert (first.state, stays.state, last.state) == ("succeeded", "failed", "skipped")
    assert (stays.cause, stays.attempts, last.attempts) == ("budget", 1, 0)
    assert stays.reason.endswith("its checkpoint is of step 7")
    assert [event["kind"] for event in (*stays.events, *last.events)] == ["budget"]
    assert last.reason == "not started: budget.dollars=100 is used up; resume with a larger one"
    until(lambda: len(posts()) >= 2)
    assert [post["body"]["event"] for post in posts()] == ["budget", "sweep_ended"]
    assert posts()[1]["body"]["text"].endswith("has ended: 2 failed, 1 succeeded")

    assert "the sweep has spent 100." in launcher.cli("resume", sweep.folder, expect=2).stderr
    printed = launcher.cli("resume", sweep.folder, "budget.dollars=200", "--json").stdout
    assert len(list(map(json.loads, printed.splitlines()))) == 3
    ended = api.wait(sweep)
    assert (ended.state, [point.stages[0].attempts for point in ended.points]) == ("succeeded", [1, 2, 1])
    until(lambda: len(posts()) >= 3)
    assert [post["body"]["text"].partition(": ")[2] for post in posts()[2:]] == ["2 succeeded"]
    assert webhook.TOKEN not in printed
    assert not files_with_the_url(launcher.results, *(results / run.folder.name for run in sweep.runs))
