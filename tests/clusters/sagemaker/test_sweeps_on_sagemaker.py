"""Sweeps: the points' real entry points under SageMaker's container layout, and the calls that `status` makes."""

import json
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest

from launcher.agent import records
from launcher.bootstrap.sagemaker import layout
from launcher.cli.main import main
from launcher.clusters import listing
from launcher.clusters.sagemaker.account import Place
from launcher.clusters.sagemaker.journal import Journal
from launcher.verbs import control
from tests.support.sagemaker import (
    ACCOUNT,
    BUCKET,
    REGION,
    ROLE,
    THIS_PYTHON,
    client,
    forget_clients,
    objects,
    run_job,
    sent_requests,
)
from tests.support.sweeps import states, with_shared_stage, written_sweep

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("moto")]

EACH = 10


@contextmanager
def watching(**answers):
    """Yields the calls made. An operation that is named gets the answer of its function, and not moto's."""
    calls = []

    def answer(model, params, **_):
        calls.append(model.name)
        if model.name in answers and (given := answers[model.name](json.loads(params["body"]))) is not None:
            return SimpleNamespace(status_code=400 if "Error" in given else 200), given
        return None

    for service in ("sagemaker", "s3"):
        client(service).meta.events.register("before-call", answer)
    try:
        yield calls
    finally:
        forget_clients()


def test_points_take_the_output_of_the_shared_stage_and_status_tells_a_skipped_one(launcher, monkeypatch):
    overrides = (*ACCOUNT, *THIS_PYTHON, *with_shared_stage(launcher, "a,b"), "sweep.max_parallel=1")
    sweep, order = written_sweep(launcher, *overrides), []
    waiting = {run.folder.name: run for run in sweep.runs}

    def run_what_was_submitted(said):
        if run := waiting.pop(said.removeprefix("Submitted ").rstrip("."), None):
            order.append(run)
            if not waiting:
                key = f"runs/{layout.Manifest.read(sweep.shared.folder).name}/data_preparation/status.json"
                client("s3").delete_object(Bucket=BUCKET, Key=key)
            [request] = sent_requests(run.folder).values()
            run_job(request, launcher, expect=0 if waiting else records.EXIT_SKIPPED)

    control.submit(sweep, {}, run_what_was_submitted)
    assert order == sweep.runs
    # moto calls every job completed, so only the board can tell that the last was skipped.
    with monkeypatch.context() as patch:
        patch.setattr(listing, "MOST_READ", 0)
        assert [point.stages[0].state for point in control.status(sweep).points] == ["succeeded", "skipped"]
    assert "needs the dataset from data_preparation" in control.status(sweep).points[1].stages[0].reason
    assert [main([verb, str(sweep.folder)]) for verb in ("wait", "cancel", "fetch")] == [1, 0, 0]
    assert states(sweep) == ["succeeded", "succeeded", "skipped"]
    assert (sweep.points[0].run.folder / "custom/output/seen.txt").read_text() == "a True"


def test_local_data_is_uploaded_once_and_a_full_quota_is_waited_out(launcher):
    launcher.write("my data/a.txt", "from this machine")
    points = (
        *launcher.script(""),
        "training_cfg.script_args=a,b,c",
        "container_mounts=['my data:/given:ro']",
    )
    sweep = written_sweep(launcher, *ACCOUNT, *points)
    answers = iter([None, None, {"Error": {"Code": "ResourceLimitExceeded", "Message": "full"}}, None])
    said = []
    with watching(CreateTrainingJob=lambda _: next(answers)) as calls:
        control.submit(sweep, {}, said.append)

    assert "no room" in said[2] and all(run.job_ids() for run in sweep.runs)
    channels = [sent_requests(run.folder)["training"]["InputDataConfig"][1] for run in sweep.runs]
    [uri] = {channel["DataSource"]["S3DataSource"]["S3Uri"] for channel in channels}
    assert objects(uri) == {"given/a.txt": b"from this machine"}
    assert calls.count("PutObject") == 1 + 3 * calls.count("CreateTrainingJob")


def test_cancel_stops_what_runs_and_spares_what_has_ended(launcher):
    sweep = written_sweep(launcher, *ACCOUNT, *launcher.script(""), "training_cfg.script_args=a,b,c")
    control.submit(replace(sweep, points=sweep.points[:2]), {}, print)
    known = dict(
        zip((run.job_id("training") for run in sweep.runs), ("Completed", "InProgress"), strict=False)
    )

    def describe(request):
        return request | {"TrainingJobStatus": known[request["TrainingJobName"]]}

    with watching(
        DescribeTrainingJob=describe,
        ListTrainingJobs=lambda _: {
            "TrainingJobSummaries": [describe({"TrainingJobName": n}) for n in known]
        },
        StopTrainingJob=lambda request: known.update({request["TrainingJobName"]: "Stopped"}) or {},
    ):
        assert [point.state for point in control.cancel(sweep).points] == [
            "succeeded",
            "cancelled",
            "cancelled",
        ]
    assert list(known.values()) == ["Completed", "Stopped"]


CASES = [
    # What SageMaker says of the whole, the last stage's mark, and that stage's state.
    ("Completed", "succeeded", "succeeded"),
    ("Failed", "skipped", "skipped"),
    ("InProgress", "running", "running"),
    ("Stopped", "running", "cancelled"),
]


@pytest.mark.parametrize("is_pipeline", [False, True])
def test_status_of_many_points_reads_listings(launcher, monkeypatch, is_pipeline):
    two = ("stages=[custom,conversion]", "conversion=generic/tiny", "custom.makes=[model]")
    key = "custom" if is_pipeline else "training_cfg"
    points = (*launcher.script("", key), f"{key}.script_args=range(0,{EACH * 5})", *two * is_pipeline)
    sweep = written_sweep(launcher, *ACCOUNT, *points)
    with watching() as calls:
        assert (set(states(sweep)), calls) == ({"pending"}, [])

    listed = []
    for run, (status, mark, _) in zip(sweep.runs, CASES * EACH, strict=False):
        manifest = layout.Manifest.read(run.folder)
        Journal(Place(REGION, ROLE, f"s3://{BUCKET}/runs"), finished=1).write(run.folder)
        job_id = (
            f"arn:aws:sagemaker:{REGION}:1:pipeline/{manifest.name}/execution/x"
            if is_pipeline
            else manifest.name
        )
        for stage in run.stage_names:
            run.set_job_id(stage, job_id)
            name = layout.mark(manifest.name, stage, 0, mark if stage == run.stage_names[-1] else "succeeded")
            client("s3").put_object(Bucket=BUCKET, Key=f"runs/{manifest.sweep}/{layout.BOARD}/{name}")
        if status == "Stopped":
            run.mark_cancelled()
        its = {"Completed": "Succeeded", "Failed": "Succeeded", "InProgress": "Executing"}.get(status, status)
        execution = {"PipelineExecutionArn": job_id, "PipelineExecutionStatus": its}
        listed.append(
            {"TrainingJobName": job_id, "TrainingJobStatus": status, "PipelineExecution": execution}
        )

    monkeypatch.setattr(listing, "MOST_READ", 0)
    with watching(
        ListTrainingJobs=lambda _: {"TrainingJobSummaries": listed}, Search=lambda _: {"Results": listed}
    ) as calls:
        seen = [point.stages[-1].state for point in control.status(sweep).points]
    assert seen == [state for *_, state in CASES] * EACH + ["pending"] * EACH
    assert Counter(calls) == {"Search" if is_pipeline else "ListTrainingJobs": 1, "ListObjectsV2": 1}
