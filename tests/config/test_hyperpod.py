"""Command lines and collections in the spellings of SageMaker HyperPod recipes."""

import json
from contextlib import chdir

import pytest
import yaml
from omegaconf import OmegaConf

from launcher.agent import records
from launcher.config.compose import Collection
from launcher.runs.run import Run
from launcher.verbs import launching
from tests.support import hyperpod

KEY = "0123456789abcdef-wandb"
ESTIMATOR = "cluster.sm_jobs_config.additional_estimator_kwargs"
IMAGE = "container=123456789012.dkr.ecr.eu-west-1.amazonaws.com/trainer:1"


@pytest.fixture
def theirs(launcher):
    return {"config_path": hyperpod.collection(launcher)}


def checked(launcher, *overrides, **collection):
    with chdir(launcher.folder):
        result = launching.draft(overrides, Collection(**collection)).validate()
    assert result.faults == ()
    return result.config


def test_a_slurm_cluster_file_reaches_the_job(launcher, theirs):
    run = launcher.dry_run(
        *("container=registry.example.com/trainer:1", "cluster.container_mounts=[/fsx]"),
        "cluster.slurm_docker_cfg.docker_args=['--shm-size 1g']",
        "cluster.slurm_docker_cfg.post_launch_commands=['echo ready']",
        **theirs,
    )
    sbatch = " ".join((run / "training/job.sbatch").read_text().replace("\\\n", "").split())
    for expected in ("--job-name=otters-support-bot", "--mem=0", "docker run", "/fsx:/fsx", "--shm-size 1g"):
        assert expected in sbatch
    assert "\necho ready\n" in (run / "training/run.sh").read_text()
    assert run.parent == launcher.results


@pytest.mark.parametrize(
    ("overrides", "name", "namespace"),
    [
        (["cluster=k8s"], "k8s", "otters"),
        (["cluster_type=k8s"], "k8s", "otters"),
        (["cluster=k8s", "cluster_type=k8s", "cluster.cluster_config.namespace=007"], "k8s", "007"),
        (["cluster.cluster_type=k8s", "hydra.run.dir=."], "k8s", "otters"),
        (["cluster_type=bcm"], "slurm", None),
        (["cluster=local"], "local", None),
    ],
)
def test_what_is_typed_chooses_the_back_end(launcher, theirs, overrides, name, namespace):
    config = checked(launcher, IMAGE, *overrides, **theirs)
    assert (config.cluster_name, getattr(config.cluster.settings, "namespace", None)) == (name, namespace)


def test_a_cluster_type_keeps_the_file_of_a_site(launcher, theirs):
    launcher.write("recipes_collection/cluster/site.yaml", "partition: big")
    launcher.write("recipes_collection/config.yaml", "defaults: [{cluster: site}]")
    assert checked(launcher, "cluster_type=bcm", **theirs).cluster.settings.partition == "big"


def test_their_spellings_work_with_our_collection(launcher):
    config = checked(
        launcher,
        *("cluster_type=slurm", "cluster.cluster_config.partition=1.10", "cluster.instance_type=g5.xlarge"),
        *("cluster.slurm_create_submission_file_only=True", "base_results_dir=", "container=", "git.token="),
        "env_vars.RUN=${training.run.name}",
    )
    launch = config.launch
    assert (config.cluster.settings.partition, launch.instance_type) == ("1.10", "g5.xlarge")
    assert (launch.dry_run, launch.env_vars, config.warnings) == (True, {"RUN": "tiny"}, ())


def test_a_custom_script_folder_launches_its_script(launcher, theirs):
    script = launcher.write("mine/go.py", "")
    overrides = f"git.entry_script={script}", "cluster.job_name_prefix=typed_"
    run = launcher.dry_run(*overrides, config_name="script", **theirs)
    sbatch = (run / "training/job.sbatch").read_text()
    assert all(text in sbatch for text in ("--job-name=typed_own-script", "--nodes=3", "--gpus-per-node=4"))
    assert (run / "training/code/go.py").exists()


def test_kubernetes_claims_and_annotations_are_read_their_way(launcher, theirs):
    claim = "+cluster.persistent_volume_claims.0"
    overrides = f"{claim}.claimName=fsx", f"{claim}.mountPath=data", "cluster.annotations=\"{'a': 'b c'}\""
    manifest = (
        launcher.dry_run("cluster=k8s", IMAGE, *overrides, **theirs) / "training/manifest.yaml"
    ).read_text()
    assert all(text in manifest for text in ("mountPath: /data\n", "a: b c\n", "namespace: otters\n"))


def test_estimator_arguments_and_recipe_overrides_reach_the_request(launcher, theirs):
    run = launcher.dry_run(
        *("cluster=sm_jobs", "cluster_type=sm_jobs", f"+{ESTIMATOR}.volume_size=77"),
        *("cluster.sm_jobs_config.inputs.s3.train=s3://otters/text", "cluster.sm_jobs_config.inputs.s3.val="),
        *(
            "+cluster.sm_jobs_config.recipe_overrides.exp_manager.exp_dir=/opt/ml/model",
            "cluster.sm_jobs_config.region=eu-west-1",
        ),
        **theirs,
    )
    request = json.loads((run / "training/request.json").read_text())
    assert request["StoppingCondition"]["MaxRuntimeInSeconds"] == 7200
    assert request["ResourceConfig"]["VolumeSizeInGB"] == 77
    assert request["RemoteDebugConfig"] == {"EnableRemoteDebug": True}
    assert "eu-west-1.amazonaws.com/smdistributed" in request["AlgorithmSpecification"]["TrainingImage"]
    assert {"train", "val"} & {channel["ChannelName"] for channel in request["InputDataConfig"]} == {"train"}
    recipe = yaml.safe_load((run / "training/config.yaml").read_text())
    assert recipe["exp_manager"]["checkpoint_dir"] == "/opt/ml/model/saved"


