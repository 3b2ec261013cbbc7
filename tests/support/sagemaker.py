"""SageMaker for tests: moto on loopback for the service, and a mount namespace for each training host.

A `Job` takes a real CreateTrainingJob request, lays out each host's /opt/ml from the real S3 objects, and runs the
request's own entry point there. The hosts see neither each other's files nor the launcher's folder.
"""

import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from launcher.agent import process_tree
from launcher.bootstrap.sagemaker import aws
from tests.support.testbeds import unavailable

REGION = "us-west-2"
BUCKET = "my-bucket"
ROLE = "arn:aws:iam::123456789012:role/training"
CONFIG = "cluster.sm_jobs_config"
ACCOUNT = (
    "cluster=sm_jobs",
    f"{CONFIG}.role={ROLE}",
    f"{CONFIG}.output_path=s3://{BUCKET}/runs",
    f"{CONFIG}.region={REGION}",
)
IMAGE = f"123456789012.dkr.ecr.{REGION}.amazonaws.com/baked:1"
THIS_PYTHON = (f"container={IMAGE}", f"python={sys.executable}")
"""This environment plays a baked image."""


def client(service):
    """The launcher's own, so that a Stubber on it answers the launcher's calls in this process."""
    return aws.client(service, REGION)


def forget_clients():
    aws.client.cache_clear()
    aws.session.cache_clear()


@contextmanager
def moto_service():
    """Until it ends, all AWS calls of this process and its children go to a moto server with an empty bucket."""
    from moto.moto_api._internal import moto_api_backend
    from moto.server import ThreadedMotoServer

    moto_api_backend.reset()  # its state belongs to the process, not to a server
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "SAGEMAKER_"))]:
            patch.delenv(name)
        for name, value in {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "testing",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }.items():
            patch.setenv(name, value)
        forget_clients()
        try:
            client("s3").create_bucket(
                Bucket=BUCKET, CreateBucketConfiguration={"LocationConstraint": REGION}
            )
            yield
        finally:
            forget_clients()
            server.stop()


def objects(uri):
    """The contents of the S3 objects under a prefix, by the rest of their keys."""
    bucket, _, prefix = uri.removeprefix("s3://").partition("/")
    found = aws.paged(client("s3"), "list_objects_v2", "Contents", Bucket=bucket, Prefix=prefix)
    return {
        entry["Key"][len(prefix) :]: client("s3").get_object(Bucket=bucket, Key=entry["Key"])["Body"].read()
        for entry in found
    }


def _download(uri, folder):
    found = objects(uri)
    for name, data in found.items():
        path = folder / (name or uri.rpartition("/")[2])
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    return found


def sent_requests(run):
    """By stage: the steps of the pipeline that the service holds, or the one request, which moto keeps only in part."""
    record = json.loads((run / "run.json").read_text())
    stage = record["stages"][-1]["name"]
    job_id = (run / stage / "job_id").read_text().strip()
    if ":pipeline/" not in job_id:
        return {stage: json.loads((run / stage / "request.json").read_text()) | {"TrainingJobName": job_id}}
    held = client("sagemaker").describe_pipeline_definition_for_execution(PipelineExecutionArn=job_id)
    return {
        step["Name"]: step["Arguments"] | {"TrainingJobName": f"pipelines-{run.name[-5:]}-{index}"}
        for index, step in enumerate(json.loads(held["PipelineDefinition"])["Steps"])
    }


