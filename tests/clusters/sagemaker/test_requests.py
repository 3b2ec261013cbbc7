"""What a dry run writes for SageMaker, and what it refuses. Nothing here talks to a server."""

import json
import re
import subprocess
import sys
from contextlib import chdir

import pytest

from launcher.bootstrap.sagemaker.host import cuda_compatibility
from launcher.bundle import CONSTRAINTS
from launcher.clusters.sagemaker import images, limits
from launcher.clusters.sagemaker.account import Place
from launcher.config.compose import Collection
from launcher.verbs import launching
from tests.support import awkward
from tests.support.driver import ROOT
from tests.support.sagemaker import ACCOUNT, CONFIG, IMAGE, REGION, ROLE

CHECK = "training_cfg.run.name=x"
VPC = (f"{CONFIG}.subnets=[subnet-1]", f"{CONFIG}.security_group_ids=[sg-1]")
EFS = (f"{CONFIG}.inputs.file_system={{id:fs-0123abcd,type:EFS,directory_path:/data}}",)
PLAN = f"{CONFIG}.training_plan_arn=arn:aws:sagemaker:{REGION}:123456789012:training-plan/reserved"


def rendered(launcher, *overrides):
    """The requests by stage, and the pipeline if there is one."""
    with chdir(launcher.folder):
        config, plan = launching.plan_draft(launching.draft([*ACCOUNT, *overrides], Collection()), "abcde")
    files = config.cluster.render(plan)
    return {name.split("/")[0]: json.loads(text) for name, text in files.items() if name.endswith(".json")}


def test_a_dry_run_needs_no_argument_and_imports_no_boto(launcher):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", ROOT / "main.py", "recipes=llama/7b_finetune", "cluster=sagemaker",
         "dry_run=true", "json=true"],
        cwd=launcher.folder, capture_output=True, text=True, check=True,
    )  # fmt: skip
    assert not re.search(r"\| +boto", done.stderr)
    run = launcher.results / json.loads(done.stdout)["run_id"]
    request = Place("eu-south-1", ROLE, "s3://mine").fill((run / "training/request.json").read_text())
    assert limits.violations(request) == []
    assert "chosen-at-submit" not in json.dumps(request).lower()
    assert request["ResourceConfig"]["InstanceType"] == "ml.p4d.24xlarge"
    assert request["AlgorithmSpecification"]["TrainingImage"].startswith("692866216735.dkr.ecr.eu-south-1.")
    awkward.shellcheck(run)


def test_the_default_images_have_the_pinned_torch():
    pinned = re.search(r"^torch==(.*)", CONSTRAINTS.read_text(), re.M)[1]
    assert all(images.BY_DEVICE[device].startswith(f"pytorch:{pinned}-") for device in ("gpu", "cpu"))


def test_every_setting_reaches_a_request_that_botocore_accepts(launcher):
    from botocore.loaders import Loader
    from botocore.model import ServiceModel
    from botocore.validate import validate_parameters

    request = rendered(
        launcher, CHECK, "training_cfg.run.time_limit=4h", *VPC, *EFS, f"{CONFIG}.spot=true",
        f"{CONFIG}.kms_key=alias/a", f"{CONFIG}.volume_kms_key=alias/b", f"{CONFIG}.tags.team=007",
        f"{CONFIG}.inputs.s3.train=s3://data/train", f"{CONFIG}.inputs.s3.val=s3://data/val.jsonl",
        f"{CONFIG}.tensorboard_config.output_path=s3://boards", f"{CONFIG}.patch.ResourceConfig.VolumeSizeInGB=7",
    )["training"]  # fmt: skip
    model = ServiceModel(Loader().load_service_model("sagemaker", "service-2"))
    validate_parameters(request, model.operation_model("CreateTrainingJob").input_shape)

    assert request["ResourceConfig"] == {
        "InstanceType": "ml.m5.2xlarge", "InstanceCount": 2, "VolumeSizeInGB": 7, "VolumeKmsKeyId": "alias/b",
    }  # fmt: skip
    assert request["StoppingCondition"] == {"MaxRuntimeInSeconds": 14400, "MaxWaitTimeInSeconds": 100800}
    assert request["CheckpointConfig"]["S3Uri"] == "s3://my-bucket/runs/x-abcde/training/checkpoints/"
    assert request["VpcConfig"] == {"Subnets": ["subnet-1"], "SecurityGroupIds": ["sg-1"]}
    assert request["Tags"] == [{"Key": "team", "Value": "007"}]
    assert request["OutputDataConfig"]["KmsKeyId"] == "alias/a"
    assert request["TensorBoardOutputConfig"]["S3OutputPath"] == "s3://boards/x-abcde/training"
    sources = {channel["ChannelName"]: channel["DataSource"] for channel in request["InputDataConfig"]}
    assert sources["train"]["S3DataSource"]["S3Uri"] == "s3://data/train/"
    assert sources["val"]["S3DataSource"]["S3Uri"] == "s3://data/val.jsonl"
    assert sources["training"]["FileSystemDataSource"]["FileSystemId"] == "fs-0123abcd"


def test_stages_follow_each_other_however_they_end_each_on_its_own_hardware(launcher):
    files = rendered(launcher, "pipeline=tiny", "instance_type=g5.12xlarge", PLAN, f"{CONFIG}.keep_alive=10m")
    steps = files["pipeline.json"]["Steps"]
    assert [step.get("DependsOn") for step in steps] == [
        None,
        [{"Step": "data_preparation", "Trigger": "Any"}],
        [{"Step": "training", "Trigger": "Any"}],
    ]
    assert '"Get"' not in json.dumps(steps)
    data, training = (step["Arguments"] for step in steps[:2])
    assert training | {"TrainingJobName": files["training"]["TrainingJobName"]} == files["training"]
    assert [data["ResourceConfig"].get(key) for key in ("InstanceType", "TrainingPlanArn")] == [
        "ml.m5.2xlarge",
        None,
    ]
    assert training["ResourceConfig"]["TrainingPlanArn"].endswith("/reserved")
    assert training["ResourceConfig"]["KeepAlivePeriodInSeconds"] == 600
    assert "-cpu-" in data["AlgorithmSpecification"]["TrainingImage"]
    assert "-cu133-" in training["AlgorithmSpecification"]["TrainingImage"]


