"""Recipes written for the HyperPod adapter, neuronx-distributed-training and NeMo."""

import hashlib
import json

import pytest
import yaml

from tests.support import hyperpod

TOKEN = "hf_madeUpForThisTest"
NEURON = "recipes=training/llama/on_neuron", "instance_type=trn1.32xlarge"
NEMO = ("recipes=training/t5/on_nemo",)


@pytest.fixture
def theirs(launcher):
    return {"config_path": hyperpod.collection(launcher)}


def support_bot(launcher):
    return {
        "run": {
            "model_type": "hf",
            "name": "support-bot",
            "time_limit": "4:00:00",
            "results_dir": f"{launcher.results}/support-bot",
        },
        "trainer": {"num_nodes": 2, "devices": 8, "precision": "bf16"},
        "exp_manager": {"exp_dir": "/shared/bot", "checkpoint_dir": "/shared/bot/saved"},
        "model": {
            "shard_degree": 16,
            "precision": "bf16",
            "hf_access_token": None,
            "num_key_value_heads": 2,
            "eos_token": "<|the end of it|>",
            "optim": {"lr": 0.0003, "betas": [0.8, 0.9]},
            "data": {"val_dir": None},
        },
        "unheard_of": {"list": [1, True, "007", {"deep": None}]},
    }


def holding(run, text):
    return [file for file in run.rglob("*") if file.is_file() and text.encode() in file.read_bytes()]


def test_the_recipe_is_passed_whole_and_unset_variables_are_empty_text(launcher, theirs):
    unset = "recipes.model.hf_access_token=", "recipes.model.data.val_dir=", "recipes.trainer.num_nodes="
    expected = support_bot(launcher)
    expected["model"] |= {"hf_access_token": "", "data": {"val_dir": ""}}
    assert launcher.plan(*unset, **theirs).jobs[0].config == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "repository", "branch", "words"),
    [
        ((), "adapter-for-nemo", None, ["./examples/llama/llama_pretrain.py", "--config-name=config.yaml"]),
        (("git.entry_script=my/own.py", "git.branch=dev"), "adapter-for-nemo", "dev", ["./my/own.py"]),
        (
            ("container=a.sqsh", "+recipes.model.multi_modal=True"),
            *("adapter-for-nemo", None, ["--install=transformers==4.45.2"]),
        ),
        (NEMO, "NVIDIA/NeMo", "v2.0.0rc0", ["./examples/nlp/language_modeling/megatron_t5_pretraining.py"]),
        (NEURON, "neuronx-distributed-training", None, ["--folder=examples", "./train.sh"]),
        (
            (*NEURON, "container=a.sqsh", "recipes.run.compile=1"),
            *(
                "neuronx-distributed-training",
                None,
                ["--under=neuron_parallel_compile", "./training_orchestrator.py"],
            ),
        ),
    ],
)
def test_each_trainer_is_called_from_its_repository(launcher, theirs, overrides, repository, branch, words):
    job = launcher.plan(*overrides, **theirs).jobs[0]
    assert (job.code.url.endswith(f"{repository}.git"), job.code.branch) == (True, branch)
    assert set(words) <= set(job.command)


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        (f"recipes.model.hf_access_token={TOKEN}", "container=image", "+recipes.pre_script=[date]"),
        ("git.use_default=false", "git.entry_module=in_the.image", "cluster=k8s", "container=image"),
        (*NEURON, "recipes.run.compile=1"),
    ],
)
def test_the_saved_config_launches_the_same_run(launcher, theirs, monkeypatch, overrides):
    first = launcher.dry_run(*overrides, **theirs)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    second = launcher.dry_run(config_path=first)
    for name in ("config.yaml", "training/config.yaml", "training/run.sh", "training/job.json"):
        assert (second / name).read_text().replace(second.name, first.name) == (first / name).read_text()


