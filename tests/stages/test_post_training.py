"""LLMFT and verl recipes in their own trainers, for which stand-ins report what they get."""

import json
import re
import subprocess
import sys

import pytest
import yaml
from omegaconf import OmegaConf

from launcher.agent import ray_node
from tests.support import hyperpod_two
from tests.support.driver import ROOT
from tests.support.hyperpod_two import CONFIG, command_line
from tests.support.ray import loopback_only
from tests.support.testbeds import slurm_cluster

IMAGE = "container=123456789012.dkr.ecr.eu-west-1.amazonaws.com/trainer:1"
K8S = "cluster=k8s", IMAGE, "cluster.persistent_volume_claims=[{claimName: fsx, mountPath: fsx}]"
OUTPUT = "${oc.env:LAUNCHER_OUTPUT_DIR}"


@pytest.fixture
def theirs(launcher):
    return {"config_path": hyperpod_two.collection(launcher)}


def by_omegaconf(launcher, name, changes):
    """The recipe as their launcher resolves it."""
    recipe = OmegaConf.create(hyperpod_two.RECIPES[name])
    for key, value in changes.items():
        OmegaConf.update(recipe, key, value)
    whole = OmegaConf.create({"base_results_dir": str(launcher.results), "recipes": recipe})
    return OmegaConf.to_container(whole.recipes, resolve=True)


def seen_by(run, rank=0):
    return json.loads((run / f"training/output/rank-{rank}.json").read_text())


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("llmft_sft", {"torchrun", "amzn_awsllm_fine_tuning.train_hp", "--config-name=config.yaml"}),
        ("verl_grpo", {"launcher.agent.ray_node", "verl.trainer.main_ppo", "verl_config"}),
        ("verl_sft", {"torchrun", "/opt/ml/code/verl_trainer_script.py", "--config-name=verl_config.yaml"}),
    ],
)
def test_each_trainer_comes_from_the_image_and_writes_to_the_stage(launcher, theirs, name, words):
    (job,) = launcher.plan(*command_line(name), *K8S, **theirs).jobs
    assert words <= set(job.command)
    assert (job.code, job.processes_per_node) == (None, 8)
    assert OUTPUT in str(job.config)
    assert {path for paths in job.reads.values() for path in paths} == {"/fsx/model", "/fsx/train.jsonl"}


def test_a_model_in_the_place_for_grpo_leaves_supervised_verl_off_ray_and_is_pointed_out(launcher, theirs):
    misplaced = f"++{CONFIG}.actor_rollout_ref.model.path=/fsx/other"
    (job,) = launcher.plan(*command_line("verl_sft"), misplaced, **theirs).jobs
    assert "torchrun" in job.command
    assert f"names its model in {CONFIG}.model.path" in " ".join(job.warnings)


@pytest.mark.slow
def test_pods_have_the_images_user_until_one_is_named(launcher, theirs):
    def users(run):
        return set(re.findall(r"runAsUser: (\d+)", (run / "training/manifest.yaml").read_text()))

    first = launcher.dry_run(*command_line("verl_sft"), *K8S, **theirs)
    assert users(first) == users(launcher.dry_run(config_path=first)) == set()
    assert users(launcher.dry_run("cluster.run_as_user=1234", config_path=first)) == {"1234"}


def test_a_script_for_one_back_end_serves_another(launcher, theirs):
    for_pods = "cluster=k8s", "cluster_type=k8s", "cluster.namespace=otters"
    run = launcher.dry_run(
        *command_line("verl_grpo"), *for_pods, "cluster=slurm", "cluster_type=slurm", **theirs
    )
    assert "cluster.namespace has no effect on slurm" in (run / "run.json").read_text()
    assert (run / "training/job.sbatch").is_file()


@pytest.mark.slow
@pytest.mark.parametrize(
    "key", ["trainer.num_nodes", "training_config.trainer.nnodes", "ray_cluster.worker_nodes.replicas"]
)
def test_the_job_and_verl_get_the_same_nodes(launcher, theirs, key):
    (job,) = launcher.plan(*command_line("verl_grpo"), f"recipes.{key}=2", **theirs).jobs
    assert job.nodes == yaml.safe_load(job.files["verl_config.yaml"])["trainer"]["nnodes"] == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("llmft_sft", [f"{CONFIG}.training_args.learning_rat=1"], "no such key. Did you mean learning_rate?"),
        ("llmft_sft", [f"{CONFIG}.training_args.learning_rate=0"], "must be a number above 0"),
        ("llmft_sft", [f"{CONFIG}.training_args.train_batch_size=1"], "less than micro_train_batch_size"),
        ("llmft_sft", ["recipes.elastic_policy.is_elastic=true"], "needs the HyperPod training operator"),
        ("verl_grpo", ["recipes.trainer.num_nodes=2", f"{CONFIG}.trainer.nnodes=4"], "contradicts"),
        (
            "verl_grpo",
            ["recipes.trainer.num_nodes=3"],
            "3 nodes x 8 GPUs cannot share 32 completions. Use 6 or 12",
        ),
        ("verl_grpo", ["+rlConfig.verlArgs.data.train_batch_size=2"], "more than data.train_batch_size = 2"),
        ("verl_grpo", ["cluster=k8s", "git.use_default=false"], "container: is not set"),
    ],
)
def test_mistakes_are_refused_before_the_queue(launcher, theirs, name, overrides, message):
    assert message in launcher.refused(*command_line(name), *overrides, **theirs)


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ("run: {model_type: 'amazon.nova-lite-v1:0:300k'}", "is an Amazon Nova recipe"),
        ("run: {model_type: mtrl}", "multi-turn RL"),
        ("run: {model_type: hyperpod_checkpointless_nemo}", "is a checkpointless recipe"),
        (
            "{llm_as_judge: {metrics: ''}, output: {eval_results_dir: ''}}",
            "SageMaker's own evaluation container",
        ),
    ],
)
def test_what_only_aws_can_run_is_refused_by_name(launcher, recipe, message):
    assert message in launcher.refused(f"recipes={launcher.write('theirs.yaml', recipe)}")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "cluster"), [("llmft_dpo", (IMAGE,)), ("verl_grpo", K8S)])