def test_afterok_depends_on_success(launcher):
    steps = rendered(launcher, "pipeline=tiny", "dependency=afterok")["pipeline.json"]["Steps"]
    assert steps[1]["DependsOn"] == ["data_preparation"]


@pytest.mark.parametrize("name", ["My_Run.v1", "n" * 200, "2024", "日本語"])
def test_any_run_name_gives_a_valid_job_name_with_room_for_a_number(launcher, name):
    job = rendered(launcher, f"training_cfg.run.name={name}")["training"]["TrainingJobName"]
    assert re.fullmatch(r"[a-z][a-z0-9-]*-abcde-training", job)
    assert len(job + "-999") <= 63


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (
            [CHECK, f"{CONFIG}.role=training", f"{CONFIG}.tags.a='x,y'", f"{CONFIG}.keep_alive=7h",
             f"{CONFIG}.subnets=[subnet-1]", "instance_type=h100x8",
             f"{CONFIG}.inputs.s3.a=s3://bbb/{'x' * 1100}",
             f"{CONFIG}.patch.RetryStrategi=1", f"{CONFIG}.patch.ResourceConfig.VolumeSizeInGB=big"],
            [f"{CONFIG}.role = 'training'", f"{CONFIG}.tags = 'x,y'", "at most 21600", "security_group_ids = []",
             "such as p5.", "at most 1024", "Did you mean RetryStrategy?",
             "patch.ResourceConfig.VolumeSizeInGB = 'big'"],
        ),
        (
            [CHECK, f"{CONFIG}.spot=true", f"{CONFIG}.keep_alive=10m", PLAN, f"{CONFIG}.max_wait=1h", *EFS,
             "training_cfg.run.time_limit=29d", "container=pytorch/pytorch", f"{CONFIG}.inputs.s3.launcher=s3://bbb",
             f"{CONFIG}.patch.EnableNetworkIsolation=true"],
            ["keep_alive = 600", "training_plan_arn = ", "max_wait = 3600", "28 days", "needs a VPC", "ECR",
             "channel twice", "cut the job off"],
        ),
        (
            [CHECK, f"container={IMAGE.replace(REGION, 'eu-west-1')}", "container_mounts=[/data]", "after=a_b",
             f"{CONFIG}.inputs.file_system.id=fs-0123abcd"],
            ["lies in eu-west-1", "Add :ro", "nor the name of a training job", "file_system.type: is missing"],
        ),
        ([CHECK, "instance_type=p3.2xlarge"], ["does not run on the V100"]),
        ([CHECK, f"{CONFIG}.cpu_instance_type=m5.2xlarg"], ["cpu_instance_type", "Did you mean ml.m5.2xlarge?"]),
        ([f"{CONFIG}.output_path=my-bucket", f"{CONFIG}.region=virginia"], ["s3://bucket/folder", "us-east-1"]),
        (
            ["recipes.model.data.train_dir=/no/such/data", "recipes.model.data.val_dir=/opt/ml/input/data/val",
             "recipes.exp_manager.exp_dir=/fsx/runs"],
            ["train_dir = '/no/such/data'", "inputs.s3.val=s3://", "exp_dir = '/fsx/runs'"],
        ),
        (
            ["stages=[evaluation]", "evaluation=generic/tiny", "evaluation.model.hf_model_name_or_path=s3://bbb/m"],
            ["evaluation.model.hf_model_name_or_path", "not read straight from S3"],
        ),
        (["recipes.model.data.train_dir=./a.txt", f"{CONFIG}.max_upload_gib=1e-9"], ["train_dir", "max_upload_gib"]),
    ],
)  # fmt: skip
def test_what_sagemaker_would_refuse_is_refused_at_launch_by_key(launcher, overrides, words):
    launcher.write("a.txt", "some text")
    message = launcher.refused(*ACCOUNT, *overrides)
    assert [word for word in words if word not in message] == [], message


@pytest.mark.parametrize(("driver", "is_used"), [("550.163.01", True), ("615.20.03", False)])
def test_the_images_cuda_driver_stands_in_for_an_older_one(tmp_path, driver, is_used):
    (tmp_path / "libcuda.so.610.43.02").touch()
    (tmp_path / "libcuda.so.1").symlink_to("libcuda.so.610.43.02")
    (tmp_path / "version").write_text(
        f"NVRM version: NVIDIA UNIX x86_64 Kernel Module  {driver}  Tue Apr  8 2025"
    )
    path = cuda_compatibility(tmp_path, tmp_path / "version").get("LD_LIBRARY_PATH", "")
    assert path.startswith(str(tmp_path)) == is_used


def test_the_plan_says_what_gpus_would_wait_for_unless_a_download_stage_brings_it(launcher):
    def waits_for(*overrides):
        launch = (*ACCOUNT, "recipes=llama/7b_finetune", "instance_type=p5.48xlarge", *overrides)
        with chdir(launcher.folder):
            config, plan = launching.plan_draft(launching.draft(launch, Collection()), "abcde")
        return " ".join(config.cluster.warnings(plan))

    assert "Llama" in waits_for()
    download = ("download.model.source=lab/model", "download.dataset.source=lab/data")
    assert waits_for("stages=[download,training]", *download) == ""