def test_secrets_in_a_recipe_stand_in_no_file(launcher, theirs):
    secrets = f"recipes.model.hf_access_token={TOKEN}", "+recipes.logger.api_key=1234567890"
    run = launcher.dry_run(*secrets, **theirs)
    assert holding(run, TOKEN) + holding(run, "1234567890") == []
    recipe = yaml.safe_load((run / "training/config.yaml").read_text())
    assert recipe["logger"]["api_key"] == "${oc.env:RECIPE_LOGGER_API_KEY}"
    assert json.loads((run / "training/job.json").read_text())["secrets"] == [
        "HF_TOKEN",
        "RECIPE_LOGGER_API_KEY",
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            ["recipes.trainer.num_nodes=3"],
            "3 nodes x 8 GPUs = 24. Use 12 or 24, or use trainer.num_nodes 2 or 4",
        ),
        (["recipes.trainer.num_nodes=0"], "recipes.trainer.num_nodes = 0: must be greater than 0"),
        (["recipes.trainer.devices=9"], "but p4d.24xlarge has 8 GPUs"),
        (["recipes.model.shard_degree=many"], "must be a whole number"),
        (["recipes.run.time_limit=90"], "recipes.run.time_limit = 90: is ambiguous"),
        (["recipes.run.model_type=neuron_hf"], "Did you mean neuron-hf?"),
        (["instance_type=m5.xlarge"], "runs on GPUs"),
        ([NEURON[0]], "runs on Trainium"),
        ([*NEURON, "recipes.run.compile=twice"], "recipes.run.compile = 'twice'"),
        ([*NEMO, "recipes.model.global_batch_size=50"], "x micro_batch_size 2 = 12. Use 48 or 60"),
        (["git.use_default=false"], "is a path within a repository, but there is none"),
        (["cluster=k8s"], "container: is not set"),
    ],
)
def test_our_keys_and_the_arithmetic_are_checked(launcher, theirs, overrides, message):
    assert message in launcher.refused(*overrides, **theirs)


def test_a_typo_does_not_make_one_of_our_recipes_foreign(launcher):
    typos = "model: {micro_batch_size: 2, tensor_model_parallel_size: 2}\nrun: {results_dir: x}"
    launcher.write("mine/recipes/a.yaml", f"defaults: [tiny/pretrain@_here_, _self_]\n{typos}")
    launcher.write("mine/recipes/b.yaml", "model: {tensor_model_parallel_size: 2}")
    for recipe in ("a", "b"):
        message = launcher.refused(f"recipes={recipe}", config_dirs=(launcher.folder / "mine",))
        assert "Did you mean tensor_model_parallel_degree?" in message
    assert "recipes.run.model_type = 'hf': unknown key" in launcher.refused("+recipes.run.model_type=hf")


@pytest.mark.slow
def test_a_neuron_shell_script_finds_its_config_in_conf(launcher, theirs):
    script = 'cp "conf/$CONF_FILE.yaml" "$LAUNCHER_OUTPUT_DIR/compile-$COMPILE.yaml"'
    repository = hyperpod.repository(launcher, {"examples/train.sh": script})
    run = launcher.launch(
        *("--config-path", theirs["config_path"], NEURON[0], "cluster=local", "instance_type=cpu"),
        *(f"git.repo_url_or_path={repository}", "git.entry_script=examples/train.sh"),
        *("recipes.run.compile=1", "recipes.trainer.num_nodes=1"),
    )
    recipe = yaml.safe_load((run / "training/output/compile-1.yaml").read_text())
    assert recipe["data"] == {"global_batch_size": 64, "micro_batch_size": 2}


@pytest.mark.cluster
def test_a_trainer_on_slurm_receives_its_config_whole(launcher, theirs, slurm):
    files = {"examples/llama/llama_pretrain.py": hyperpod.HYDRA_TRAINER, "src/in_src.py": ""}
    run = launcher.launch(
        *(f"--config-path={theirs['config_path']}", "recipes=fine-tuning/llama/support_bot"),
        *(f"git.repo_url_or_path={hyperpod.repository(launcher, files)}", "git.update_adapter=true"),
        *("recipes.trainer.devices=1", "recipes.model.shard_degree=2", "max_restarts=0"),
        f"recipes.model.hf_access_token={TOKEN}",
    )
    launcher.cli("wait", run)
    expected = support_bot(launcher)
    expected["trainer"]["devices"] = 1
    expected["model"] |= {"shard_degree": 2, "hf_access_token": hashlib.sha256(TOKEN.encode()).hexdigest()}
    for rank in (0, 1):
        seen = json.loads((run / f"training/output/rank-{rank}.json").read_text())
        assert seen == {
            "config": expected,
            "env": {"WORLD_SIZE": "2", "SLURM_NTASKS": None, "TEAM": "otters"},
        }
    assert holding(run, TOKEN) == []
    assert "my token is ***" in launcher.cli("logs", run).stdout
