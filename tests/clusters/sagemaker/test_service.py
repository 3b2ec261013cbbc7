"""Submitting, watching and cancelling: against moto, and with botocore's Stubber for what moto lacks."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from datetime import UTC, datetime
from unittest.mock import Mock

import pytest
from botocore.awsrequest import AWSResponse
from botocore.stub import Stubber

from launcher.cli.main import main
from launcher.clusters.sagemaker import submission
from launcher.runs.run import Run
from launcher.verbs import control
from tests.support.sagemaker import ACCOUNT, BUCKET, CONFIG, REGION, ROLE, client, forget_clients, objects
from validations.errors import ClusterError, UsageError

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("moto")]

CHECK = "training_cfg.run.name=x"
TOKEN = "abcdefghij"
TRUST = {
    "Statement": [
        {"Effect": "Allow", "Principal": {"Service": "sagemaker.amazonaws.com"}, "Action": "sts:AssumeRole"}
    ]
}


def written(launcher, *overrides):
    return Run.open(launcher.dry_run(*ACCOUNT, *overrides))


def states(status):
    return [(stage.state, stage.reason) for stage in status.stages]


def jobs_of(run):
    found = client("sagemaker").list_training_jobs(NameContains=run.folder.name[-5:])
    return [job["TrainingJobName"] for job in found["TrainingJobSummaries"]]


def secrets_of(run):
    return [
        s["Name"]
        for s in client("secretsmanager").list_secrets()["SecretList"]
        if run.folder.name[-5:] in s["Name"]
    ]


def job(status, secondary, name="job", **more):
    return {
        "TrainingJobName": name,
        "TrainingJobArn": f"arn:aws:sagemaker:{REGION}:123456789012:training-job/{name}",
        "TrainingJobStatus": status,
        "SecondaryStatus": secondary,
        "ModelArtifacts": {"S3ModelArtifacts": "s3://bucket/model"},
        "StoppingCondition": {},
        "CreationTime": datetime.now(UTC),
        **more,
    }


def step(name, status):
    arn = job("", "", name.replace("_", "-"))["TrainingJobArn"]
    return {"StepName": name, "StepStatus": status, "Metadata": {"TrainingJob": {"Arn": arn}}}


@contextmanager
def answering(service, *answers):
    """Each is an operation, its response or error code, and perhaps the arguments that it must get."""
    with Stubber(client(service)) as stubber:
        for operation, answer, *expected in answers:
            if isinstance(answer, str):
                stubber.add_client_error(operation, answer, "the service's own words")
            else:
                stubber.add_response(operation, answer, *expected)
        yield
        stubber.assert_no_pending_responses()


def test_one_stage_is_the_training_job_of_its_request(launcher, capsys):
    run = written(launcher, CHECK, f"{CONFIG}.wait=true")
    request = json.loads((run.folder / "training/request.json").read_text())
    sent = []
    client("sagemaker").meta.events.register(
        "before-call.sagemaker.CreateTrainingJob", lambda params, **_: sent.append(json.loads(params["body"]))
    )
    assert main(["submit", str(run.folder)]) == 0

    assert sent == [request]
    assert jobs_of(run) == [request["TrainingJobName"]] == [run.job_id("training")]
    assert "on sm_jobs: succeeded" in capsys.readouterr().out
    with pytest.raises(UsageError, match="submitted already"):
        control.submit(run)


def test_what_the_config_leaves_open_is_settled_at_submission(launcher, monkeypatch):
    run = Run.open(launcher.dry_run("cluster=sm_jobs", CHECK))
    with pytest.raises(UsageError, match=f"{CONFIG}.region"):
        control.submit(run)
    monkeypatch.setenv("AWS_REGION", REGION)
    with pytest.raises(UsageError, match=f"{CONFIG}.role"):
        control.submit(run)
    monkeypatch.setenv("SAGEMAKER_ROLE_ARN", ROLE)
    made = client("sagemaker").describe_training_job(TrainingJobName=control.submit(run).job_id("training"))

    assert made["RoleArn"] == ROLE
    assert made["AlgorithmSpecification"]["TrainingImage"].startswith(f"763104351884.dkr.ecr.{REGION}.")
    code = made["InputDataConfig"][0]["DataSource"]["S3DataSource"]["S3Uri"]
    assert code.startswith(f"s3://sagemaker-{REGION}-123456789012/") and "runtime.zip" in objects(code)


def test_submit_sh_needs_only_boto3_and_stores_the_secret_in_secrets_manager(launcher):
    earlier = control.submit(written(launcher, CHECK))
    run = written(launcher, "pipeline=tiny", f"env_vars.MY_TOKEN={TOKEN}", f"after={earlier.folder}")
    for name in ("pydantic", "yaml", "jinja2", "hydra"):
        launcher.write(f"bare/{name}.py", "raise ImportError")
    python = launcher.write(
        "python", f'#!/bin/sh\nPYTHONPATH=$PYTHONPATH:{launcher.folder}/bare exec {sys.executable} "$@"'
    )
    python.chmod(0o755)

    def submit_sh(**env):
        return subprocess.run(
            [run.folder / "submit.sh"],
            env={**os.environ, "PYTHON": python, **env},
            capture_output=True,
            text=True,
        )

    assert (submit_sh().returncode, run.job_ids()) == (2, {})
    done = submit_sh(MY_TOKEN=TOKEN)
    assert done.returncode == 0, done.stderr
    held = client("sagemaker").describe_pipeline_definition_for_execution(
        PipelineExecutionArn=run.job_id("training")
    )
    assert json.loads(held["PipelineDefinition"]) == json.loads((run.folder / "pipeline.json").read_text())
    (secret,) = secrets_of(run)
    assert json.loads(client("secretsmanager").get_secret_value(SecretId=secret)["SecretString"]) == {
        "MY_TOKEN": TOKEN
    }
    assert control.status(run).state == "succeeded"
    assert not secrets_of(run)


class Killed(BaseException):
    pass


@pytest.mark.parametrize(
    ("config", "service", "call"),
    [
        (CHECK, "secretsmanager", "CreateSecret"),
        (CHECK, "sagemaker", "CreateTrainingJob"),
        ("pipeline=tiny", "sagemaker", "CreatePipeline"),
        ("pipeline=tiny", "sagemaker", "StartPipelineExecution"),
    ],
)
def test_a_submission_that_was_killed_is_finished_with_nothing_twice(launcher, config, service, call):
    run = written(launcher, config, f"env_vars.MY_TOKEN={TOKEN}")

    def die(**_):
        client(service).meta.events.unregister(f"after-call.*.{call}", die)
        raise Killed

    client(service).meta.events.register(f"after-call.*.{call}", die)
    with pytest.raises(Killed):
        control.submit(run, {"MY_TOKEN": TOKEN})
    has_started = call in ("CreateTrainingJob", "StartPipelineExecution")
    assert control.status(run).submitted == has_started

    job_id = control.submit(run, {"MY_TOKEN": TOKEN}).job_id("training")
    if config == CHECK:
        assert jobs_of(run) == [job_id]
    else:
        executions = client("sagemaker").list_pipeline_executions(PipelineName=job_id.split("/")[1])
        assert [found["PipelineExecutionArn"] for found in executions["PipelineExecutionSummaries"]] == [
            job_id
        ]
    assert len(secrets_of(run)) == 1


def test_a_refusal_is_plain_leaves_no_secret_and_can_be_tried_again(launcher):
    run = written(launcher, CHECK, f"env_vars.MY_TOKEN={TOKEN}")
    with (
        answering("sagemaker", ("create_training_job", "ResourceLimitExceeded")),
        pytest.raises(ClusterError, match=r"the service's own words.*Service Quotas"),
    ):
        control.submit(run, {"MY_TOKEN": TOKEN})
    assert (secrets_of(run), control.status(run).submitted) == ([], False)
    assert control.submit(run, {"MY_TOKEN": TOKEN}).job_ids()


def test_missing_and_expired_credentials_get_a_plain_message(launcher, monkeypatch):
    run = written(launcher, CHECK)
    with (
        answering("sts", ("get_caller_identity", "ExpiredToken")),
        pytest.raises(ClusterError, match="have expired"),
    ):
        control.submit(run)
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    for arguments in (("submit", run.folder), ("doctor", *ACCOUNT)):
        done = launcher.cli(*arguments, expect=3)
        assert "There are no AWS credentials" in done.stdout + done.stderr and "Traceback" not in done.stderr


def test_a_wrong_bucket_an_empty_channel_and_a_bad_edit_stop_the_submission(launcher):
    with pytest.raises(ClusterError, match="Create the bucket"):
        control.submit(written(launcher, CHECK, f"{CONFIG}.output_path=s3://no-such-bucket"))
    with pytest.raises(UsageError, match=f"nothing under s3://{BUCKET}/typo/"):
        control.submit(written(launcher, CHECK, f"{CONFIG}.inputs.s3.train=s3://{BUCKET}/typo"))
    run = written(launcher, CHECK)
    file = run.folder / "training/request.json"
    file.write_text(file.read_text().replace("ml.m5.2xlarge", "ml.m5.huge"))
    with pytest.raises(UsageError, match=r"ResourceConfig\.InstanceType"):
        control.submit(run)


def test_throttling_is_retried(launcher):
    class Body:
        def stream(self):
            yield b'{"__type": "ThrottlingException", "message": "Rate exceeded"}'

    answers = [AWSResponse("", 400, {}, Body())]
    run = written(launcher, CHECK)
    client("sagemaker").meta.events.register("before-send", lambda **_: answers.pop() if answers else None)
    assert jobs_of(control.submit(run)) == [run.job_id("training")] and not answers
    forget_clients()


def test_after_waits_for_a_training_job(launcher, monkeypatch):
    monkeypatch.setattr(submission, "_POLL_SECONDS", 0)
    going, failed = (
        ("describe_training_job", job(*state)) for state in [("InProgress", "Training"), ("Failed",) * 2]
    )
    created = ("create_training_job", {"TrainingJobArn": job("", "")["TrainingJobArn"]})
    with answering("sagemaker", going, going, failed, created):
        control.submit(written(launcher, CHECK, "after=job"))
    with (
        answering("sagemaker", failed),
        pytest.raises(UsageError, match="it is failed, and dependency=afterok"),
    ):
        control.submit(written(launcher, CHECK, "after=job", "dependency=afterok"))
    with pytest.raises(UsageError, match="neither a run nor a training job"):
        control.submit(written(launcher, CHECK, "after=unknown"))


def test_status_says_why_a_job_waits_or_has_ended(launcher):
    run = control.submit(written(launcher, CHECK))
    waiting = [{"Status": "Pending", "StartTime": datetime.now(UTC), "StatusMessage": "waiting for capacity"}]
    for described, expected in [
        (
            job("InProgress", "Pending", SecondaryStatusTransitions=waiting),
            ("pending", "waiting for capacity"),
        ),
        (job("InProgress", "Training"), ("running", "")),
        (job("Failed", "Failed", FailureReason="no such image"), ("failed", "no such image")),
        (
            job("Stopped", "MaxRuntimeExceeded"),
            ("failed", "reached its time limit; its checkpoints are in S3"),
        ),
        (job("Stopped", "Stopped"), ("cancelled", "was stopped in SageMaker")),
    ]:
        with answering("sagemaker", ("describe_training_job", described)):
            assert states(control.status(run)) == [expected]


def execution(status):
    return "describe_pipeline_execution", {"PipelineExecutionStatus": status}


def test_a_pipeline_that_stopped_at_a_failure_has_its_later_stages_skipped(launcher):
    run = control.submit(written(launcher, "pipeline=tiny", "dependency=afterok"))
    steps = {"PipelineExecutionSteps": [step("data_preparation", "Failed")]}
    failed = ("describe_training_job", job("Failed", "Failed", FailureReason="no such image"))
    with answering("sagemaker", execution("Failed"), ("list_pipeline_execution_steps", steps), failed):
        skipped = ("skipped", "data_preparation did not succeed, and dependency=afterok")
        assert states(control.status(run)) == [("failed", "no such image"), skipped, skipped]


def test_cancel_stops_a_pipeline_and_warns_the_steps_that_might_still_start(launcher):
    run = control.submit(
        written(launcher, "pipeline=tiny", f"env_vars.MY_TOKEN={TOKEN}"), {"MY_TOKEN": TOKEN}
    )

    def looks(whole, first, *its_job):
        steps = {"PipelineExecutionSteps": [step("data_preparation", first)]}
        return (
            execution(whole),
            ("list_pipeline_execution_steps", steps),
            ("describe_training_job", job(*its_job)),
        )

    with answering("sagemaker", *looks("Executing", "Executing", "InProgress", "Training")):
        assert [state for state, _ in states(control.status(run))] == ["running", "pending", "pending"]
    stop = (
        "stop_pipeline_execution",
        {},
        {"PipelineExecutionArn": run.job_id("training")},
    )
    with answering(
        "sagemaker", execution("Executing"), stop, *looks("Stopped", "Stopped", "Stopped", "Stopped")
    ):
        assert states(control.cancel(run)) == [("cancelled", "cancelled by the user")] * 3
    assert "cancelled" in objects(f"s3://{BUCKET}/runs/{run.job_id('training').split('/')[1]}/")
    assert not secrets_of(run)


def test_cancel_stops_a_training_job_once(launcher):
    run = control.submit(written(launcher, CHECK))
    going, stopping = (
        ("describe_training_job", job(*state)) for state in [("InProgress", "Training"), ("Stopping",) * 2]
    )
    stop = ("stop_training_job", {}, {"TrainingJobName": run.job_id("training")})
    with answering("sagemaker", going, stop, stopping, stopping, stopping):
        assert states(control.cancel(run)) == states(control.cancel(run)) == [("running", "stopping")]


def test_logs_come_from_every_page_and_stream_of_a_host(launcher, capsys):
    run = control.submit(written(launcher, CHECK))
    logs, group, now = (
        client("logs"),
        "/aws/sagemaker/TrainingJobs",
        int(datetime.now(UTC).timestamp() * 1000),
    )
    assert main(["logs", str(run.folder)]) == 0 and "no log yet" in capsys.readouterr().err
    logs.create_log_group(logGroupName=group)
    lines = [f"line {number}" for number in range(10050)]
    for stream, messages in {
        "algo-1-100": lines,
        "algo-1-200": ["restarted"],
        "algo-10-100": ["other"],
    }.items():
        where = {"logGroupName": group, "logStreamName": f"{run.job_id('training')}/{stream}"}
        logs.create_log_stream(**where)
        for start in range(0, len(messages), 6000):
            events = [{"timestamp": now, "message": message} for message in messages[start : start + 6000]]
            logs.put_log_events(**where, logEvents=events)
    assert main(["logs", str(run.folder), "--node", "0"]) == 0
    assert capsys.readouterr().out.splitlines() == [*lines, "restarted"]


def test_following_a_log_outlasts_throttling_and_stops_at_a_denial(launcher, capsys):
    run = control.submit(written(launcher, CHECK))
    streams = ("describe_log_streams", {"logStreams": [{"logStreamName": "a"}]})
    throttled = streams, ("get_log_events", "ThrottlingException")

    def page(*lines):
        events = [{"message": line} for line in lines]
        return streams, ("get_log_events", {"events": events, "nextForwardToken": "t"})

    with answering("logs", *throttled, *page("one"), *throttled, *page("two"), *page()):
        assert main(["logs", str(run.folder), "--node", "0", "-f"]) == 0
    assert capsys.readouterr().out.splitlines() == ["one", "two"]
    with answering("logs", ("describe_log_streams", "AccessDeniedException")):
        assert main(["logs", str(run.folder), "-f"]) == 3


def test_doctor_names_each_miss_with_its_cure(launcher, capsys, monkeypatch):
    monkeypatch.chdir(launcher.folder)
    role = client("iam").create_role(RoleName="training", AssumeRolePolicyDocument=json.dumps(TRUST))

    def findings(decision, quota, *overrides):
        judged = (
            "simulate_principal_policy",
            {"EvaluationResults": [{"EvalActionName": "s3:PutObject", "EvalDecision": decision}]},
        )
        quotas = {"Quotas": [{"QuotaName": "ml.m5.2xlarge for training job usage", "Value": quota}]}
        with (
            answering(
                "iam",
                ("get_role", {"Role": role["Role"] | {"AssumeRolePolicyDocument": json.dumps(TRUST)}}),
                *[judged] * 5,
            ),
            answering("service-quotas", ("list_service_quotas", quotas)),
        ):
            status = main(["doctor", *ACCOUNT, CHECK, *overrides, "--json"])
        found = json.loads(capsys.readouterr().out)["findings"]
        return status, {finding["subject"]: finding["detail"] for finding in found if not finding["ok"]}

    assert findings("allowed", 2) == (0, {})
    status, misses = findings(
        "implicitDeny", 1, f"{CONFIG}.output_path=s3://no-such-bucket", f"{CONFIG}.inputs.s3.a=s3://{BUCKET}/typo",
        f"container=123456789012.dkr.ecr.{REGION}.amazonaws.com/missing:1",
    )  # fmt: skip
    assert (status, list(misses)) == (
        3,
        [
            "the bucket",
            "permissions",
            "2 x ml.m5.2xlarge for training",
            "the channels of training",
            "the image",
        ],
    )
    assert f"{ROLE} lacks s3:PutObject" in misses["permissions"]


def test_s3_equals_the_folder_after_a_submission_that_was_killed(launcher, monkeypatch):
    size = 2**20 + 1
    files = {name: launcher.write(f"data/{name}", name[0] * size) for name in ("deleted", "replaced", "kept")}
    run = written(launcher, *launcher.script(""), "container_mounts=[data:/data:ro]")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(submission._Submission, "_store", Mock(side_effect=KeyboardInterrupt))
        control.submit(run)
    files["deleted"].unlink()
    files["replaced"].write_text("o" * size)
    os.utime(files["replaced"], (1, 1))
    sent = []
    client("s3").meta.events.register(
        "provide-client-params.s3.PutObject", lambda params, **_: sent.append(params["Key"])
    )

    control.submit(run)

    stored = objects(f"s3://{BUCKET}/runs/{run.folder.name}/data/training/data/")
    assert {name: set(data) for name, data in stored.items()} == {"kept": set(b"k"), "replaced": set(b"o")}
    assert [key.rpartition("/")[2] for key in sent if "/data/" in key] == ["replaced"]
