"""The real entry point, on the real requests and S3 objects, under SageMaker's container layout."""

import json

import pytest

from launcher.clusters.registry import cluster_of
from launcher.clusters.sagemaker import jobs
from launcher.runs.run import Run
from launcher.verbs import control
from tests.support import awkward, budgets, webhook
from tests.support.driver import SET_UP, metrics
from tests.support.faults import FAULTY_GPU, SAVES_WHEN_ASKED
from tests.support.sagemaker import (
    ACCOUNT,
    BUCKET,
    CONFIG,
    THIS_PYTHON,
    Job,
    client,
    objects,
    run_job,
    sent_requests,
)
from tests.support.waiting import until

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("moto")]

TWO_HOSTS = "training_cfg.run.nodes=2"
PRELUDE = """
import json, os, pathlib, sys, time
env = os.environ
rank, attempt = env["NODE_RANK"], int(env["LAUNCHER_ATTEMPT"])
output, checkpoints = pathlib.Path(env["LAUNCHER_OUTPUT_DIR"]), pathlib.Path(env["LAUNCHER_CHECKPOINT_DIR"])
"""


def submit(launcher, *overrides, secrets=None):
    run = Run.open(launcher.dry_run(*ACCOUNT, *THIS_PYTHON, *overrides))
    return control.submit(run, secrets)


def stages(run):
    return {stage.name: stage for stage in control.status(run).stages}


def fetched(run, stage="training"):
    cluster_of(run).fetch(run, [stage])
    return run.folder / stage


def test_the_tiny_pipeline_trains_on_two_hosts_and_fetch_brings_the_model(launcher):
    two_hosts = ("recipes.trainer.num_nodes=2", "recipes.trainer.devices=1", "recipes.trainer.max_steps=20")
    run = launcher.launch(*ACCOUNT, *THIS_PYTHON, "pipeline=tiny", *two_hosts, SET_UP)
    ran = {stage: run_job(request, launcher) for stage, request in sent_requests(run).items()}

    assert list(ran) == ["data_preparation", "training", "evaluation"]
    assert "all 2 ranks hold the same weights" in ran["training"].log()
    assert ran["training"].path(0, "/opt/ml/model/model.safetensors").exists()
    assert not any(ran["training"].path(1, "/opt/ml/model").iterdir())
    assert not any(ran["data_preparation"].path(0, "/opt/ml/model").iterdir())
    status = launcher.stages(run)
    assert [(stage["state"], stage["attempts"]) for stage in status.values()] == [("succeeded", 1)] * 3
    assert not (run / "training/status.json").exists()
    assert status["evaluation"]["results"]["loss"] == status["evaluation"]["metrics"]["loss"]

    launcher.cli("fetch", run)
    losses = [line["loss"] for line in metrics(run / "training") if "loss" in line]
    assert status["training"]["metrics"]["loss"] == losses[-1] < losses[0]
    assert (run / "training/output/model.safetensors").stat().st_size > 0
    assert "set up node 1" in (run / "training/logs/node-1.log").read_text()
    assert any((run / "evaluation/output").iterdir())


def test_arguments_variables_secrets_and_data_reach_the_program_unchanged(launcher):
    values = [*awkward.VALUES, "x" * 600]
    secret = "hf_s3cr3t-value"
    launcher.write("my data/née.txt", "from this machine")
    for key in ("corpus/a.txt", "corpus-old/b.txt"):
        client("s3").put_object(Bucket=BUCKET, Key=key, Body=b"")
    script = """
seen = {"token": env["MY_TOKEN"][::-1], "local": open("/opt/given/née.txt").read(),
        "channel": os.listdir(env["SM_CHANNEL_TRAIN"])}
(output / "seen.json").write_text(json.dumps(seen))
print("the token is", env["MY_TOKEN"])
"""
    folder = launcher.dry_run(
        *ACCOUNT, *THIS_PYTHON, *launcher.script(awkward.REPORTS + PRELUDE + script), f"env_vars.MY_TOKEN={secret}",
        "container_mounts=['my data:/opt/given:ro']", f"{CONFIG}.inputs.s3.train=s3://{BUCKET}/corpus",
        *awkward.overrides(values),
    )  # fmt: skip
    run = control.submit(Run.open(folder), {"MY_TOKEN": secret})
    request = sent_requests(folder)["training"]
    job = run_job(request, launcher)

    assert not client("secretsmanager").list_secrets()["SecretList"]
    assert json.loads((fetched(run) / "output/seen.json").read_text()) == {
        "token": secret[::-1],
        "local": "from this machine",
        "channel": ["a.txt"],
    }
    awkward.assert_arrived(folder, values)
    assert "the token is ***" in job.log()
    stored = [
        *objects(f"s3://{BUCKET}/runs/").values(),
        *(p.read_bytes() for p in folder.rglob("*") if p.is_file()),
    ]
    assert not any(secret.encode() in data for data in stored)


