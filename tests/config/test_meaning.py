"""Awkward input works as the user meant."""

import pytest
import yaml
from hydra.core.utils import setup_globals
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.config.resolvers import register_resolvers, resolve

OWN = """\
defaults:
  - /recipes/tiny/pretrain@_here_
  - _self_
run:
  name: 2024
  time_limit: 4:00:00

model:
  optim: {lr: 1e-5}
  activation_checkpointing: yes
"""


@pytest.mark.parametrize(
    "saved",
    [OWN.encode(), OWN.replace("\n", "\r\n").encode("utf-8-sig"), OWN.encode("utf-16")],
    ids=["plain", "windows", "utf-16"],
)
def test_a_users_recipe_extends_ours_and_means_what_it_says(launcher, saved):
    launcher.write("mine/recipes/me/own.yaml", saved)
    plan = launcher.plan("recipes=me/own", config_dirs=(launcher.folder / "mine",))
    model = plan.jobs[0].config["model"]
    assert (plan.name, plan.jobs[0].time_limit) == ("2024", 4 * 3600)
    assert (model["optim"]["lr"], model["activation_checkpointing"], model["max_context_width"]) == (
        1e-5,
        True,
        64,
    )


@pytest.mark.parametrize(
    ("typed", "seconds"),
    [("4:00:00", 14400), ("4h", 14400), ("90m", 5400), ("2-00:00:00", 172800), ("1d1.5h", 91800)],
)
def test_durations(launcher, typed, seconds):
    assert launcher.plan(f"recipes.run.time_limit={typed}").jobs[0].time_limit == seconds


@pytest.mark.parametrize(
    "typed", ["1.10", "007", "1e5", "True", "null", "", "0,1", "[a]", "a=b #c", "日本語", "$(x)"]
)
def test_an_override_of_a_text_key_keeps_what_was_typed(launcher, typed):
    assert launcher.plan(f"env_vars.A={typed}").jobs[0].env["A"] == typed


def test_spellings_survive_in_files_lists_and_interpolations(launcher):
    script = launcher.write("train.py", "")
    text = "env_vars: {A: 1.10, B: 007, C: True, D: 'v${env_vars.A}', E: '\\${HOME}'}\n"
    launcher.write(
        "mine/config.yaml", text + "training_cfg: {script_args: [{--a: 1.10}, {--b: }, {--c: [1, no]}]}"
    )
    own = {"config_path": launcher.folder / "mine"}
    job = launcher.plan(f"training_cfg.entry_script={script}", **own).jobs[0]
    assert job.env == {"A": "1.10", "B": "007", "C": "True", "D": "v1.10", "E": "${HOME}"}
    assert job.command[-6:] == ("--a", "1.10", "--b", "--c", "1", "no")
    typed = "training_cfg.script_args=[007,語,'a, b',{--n:1.10}]"
    job = launcher.plan(f"training_cfg.entry_script={script}", typed, **own).jobs[0]
    assert job.command[-5:] == ("007", "語", "a, b", "--n", "1.10")


@pytest.mark.parametrize("prefix", ["", "+", "++"])
def test_a_key_or_group_needs_no_plus_and_takes_one(launcher, prefix):
    plan = launcher.plan(
        f"{prefix}training_cfg.run.name=x", f"{prefix}max_restarts=7", f"{prefix}cluster=slurm"
    )
    assert (plan.name, plan.max_restarts, plan.jobs[0].stage_class, plan.jobs[0].nodes) == (
        "x",
        7,
        "ScriptCpu",
        2,
    )


def test_null_lists_mean_none(launcher):
    launcher.write("mine/config.yaml", "container_mounts: [null]\nenv_vars:\ngit:\ncluster:\n  srun_args:\n")
    job = launcher.plan("cluster=slurm", config_path=launcher.folder / "mine").jobs[0]
    assert (job.mounts, job.env.get("A")) == ((), None)


def test_our_groups_lie_beneath_any_primary_config(launcher):
    launcher.write("mine/other.yaml", "max_restarts: 9\n")
    own = {"config_path": launcher.folder / "mine", "config_name": "other"}
    plan = launcher.plan("pipeline=tiny", "cluster=slurm", **own)
    assert ([job.name for job in plan.jobs], plan.max_restarts) == (
        ["data_preparation", "training", "evaluation"],
        9,
    )


def test_an_interpolation_can_name_a_default_and_a_choice(launcher):
    overrides = (
        "env_vars.N=${multiply:${recipes.trainer.num_nodes},3}",
        "env_vars.R=${hydra:runtime.choices.recipes}",
        r"env_vars.T='\${hydra:job}'",
    )
    launcher.plan()
    # As in a program that uses Hydra itself.
    setup_globals()
    env = launcher.plan(*overrides).jobs[0].env
    assert (env["N"], env["R"], env["T"]) == ("3", "tiny/pretrain", "${hydra:job}")


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(st.integers(-(10**40), 10**40), st.integers(-(10**25), 10**25).filter(bool))
def test_resolvers_are_exact_on_integers_of_any_size(a, b):
    register_resolvers()
    exact = {
        "add": a + b,
        "subtract": a - b,
        "multiply": a * b,
        "divide_floor": a // b,
        "divide_ceil": -(-a // b),
    }
    tree = {name: f"${{{name}:{a},{b}}}" for name in exact}
    assert resolve(tree, tree, {}) == (exact, [])


def test_the_saved_config_launches_the_same_run_again(launcher):
    first = launcher.dry_run(
        "pipeline=tiny", "cluster=slurm", "env_vars.A=\\${X} 1.10", "recipes.run.time_limit=90m"
    )
    second = launcher.dry_run(config_path=first)
    assert yaml.safe_load((second / "config.yaml").read_text()) == yaml.safe_load(
        (first / "config.yaml").read_text()
    )
    script = (second / "training/run.sh").read_text()
    assert script.replace(second.name, first.name) == (first / "training/run.sh").read_text()


def test_cfg_prints_the_config_without_its_secrets(launcher):
    done = launcher.cli("--cfg", "job", "--resolve", "env_vars.HF_TOKEN=hunter2", "max_restarts=${add:1,1}")
    config = yaml.safe_load(done.stdout)
    assert (config["max_restarts"], type(config["recipes"]["model"]["optim"]["lr"])) == (2, float)
    assert "hunter2" not in done.stdout
    assert not launcher.results.exists()
