"""Each kind of mistake is refused before anything is written, with the key, the value, the reason and the cure."""

import pytest

from launcher.plan import Artifact
from launcher.stages.base import Need
from launcher.stages.evaluation.conversion import Export

LLAMA = ("recipes=llama/7b_finetune", "cluster=slurm")


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        (
            ["+recipes.trainer.num_nodez=2"],
            ["recipes.trainer.num_nodez = 2", "unknown key", "mean num_nodes?"],
        ),
        (["recipes.num_nodes=2"], ["mean recipes.trainer.num_nodes?"]),
        (["dryrun=true"], ["mean dry_run?"]),
        (["recipe=llama/7b_finetune"], ["mean recipes?"]),
        (["cluster.partition=gpu"], ["cluster.partition", "unknown key"]),
        (["recipes=llama/7b_fintune"], ["llama/7b_fintune", "mean llama/7b_finetune?"]),
        (["stages=[trainig]"], ["trainig", "mean training?"]),
        (["cluster=slrum"], ["slrum", "mean slurm?"]),
        (["pipeline=tiyn"], ["mean tiny?"]),
        (["instance_type=p5.48xlarg"], ["mean p5.48xlarge?", "instance.devices="]),
        (["instance_type=h10x4"], ["mean h100x4?"]),
        (["instance_type=tn1.32xlarge"], ["mean trn1.32xlarge?"]),
        (["recipes.trainer.num_nodes=0"], ["num_nodes = 0", "greater than"]),
        (["recipes.model.optim.lr=-1e-5"], ["lr = -1e-05", "greater than"]),
        (["recipes.model.optim.lr=nan"], ["lr", "finite"]),
        (["recipes.trainer.max_steps=${divide_ceil:8,0}"], ["max_steps", "divide by zero"]),
        ([*LLAMA, "instance_type=g5.12xlarge", "recipes.trainer.devices=8"], ["8 devices", "has 4 GPUs"]),
        ([*LLAMA, "recipes.trainer.num_nodes=2", "recipes.model.shard_degree=7"], ["7", "= 16", "8"]),
        ([*LLAMA, "instance_type=m5.xlarge"], ["llama/7b_finetune runs on GPUs", "m5.xlarge"]),
        (["training_cfg.run.name=x", "stages=[training]"], ["conflicts with training_cfg", "custom"]),
        (["stages=[training,training]"], ["listed twice"]),
        (["stages=[]"], ["is empty"]),
        (["stages=[evaluation,training]"], ["evaluation needs a model", "put training before evaluation"]),
        (["evaluation=foo/bar"], ["family foo", "llama", "mt5"]),
        (["evaluation=t5/squad"], ["no such config", "t5/held_out"]),
        (["env_vars.A-B=1"], ["env_vars.A-B", "letters, digits and underscores"]),
        (["env_vars.MASTER_PORT=1"], ["set on each node by the launcher"]),
        (["cluster=slurm", "cluster.partition=a\n#SBATCH -N9"], ["cluster.partition", "one line"]),
        (["cluster=slurm", "cluster.account=a\\b"], ["cluster.account", "backslash"]),
        (["cluster=slurm", "cluster.sbatch_options.nodes=3"], ["set by the launcher"]),
        (["recipes.run.time_limit=240"], ["time_limit = 240", "ambiguous", "4h"]),
        (["recipes.run.time_limit=4:00"], ["ambiguous"]),
        (["env_vars.A=${HOME}/x"], ["env_vars.A", "${oc.env:NAME}", "\\${NAME}"]),
        (["env_vars.A=${"], ["env_vars.A", "not a valid interpolation"]),
        (["env_vars.A=${env_vars.A}"], ["env_vars.A", "Recursive"]),
        (["recipes.trainer=2"], ["is a section"]),
        (["training_cfg.entry_script=absent.py"], ["there is no file", "absent.py"]),
        (["training_cfg.script_args=[a,"], ["script_args", "cannot be read"]),
        (["container=image"], ["cluster=local runs no containers"]),
        (["cluster=slurm", "after=nobody"], ["after = 'nobody'", "neither a run nor"]),
        (["base_results_dir=/dev/null/x"], ["base_results_dir", "cannot be written"]),
    ],
)
def test_a_mistake_is_refused_with_its_cure(launcher, overrides, said):
    message = launcher.refused(*overrides)
    assert [part for part in said if part not in message] == [], message


def test_all_faults_of_a_config_are_reported_together(launcher):
    message = launcher.refused(
        *LLAMA,
        "env_vars.A-B=1",
        "cluster.partitoin=x",
        "recipes.trainer.num_nodez=2",
        "recipes.model.shard_degree=7",
        "max_restarts=${divide_floor:1,0}",
    )
    assert "5 faults" in message, message


def test_a_refusal_exits_with_2_and_no_traceback(launcher):
    done = launcher.cli("recipes.trainer.num_nodez=2", "json=true", expect=2)
    assert (done.stdout, "Traceback" in done.stderr, "num_nodes" in done.stderr) == ("", False, True)
    assert not launcher.results.exists()


def test_a_typo_in_a_users_file_is_refused_too(launcher):
    launcher.write(
        "mine/recipes/own.yaml", "defaults: [tiny/pretrain@_here_, _self_]\ntrainer: {num_nodez: 2}\n"
    )
    assert "mean num_nodes?" in launcher.refused("recipes=own", config_dirs=(launcher.folder / "mine",))


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 30))


@pytest.mark.parametrize(
    ("text", "line", "said"),
    [
        ("a: 1\n b: 2\n", 2, "not valid YAML"),
        ("a: 1\nb:\n\tc: 2\n", 3, "not valid YAML"),
        ("a: 1\nb: 2\na: 3\n", 3, "twice"),
        (BOMB, 5, "aliases expanded"),
        ("a: 1\nb: &b [*b]\n", 2, "alias"),
        ("a: " + "[" * 50 + "]" * 50, 1, "deeper than"),
        ("#" * 1_100_000, 1, "larger than"),
        ("a: !!python/object/apply:os.getcwd []\n", 1, "tag"),
        ("- a\n", 1, "keys and values"),
        ("a: 1\n---\nb: 2\n", 3, "second document"),
        (b"a: 1\nb: caf\xe9\n", 2, "UTF-8"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_yaml_is_refused_with_file_and_line(launcher, text, line, said):
    file = launcher.write("mine/recipes/own.yaml", text)
    message = launcher.refused("recipes=own", config_dirs=(launcher.folder / "mine",))
    assert f"{file}, line {line}:" in message
    assert said in message


def test_a_key_without_its_stage_is_answered_with_the_whole_key(launcher):
    assert "Did you mean recipes.model.max_context_width?" in launcher.refused("model.max_context_width=64")


def test_an_input_that_has_no_key_is_asked_of_the_list_of_stages(launcher, monkeypatch):
    monkeypatch.setattr(Export, "takes", lambda stage: [Need("model", (Artifact.MODEL,))])
    message = launcher.refused("stages=[export,training]")
    assert "stages: export needs a model, and no earlier stage makes one" in message
    assert "In `stages`, put training before export" in message
    assert launcher.plan("stages=[training,export]").jobs[1].inputs[0].stage == "training"
