"""LLMFT and verl recipes on SageMaker, where the image's own entry point starts the trainer."""

import json
import sys
from contextlib import contextmanager

import pytest
import yaml
from botocore.stub import ANY, Stubber

from launcher.clusters.registry import cluster_of
from launcher.clusters.sagemaker.image_start import start_of
from launcher.runs.run import Run
from launcher.verbs import control
from tests.support import hyperpod_two
from tests.support.hyperpod_two import command_line
from tests.support.ray import loopback_only
from tests.support.sagemaker import (
    ACCOUNT,
    BUCKET,
    CONFIG,
    IMAGE,
    THIS_PYTHON,
    client,
    moto_service,
    objects,
    run_job,
    sent_requests,
)
from validations.errors import LauncherError

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("moto")]

DATA = "/opt/ml/input/data/train/train.parquet"
SWITCH = "recipes.external_trainer.image_entry_point"
TWO_HOSTS = "recipes.trainer.num_nodes=2", "recipes.trainer.devices=1"
ENTRY_POINT = """
import json, os, sys, yaml

def read(name):
    return json.load(open(f"/opt/ml/input/config/{name}.json"))

host = read("resourceconfig")["current_host"]
if host == "algo-2" and os.environ["LAUNCHER_ATTEMPT"] == "1":
    sys.exit("a crash")
recipe = yaml.safe_load(open(json.loads(read("hyperparameters")["sagemaker_recipe_local_path"])))
config = recipe["training_config"]
seen = {
    "arguments": sys.argv[1:],
    "folder": os.getcwd(),
    "recipe": recipe,
    "data": open(config["data"]["train_files"]).read(),
    "token": os.environ["HF_TOKEN"][::-1],
}
with open(f"{config['trainer']['default_local_dir']}/{host}.json", "w") as file:
    json.dump(seen, file)
"""


@pytest.fixture
def written(launcher):
    theirs, channel = hyperpod_two.collection(launcher), f"{CONFIG}.inputs.s3.train=s3://{BUCKET}/prompts"

    def write(name, *overrides):
        client("s3").put_object(Bucket=BUCKET, Key="prompts/train.parquet", Body=b"rows")
        words = *command_line(name, "otters/tiny", DATA), *ACCOUNT, *THIS_PYTHON, channel
        return launcher.dry_run(*words, *overrides, config_path=theirs)

    return write


@contextmanager
def in_ecr(config):
    """Answers for an image that has an index, as Docker builds it. moto cannot hand out an image's config."""
    client("s3").put_object(Bucket=BUCKET, Key="blob", Body=json.dumps({"config": config}))
    address = client("s3").generate_presigned_url("get_object", {"Bucket": BUCKET, "Key": "blob"})
    place = {"registryId": "123456789012", "repositoryName": "baked"}
    builds = [
        {"digest": "sha256:a", "platform": {"os": "unknown", "architecture": "unknown"}},
        {"digest": "sha256:b", "platform": {"os": "linux", "architecture": "arm64"}},
        {"digest": "sha256:c", "platform": {"os": "linux", "architecture": "amd64"}},
    ]
    with Stubber(client("ecr")) as ecr:
        for which, manifest in (
            ({"imageTag": "1"}, {"manifests": builds}),
            ({"imageDigest": "sha256:c"}, {"config": {"digest": "sha256:d"}}),
        ):
            asked = {**place, "imageIds": [which], "acceptedMediaTypes": ANY}
            ecr.add_response("batch_get_image", {"images": [{"imageManifest": json.dumps(manifest)}]}, asked)
        ecr.add_response(
            "get_download_url_for_layer", {"downloadUrl": address}, {**place, "layerDigest": "sha256:d"}
        )
        yield


def test_the_images_entry_point_gets_the_recipe_on_every_host_and_is_restarted(launcher, written):
    token = "hf_madeUpForThisTest"
    folder = written("verl_grpo", *TWO_HOSTS, f"+recipes.run.hf_access_token={token}")
    with in_ecr({"Entrypoint": [sys.executable, "-c", ENTRY_POINT], "WorkingDir": "/opt/ml/output"}):
        run = control.submit(Run.open(folder), {"HF_TOKEN": token})
    run_job(sent_requests(folder)["training"], launcher)

    (stage,) = control.status(run).stages
    assert (stage.state, stage.attempts) == ("succeeded", 2)
    cluster_of(run).fetch(run, ["training"])
    recipe = yaml.safe_load((folder / "training/config.yaml").read_text())
    recipe["model"] = {"ub_tp_comm_overlap": False}
    recipe["run"] = {"model_type": "verl", "name": "from-the-top", "hf_access_token": None}
    assert recipe["training_config"]["trainer"]["default_local_dir"] == "/opt/ml/model"
    for host in ("algo-1", "algo-2"):
        assert json.loads((folder / f"training/output/{host}.json").read_text()) == {
            "arguments": ["train"],
            "folder": "/opt/ml/output",
            "recipe": recipe,
            "data": "rows",
            "token": token[::-1],
        }
    assert not any(token.encode() in data for data in objects(f"s3://{BUCKET}/runs/").values())


def test_an_image_with_no_entry_point_runs_its_program_train():
    with in_ecr({"Entrypoint": None, "WorkingDir": ""}):
        assert start_of(IMAGE) == {"command": ["train"], "folder": "/"}


def test_an_image_that_cannot_be_read_stops_the_submission_and_names_the_other_way(written):
    folder = written("llmft_sft")
    with Stubber(client("ecr")) as ecr, pytest.raises(LauncherError, match=f"add {SWITCH}=false"):
        ecr.add_client_error("batch_get_image", "AccessDeniedException", http_status_code=400)
        control.submit(Run.open(folder), None)
    assert not objects(f"s3://{BUCKET}/runs/{folder.name}/")


@pytest.mark.parametrize("override", [f"{SWITCH}=false", "git.entry_module=my.own"])
def test_our_own_command_runs_where_it_is_asked_for(written, override):
    stage = written("llmft_sft", override) / "training"
    assert "torchrun" in (stage / "run.sh").read_text()
    assert "recipe_local_path" not in (stage / "request.json").read_text()


def test_the_saved_config_starts_our_own_command_on_another_back_end(launcher, written):
    config = yaml.safe_load((written("llmft_sft") / "config.yaml").read_text())
    saved = launcher.write(
        "saved/config.yaml", yaml.safe_dump(config | {"cluster": {"cluster_type": "slurm"}})
    )
    (job,) = launcher.plan(config_path=saved.parent).jobs
    assert "torchrun" in job.command
    assert "needs SageMaker" in launcher.refused(f"{SWITCH}=true", config_path=saved.parent)


@pytest.mark.campaign
def test_verl_runs_on_our_own_ray_too(launcher, written):
    hyperpod_two.image(launcher)
    image = "container_mounts=[image:/opt/image:ro]", "env_vars.PYTHONPATH=/opt/image"
    with loopback_only(), moto_service():
        folder = written("verl_grpo", *TWO_HOSTS, *image, f"{SWITCH}=false", "max_restarts=0")
        control.submit(Run.open(folder), None)
        job = run_job(sent_requests(folder)["training"], launcher)
    assert json.loads(job.path(0, "/opt/ml/model/rank-0.json").read_text())["ray"] == {"nodes": 2, "gpus": 2}