def test_the_saved_config_launches_the_same_run_and_holds_no_token(
    launcher, theirs, monkeypatch, name, cluster
):
    token = "hf_madeUpForThisTest"
    first = launcher.dry_run(*command_line(name), *cluster, f"+recipes.run.hf_access_token={token}", **theirs)
    monkeypatch.setenv("HF_TOKEN", token)
    second = launcher.dry_run(config_path=first)
    files = [first / "config.yaml", *first.glob("training/*config.yaml"), first / "training/run.sh"]
    for file in files:
        again = (second / file.relative_to(first)).read_text()
        assert again.replace(second.name, first.name) == file.read_text()
        assert token not in again


def test_an_image_without_the_trainer_is_named(tmp_path):
    start = [sys.executable, "-m", "launcher.agent.start_trainer", f"--image-folder={tmp_path}"]
    start += ["--needs-module=in_the_image.train", "python", "-m", "in_the_image.train"]
    options = {"cwd": ROOT, "env": {"LAUNCHER_STAGE_DIR": "/"}, "capture_output": True, "text": True}
    assert "cannot import in_the_image. Set `container`" in subprocess.run(start, **options).stderr
    (tmp_path / "in_the_image").mkdir()
    (tmp_path / "in_the_image/train.py").write_text("print('found')")
    assert subprocess.run(start, **options).stdout == "found\n"


@pytest.mark.parametrize(("version", "warns"), [("2.47.1", True), ("2.52.0", False), ("3.0.0.dev0", False)])
def test_a_ray_that_checks_no_token_draws_a_warning(monkeypatch, capsys, version, warns):
    monkeypatch.setattr(ray_node.importlib.metadata, "version", lambda name: version)
    ray_node.warn_if_open()
    assert ("checks no token" in capsys.readouterr().err) == warns


@pytest.mark.cluster
def test_llmft_and_verl_get_on_slurm_what_hyperpod_would_give_them(launcher, theirs):
    model, data = launcher.folder, launcher.write("train.jsonl", "")
    common = f"--config-path={theirs['config_path']}", hyperpod_two.image(launcher), "max_restarts=0"
    shape = "recipes.trainer.num_nodes=2", "recipes.trainer.devices=1"
    with loopback_only(), slurm_cluster():
        llmft, verl = (
            launcher.launch(*common, *command_line(name, model, data, "/fsx/out"), *shape)
            for name in ("llmft_sft", "verl_grpo")
        )
        for run in (llmft, verl):
            launcher.cli("wait", run)

    changes = {
        "model_config.model_name_or_path": str(model),
        "model_config.model_save_name": "Otter-2",
        "training_args.training_dir": "/fsx/out",
        "datasets.train_data.file_path": str(data),
    }
    expected = by_omegaconf(launcher, "llmft_sft", {f"training_config.{k}": v for k, v in changes.items()})
    expected |= {"trainer": {"num_nodes": 2, "devices": 1}, "model": {"ub_tp_comm_overlap": False}}
    for rank in (0, 1):
        assert seen_by(llmft, rank) == {
            "config": json.loads(json.dumps(expected)),
            "arguments": ["--config-path", str(llmft / "training"), "--config-name=config.yaml"],
            "env": {"WORLD_SIZE": "2"},
        }

    changes = {
        "trainer": {"default_local_dir": "/fsx/out", "nnodes": 2, "n_gpus_per_node": 1},
        "data": {"train_files": str(data), "val_files": ""},
        "actor_rollout_ref.model.path": str(model),
        "critic.model.path": "",
    }
    expected = by_omegaconf(launcher, "verl_grpo", {f"training_config.{k}": v for k, v in changes.items()})
    assert verl.name.startswith("from-the-top-")
    assert seen_by(verl) == {
        "config": expected["training_config"],
        "arguments": ["--config-path", str(verl / "training"), "--config-name", "verl_config"],
        "env": {"TRAIN_FILES": str(data), "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"},
        "ray": {"nodes": 2, "gpus": 2},
    }