def test_keys_without_effect_warn_only_when_set(launcher, theirs):
    assert checked(launcher, **theirs).warnings == ()
    keys = (
        "debug=True",
        "wandb_api_bcp_secret_key=x",
        "cluster.stderr_to_stdout=False",
        "peft_config=llama/7b",
    )
    warned = {warning.split()[0] for warning in checked(launcher, *keys, **theirs).warnings}
    assert warned == {key.partition("=")[0] for key in keys}


def test_the_wandb_key_file_becomes_a_secret(launcher, theirs):
    overrides = [f"wandb_api_key_file={launcher.write('key', KEY + chr(10))}"]
    assert [(s.variable, s.value) for s in checked(launcher, *overrides, **theirs).secrets()] == [
        ("WANDB_API_KEY", KEY)
    ]
    files = [file for file in launcher.dry_run(*overrides, **theirs).rglob("*") if file.is_file()]
    assert [file for file in files if KEY.encode() in file.read_bytes()] == []


def test_singleton_reaches_slurm_and_a_sweep(launcher, theirs):
    run = launcher.dry_run("recipes.run.dependency=singleton", **theirs)
    assert "--dependency=singleton" in (run / "submit.sh").read_text()
    assert yaml.safe_load((run / "config.yaml").read_text())["sweep"]["max_parallel"] == 1
    assert "--dependency=singleton" not in (launcher.dry_run(**theirs) / "submit.sh").read_text()
    plan = launcher.plan("recipes.run.dependency=afterok:77", **theirs)
    assert (plan.dependency, plan.after.job_ids) == ("afterok", ("77",))


def test_elsewhere_a_singleton_waits_for_the_unfinished_run_of_its_name(launcher, theirs):
    launch = ("cluster=k8s", IMAGE, "recipes.run.dependency=singleton")
    first = Run.open(launcher.dry_run(*launch, **theirs))
    assert launcher.plan(*launch, **theirs).after is None

    first.set_job_id("training", "support-bot")
    assert launcher.plan(*launch, **theirs).after.run_dir == first.folder
    assert launcher.plan(*launch, "recipes.run.name=other", **theirs).after is None

    records.write_record(first.folder / "training", {"state": "succeeded", "reason": "", "attempts": []})
    assert launcher.plan(*launch, **theirs).after is None


@pytest.mark.parametrize("empty", ["", "null"])
def test_checkpoints_below_an_empty_exp_dir_go_to_the_run(launcher, theirs, monkeypatch, empty):
    where = "recipes.exp_manager.checkpoint_dir=${recipes.exp_manager.exp_dir}/checkpoints/"
    run = launcher.dry_run(where, f"recipes.exp_manager.exp_dir={empty}", **theirs)
    monkeypatch.setenv("LAUNCHER_CHECKPOINT_DIR", "/kept")
    assert OmegaConf.load(run / "training/config.yaml").exp_manager.checkpoint_dir == "/kept"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["recipes.run.dependency=aftercorr:1"], "recipes.run.dependency = 'aftercorr:1': cannot be applied"),
        (["cluster.cpu_instance_type=m5.xlarge"], "cluster.cpu_instance_type: has no effect here"),
        (["cluster.container_mounts=[/fsx:/data]"], "has no effect without a container"),
        (["cluster.slurm_docker_cfg.post_launch_commands=[date]"], "has no effect outside Docker"),
        (["stages=[training,export]", "export_config=generic/onnx"], "with export=generic/onnx"),
        (["stages=[download]", "recipes.trainer.num_nodes=4"], "recipes: is configured, but no stage"),
        (["cluster=k8s", "cluster_type=slurm"], "cluster_type = 'slurm': conflicts with cluster=k8s"),
        (["cluster_type=bcp"], "cluster_type = 'bcp': there is no such back end"),
        (
            ["cluster.cluster_config.partiton=a"],
            "cluster.cluster_config.partiton = 'a': unknown key. Did you",
        ),
        (["cluster.slurm_docker_cfg.docker_arg=a"], "Did you mean docker_args?"),
        (["cluster.slurm_create_submission_file_only=ture"], "must be true or false"),
        (["cluster=sm_jobs", f"{ESTIMATOR}.volume_sise=9"], "no counterpart here. Did you mean volume_size?"),
        (["cluster=sm_jobs", f"{ESTIMATOR}.volume_size=0"], f"{ESTIMATOR}.volume_size = 0: must be greater"),
        (["wandb_api_key_file=nowhere"], "wandb_api_key_file: cannot be read: No such file"),
        (["recipes=tiny/pretrain", "git.entry_script=a.py"], "training_cfg.entry_script"),
    ],
)
def test_a_mistake_is_named_as_it_was_typed(launcher, theirs, overrides, message):
    assert message in launcher.refused(*overrides, **theirs)