class Job:
    """One life of a training job. A restart, as after a spot interruption, is a new Job with the same request.

    SageMaker's copying of checkpoints to S3 is played once, at the end.
    """

    def __init__(self, request, driver):
        if subprocess.run(["unshare", "--map-root-user", "--mount", "true"], capture_output=True).returncode:
            unavailable("mount namespaces are not allowed here")
        self.request, self._driver = request, driver
        self.names = [f"algo-{n + 1}" for n in range(request["ResourceConfig"]["InstanceCount"])]
        self.folder = Path(tempfile.mkdtemp(prefix="job-", dir=driver.folder.parent))
        self._port = _two_free_ports()
        self.processes = [self._start(name) for name in self.names]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def path(self, host, inside):
        """Where a path under /opt/ml or /tmp of a host's container lies out here."""
        return self.folder / self.names[host] / inside.lstrip("/")

    def log(self, host=0):
        return self.path(host, "stdout").read_text(errors="replace")

    def terminate(self):
        for process in self.processes:
            process.send_signal(signal.SIGTERM)

    def kill(self):
        for process in self.processes:
            if process.poll() is None:
                process_tree.send([*process_tree.descendants(process.pid), process.pid], signal.SIGKILL)
            process.wait()

    def wait(self):
        """The hosts' exit statuses."""
        statuses = [process.wait() for process in self.processes]
        config = self.request["CheckpointConfig"]
        bucket, _, prefix = config["S3Uri"].removeprefix("s3://").partition("/")
        for host in range(len(self.names)):
            top = self.path(host, config["LocalPath"])
            for file in filter(Path.is_file, top.rglob("*")):
                client("s3").put_object(
                    Bucket=bucket, Key=f"{prefix}{file.relative_to(top)}", Body=file.read_bytes()
                )
        return statuses

    def _lay_out(self, name):
        root = self.folder / name
        for folder in ("input/config", "model", "output/data", "checkpoints"):
            (root / "opt/ml" / folder).mkdir(parents=True)
        (root / "tmp").mkdir()
        resources = {"current_host": name, "hosts": sorted(self.names), "network_interface_name": "lo"}
        (root / "opt/ml/input/config/resourceconfig.json").write_text(json.dumps(resources))
        parameters = json.dumps(self.request.get("HyperParameters", {}))
        (root / "opt/ml/input/config/hyperparameters.json").write_text(parameters)
        for channel in self.request["InputDataConfig"]:
            uri = channel["DataSource"]["S3DataSource"]["S3Uri"]
            found = _download(uri, root / "opt/ml/input/data" / channel["ChannelName"])
            assert found, f"SageMaker would fail the job: there is nothing under {uri}"
        config = self.request["CheckpointConfig"]
        _download(config["S3Uri"], root / config["LocalPath"].lstrip("/"))
        (root / "hosts").write_text(f"127.0.0.1 localhost {os.uname().nodename} {' '.join(self.names)}\n")
        return root

    def _start(self, name):
        root = self._lay_out(name)
        mounts = [["--bind", root / "hosts", "/etc/hosts"], ["-t", "tmpfs", "none", self._driver.folder]]
        # The interpreter may lie in one of the two folders that are replaced.
        for prefix in {Path(sys.prefix), Path(sys.base_prefix)}:
            if prefix.parts[1] in ("opt", "tmp"):
                (root / prefix.relative_to("/")).mkdir(parents=True, exist_ok=True)
                mounts.append(["--rbind", prefix, root / prefix.relative_to("/")])
        mounts += [["--rbind", root / "opt", "/opt"], ["--rbind", root / "tmp", "/tmp"]]
        script = " && ".join([*(shlex.join(["mount", *map(str, words)]) for words in mounts), 'exec "$@"'])
        algorithm = self.request["AlgorithmSpecification"]
        kept = ("AWS_", "PATH", "HOME", "OMP_", "NO_PROXY", "no_proxy", "TOKENIZERS_", "HF_HUB_", "DO_NOT_")
        environment = {
            **{key: value for key, value in (os.environ | self._driver.env).items() if key.startswith(kept)},
            **self.request["Environment"],
            "TRAINING_JOB_NAME": self.request["TrainingJobName"],
            # The hosts share this machine's ports.
            "MASTER_PORT": str(self._port),
        }
        command = [*algorithm["ContainerEntrypoint"], *algorithm["ContainerArguments"]]
        with (root / "stdout").open("wb") as log:
            return subprocess.Popen(
                ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh", *command],
                env=environment,
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )


def _two_free_ports():
    """The first of two in a row, below those that the system hands out by itself."""
    port = 20000 + os.getpid() % 4000 * 2
    while True:
        with suppress(OSError), socket.create_server(("", port)), socket.create_server(("", port + 1)):
            return port
        port += 2


def run_job(request, driver, expect=0):
    with Job(request, driver) as job:
        statuses = job.wait()
    assert set(statuses) == {expect}, "\n".join(job.log(host)[-4000:] for host in range(len(statuses)))
    return job