def test_a_stage_after_a_failed_one_starts_and_is_skipped(launcher):
    script = launcher.script("raise ValueError('no good')", "custom")
    run = submit(launcher, "stages=[custom,training]", *script, "custom.makes=[dataset]", "max_restarts=0")
    requests = sent_requests(run.folder)
    failed = run_job(requests["custom"], launcher, expect=1)
    run_job(requests["training"], launcher, expect=70)

    assert failed.path(0, "/opt/ml/output/failure").read_text() == "ValueError: no good"
    assert [(stage.state, stage.reason) for stage in stages(run).values()] == [
        ("failed", "ValueError: no good"),
        ("skipped", "needs the dataset from custom, which failed"),
    ]


def test_local_data_appears_at_its_own_path(launcher):
    for name in ("a.jsonl", "b.jsonl"):
        launcher.write(f"texts/{name}", json.dumps({"text": f"This is the text of the file {name}."}) + "\n")
    launcher.write("texts/private.txt", "stays here")
    run = submit(
        launcher, "stages=[quality_filtering]", "quality_filtering=generic/deduplicate",
        "quality_filtering.data.train_dir='texts/*.jsonl'",
    )  # fmt: skip
    job = run_job(sent_requests(run.folder)["quality_filtering"], launcher)

    assert sorted(p.name for p in job.path(0, "/opt/ml/input/data/launcher-data").rglob("*.*l")) == [
        "a.jsonl",
        "b.jsonl",
    ]
    assert not list(job.path(0, "/opt/ml").rglob("private.txt"))
    assert stages(run)["quality_filtering"].state == "succeeded"


def test_after_a_crash_every_host_sees_the_checkpoints_of_all(launcher):
    script = """
import socket
if attempt == 1:
    (checkpoints / f"shard-{rank}").write_text(rank)
    address = (env["MASTER_ADDR"], int(env["MASTER_PORT"]))
    if rank == "0":
        socket.create_server(address).accept()
        time.sleep(600)
    while socket.socket().connect_ex(address):
        time.sleep(0.05)
    sys.exit(3)
(output / f"saw-{rank}").write_text(" ".join(sorted(os.listdir(checkpoints))))
"""
    run = submit(launcher, *launcher.script(PRELUDE + script), TWO_HOSTS)
    run_job(sent_requests(run.folder)["training"], launcher)

    assert stages(run)["training"].attempts == 2
    assert [(fetched(run) / f"output/saw-{rank}").read_text() for rank in (0, 1)] == ["shard-0 shard-1"] * 2


def test_an_interrupted_job_saves_and_its_restart_goes_on_with_its_history(launcher):
    script = """
if attempt == 1:
    pathlib.Path(env["LAUNCHER_HEARTBEAT_FILE"]).touch()
    (output / f"draft-{rank}").touch()
    if rank == "0":
        pathlib.Path(env["LAUNCHER_STAGE_DIR"], "samples.jsonl").write_text("a sample")
        pathlib.Path(env["LAUNCHER_METRICS_FILE"]).write_text('{"step": 7}\\n')
    print("working", flush=True)
    while not os.path.exists(env["LAUNCHER_STOP_FILE"]):
        time.sleep(0.05)
    (checkpoints / f"shard-{rank}").write_text(rank)
    pathlib.Path(env["LAUNCHER_PAUSED_FILE"]).touch()
else:
    (output / f"draft-{rank}").unlink()
    (output / f"saw-{rank}").write_text(" ".join(sorted(os.listdir(checkpoints))))
"""
    run = submit(launcher, *launcher.script(PRELUDE + script), TWO_HOSTS, f"{CONFIG}.spot=true")
    request = sent_requests(run.folder)["training"]
    with Job(request, launcher) as job:
        until(lambda: stages(run)["training"].metrics.get("step") == 7 and "working" in job.log(1))
        until(lambda: (fetched(run) / "samples.jsonl").exists())
        job.terminate()
        assert job.wait() == [75, 75]
    run_job(request, launcher)

    folder = fetched(run)
    attempts = json.loads((folder / "status.json").read_text())["attempts"]
    assert [(a["outcome"], a["reason"]) for a in attempts] == [
        ("interrupted", "was ended by SIGTERM, and saved its work"),
        ("succeeded", ""),
    ]
    assert {path.name: path.read_text() for path in (folder / "output").iterdir()} == {
        "saw-0": "shard-0 shard-1",
        "saw-1": "shard-0 shard-1",
    }
    assert "attempt 1" in (folder / "logs/node-1.log").read_text()


def test_a_hardware_fault_fails_the_job_so_that_sagemaker_repairs_it_and_the_stage_goes_on(launcher):
    run = submit(launcher, *launcher.script(FAULTY_GPU), "env_vars.FAULTS=1", TWO_HOSTS)
    request = sent_requests(run.folder)["training"]
    job = run_job(request, launcher, expect=75)
    assert "ECC error" in job.path(0, "/opt/ml/output/failure").read_text()
    run_job(request, launcher)
    assert (stages(run)["training"].state, stages(run)["training"].attempts) == ("succeeded", 2)


def test_a_stage_that_is_submitted_again_finds_its_checkpoints(launcher):
    script = "found = any(checkpoints.iterdir())\n(checkpoints / 'saved').touch()\nsys.exit(not found)"
    run = submit(launcher, *launcher.script(PRELUDE + script), "max_restarts=0")
    first = sent_requests(run.folder)["training"]
    run_job(first, launcher, expect=1)

    (run.folder / "training/job_id").unlink()
    run = control.submit(run)
    second = sent_requests(run.folder)["training"]
    run_job(second, launcher)
    assert second["TrainingJobName"] == first["TrainingJobName"] + "-2"
    assert stages(run)["training"].state == "succeeded"


def test_a_secret_that_cannot_be_read_fails_the_stage_with_the_cause(launcher):
    run = submit(
        launcher, *launcher.script(""), "env_vars.MY_TOKEN=abcdefghij", secrets={"MY_TOKEN": "abcdefghij"}
    )
    name = json.loads((run.folder / "submission.json").read_text())["secret"]
    client("secretsmanager").delete_secret(SecretId=name, ForceDeleteWithoutRecovery=True)
    job = run_job(sent_requests(run.folder)["training"], launcher, expect=1)

    stage = stages(run)["training"]
    assert stage.state == "failed"
    assert (
        f"cannot read the secret {name}" in stage.reason == job.path(0, "/opt/ml/output/failure").read_text()
    )


@pytest.mark.parametrize("now", [False, True], ids=["cancel", "now"])
def test_cancel_takes_a_last_checkpoint_unless_now(launcher, monkeypatch, now):
    run = submit(launcher, *launcher.script(SAVES_WHEN_ASKED), TWO_HOSTS)
    request = sent_requests(run.folder)["training"]
    with Job(request, launcher) as job:
        until(lambda: stages(run)["training"].metrics.get("step"))
        # moto cannot stop a job. SageMaker does it with SIGTERM.
        monkeypatch.setattr(jobs, "stop", lambda *_: job.terminate())
        control.cancel(run, now)
        job.wait()
    last = metrics(fetched(run))[-1]["step"]
    saved = [name for name in objects(request["CheckpointConfig"]["S3Uri"]) if name.endswith("manifest.json")]
    assert saved == ([] if now else [f"checkpoint-{last}/manifest.json"])

    # A job that starts after the run's secret has gone does nothing.
    with Job(request, launcher) as job:
        job.wait()
    assert (stages(run)["training"].state, stages(run)["training"].attempts) == ("cancelled", 1)


def test_a_stage_that_may_read_a_failed_scripts_work_is_skipped_and_warnings_reach_status(launcher):
    data = launcher.write("data.jsonl", '{"text": "the first of many"}\n' * 40)
    warns = "open(env['LAUNCHER_STAGE_DIR'] + '/warnings.txt', 'a').write('the well is dry\\n')\nsys.exit(3)"
    chain = "stages=[custom,training]", f"recipes.model.data.train_dir={data}", "max_restarts=0"
    run = submit(launcher, *chain, *launcher.script(PRELUDE + warns, "custom"))
    requests = sent_requests(run.folder)
    run_job(requests["custom"], launcher, expect=1)
    run_job(requests["training"], launcher, expect=70)
    assert "custom, which failed" in stages(run)["training"].reason
    assert "the well is dry" in stages(run)["custom"].warnings


def test_stages_share_their_budget_and_their_messages_through_s3(launcher):
    scripts = *launcher.script(budgets.WORKS_UNTIL_STOPPED, "a"), *launcher.script("pass", "b")
    with webhook.listening(launcher.folder / "posts") as hook:
        keys = "stages=[custom@a,custom@b]", "a.run.nodes=2", "budget.hours=1", f"notify={hook.url()}"
        run = submit(launcher, *scripts, *keys, secrets={"NOTIFY_URL": hook.url()})
        requests = sent_requests(run.folder)
        board = f"{requests['a']['Environment']['LAUNCHER_S3_FOLDER']}/.board".split("/", 3)[3]
        with Job(requests["a"], launcher) as job:
            until(job.path(0, "/opt/ml/model/at-work-0").exists)
            spent = json.dumps(budgets.job_that_spent(1))
            client("s3").put_object(Bucket=BUCKET, Key=f"{board}/spend/another.json", Body=spent)
            assert job.wait() == [1, 1], job.log()
        run_job(requests["b"], launcher, expect=70)
    a, b = stages(run).values()
    assert (a.cause, a.history[0]["checkpoint"], b.state, b.attempts) == ("budget", 7, "skipped", 0)
    assert hook.events() == ["budget", "ended"]
    assert hook.bodies()[1]["text"].startswith(f"Run {run.folder.name} failed: a failed, b skipped")
    listed = client("s3").list_objects_v2(Bucket=BUCKET, Prefix=f"{board}/spend/")["Contents"]
    assert len(listed) == 3
