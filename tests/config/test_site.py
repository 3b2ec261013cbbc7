"""Site defaults, and what a launch from another run's folder leaves behind."""

import json

import pytest
import yaml

from launcher import api
from tests.support.local_verbs import verb

LAB = """
cluster: {cluster_type: slurm, partition: gpu, account: nlp}
container: /images/train.sqsh
container_mounts: [/fsx]
instance_type: h100x8
base_results_dir: ${here:runs}
recipes: {run: {time_limit: 4h}, trainer: {max_steps: 9}, dpo: {beta: 0.3}}
evaluation: {limit: 7}
training_cfg: {run: {time_limit: 1h}}
"""


@pytest.fixture
def site(launcher, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(launcher.folder / "xdg"))
    return lambda text: launcher.write("xdg/recipe-launcher/site.yaml", text)


def saved(launcher, *overrides, **collection):
    return yaml.safe_load((launcher.dry_run(*overrides, **collection) / "config.yaml").read_text())


def test_the_site_is_over_our_configs_and_beneath_the_users_files_and_words(launcher, site):
    folder = site(LAB).parent
    launcher.write("my.yaml", "defaults: [/recipes/tiny/pretrain@_here_, _self_]\ntrainer: {max_epochs: 2}")
    config = saved(launcher, "cluster.account=mine")

    assert [config["cluster"][key] for key in ("cluster_type", "partition", "account")] == [
        "slurm",
        "gpu",
        "mine",
    ]
    assert (config["container"], config["base_results_dir"]) == ("/images/train.sqsh", str(folder / "runs"))
    assert (config["recipes"]["trainer"]["max_steps"], config["recipes"]["run"]["time_limit"]) == (9, "4h")
    assert saved(launcher, "recipes=./my.yaml")["recipes"]["trainer"]["max_steps"] is None


def test_keys_for_other_stages_and_methods_wait_for_a_run_that_has_them(launcher, site):
    site(LAB)
    [job] = launcher.plan().jobs

    assert job.stage_class == "GpuTraining"
    assert "no stage of this run" not in (launcher.dry_run() / "run.json").read_text()
    assert saved(launcher, "recipes=smollm2/135m_dpo")["recipes"]["dpo"]["beta"] == 0.3
    assert saved(launcher, "stages=[training,evaluation@last]")["last"]["limit"] == 7
    assert saved(launcher, "training_cfg.run.name=x")["training_cfg"]["run"]["time_limit"] == "1h"


@pytest.mark.parametrize("choice", ["cluster=local", "cluster_type=local"])
def test_the_keys_of_the_sites_cluster_do_not_reach_this_machine(launcher, site, choice):
    site(LAB)
    config = saved(launcher, choice)

    assert (config["cluster"]["cluster_type"], config["container"], config["instance_type"]) == (
        "local",
        None,
        None,
    )
    assert config["base_results_dir"].endswith("/runs")


def test_the_site_chooses_configs_unless_the_user_does(launcher, site):
    site("cluster: slurm\ncluster.partition: gpu\nrecipes: smollm2/135m_lora\nevaluation: llama/mmlu")
    launcher.write("mine/config.yaml", "defaults: [{cluster: ray}, _self_]")
    config = saved(launcher)

    assert (config["cluster"]["partition"], config["recipes"]["run"]["name"]) == ("gpu", "smollm2-135m-lora")
    assert saved(launcher, "pipeline=tiny")["recipes"]["run"]["name"] == "tiny"
    assert saved(launcher, "stages=[training,evaluation]")["evaluation"]["tasks"] == ["mmlu"]
    assert saved(launcher, "training_cfg.run.name=x")["cluster"]["cluster_type"] == "slurm"
    assert saved(launcher, config_path=launcher.folder / "mine")["cluster"]["cluster_type"] == "ray"


def test_a_section_that_names_no_back_end_serves_the_one_that_has_its_keys(launcher, site):
    site("cluster: {partition: gpu}")

    assert saved(launcher)["cluster"]["cluster_type"] == "local"
    assert saved(launcher, "cluster=slurm")["cluster"]["partition"] == "gpu"


def test_the_variable_names_another_file(launcher, site, monkeypatch):
    site("max_restarts: 1")
    monkeypatch.setenv("RECIPE_LAUNCHER_SITE", str(launcher.write("other.yaml", "max_restarts: 2")))
    assert launcher.plan().max_restarts == 2

    monkeypatch.setenv("RECIPE_LAUNCHER_SITE", str(launcher.folder / "gone.yaml"))
    assert "RECIPE_LAUNCHER_SITE names" in launcher.refused()
    assert "gone.yaml, which is no file" in verb(launcher.folder, "runs", expect=2)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("a: [", "is not valid YAML"),
        ("contaner: x", "Did you mean container?"),
        ("cluster: slrum", "Did you mean slurm?"),
        ("cluster: {cluster_type: slurm, partiton: x}", "Did you mean partition?"),
        ("defaults: [x]", "Choose a config by its group"),
    ],
)
def test_a_mistake_names_the_file(launcher, site, text, said):
    file = site(text)
    message = launcher.refused()
    assert said in message and str(file) in message


@pytest.mark.parametrize("folder", ["${here:runs}", "${oc.env:XDG_CONFIG_HOME}/runs"])
def test_verbs_find_a_run_by_name_in_the_sites_results_folder(launcher, site, folder):
    file = site(f"base_results_dir: {folder}")
    run = launcher.dry_run()

    assert run.is_relative_to(launcher.folder / "xdg")
    assert run.name in verb(launcher.folder, "status", "tiny")
    assert run.name in verb(launcher.folder, "runs")
    assert api.find("tiny").folder == run
    assert run.name not in verb(launcher.folder, "runs", "base_results_dir=elsewhere")
    assert f"Site defaults: {file}" in verb(launcher.folder, "dry_run=true")


def test_a_global_cluster_file_sets_the_results_folder_and_status_finds_the_run(launcher):
    text = "# @package _global_\nbase_results_dir: ${here:../../shared}\ncluster: {cluster_type: slurm}"
    launcher.write("site/cluster/lab.yaml", text)
    launcher.dry_run("recipes.run.name=other")
    run = launcher.dry_run("cluster=lab", config_dirs=(launcher.folder / "site",))

    assert run.parent == launcher.folder / "shared"
    assert json.loads((run / "run.json").read_text())["cluster"] == "slurm"
    assert run.name in verb(launcher.folder, "status", "tiny", "--config-dir", "site")


def test_a_launch_from_a_runs_folder_goes_to_the_callers_results_folder(launcher, site):
    theirs = launcher.dry_run("base_results_dir=theirs", "cluster=slurm", "after=12", "cluster.partition=p")
    config = saved(launcher, config_path=theirs)
    assert (config["base_results_dir"], config["after"]) == (str(launcher.results), None)

    folder = site(LAB).parent
    config = saved(launcher, config_path=theirs)
    assert (config["base_results_dir"], config["cluster"]["partition"]) == (str(folder / "runs"), "p")
    assert launcher.dry_run("base_results_dir=typed", config_path=theirs).parent.name == "typed"


@pytest.mark.slow
def test_a_resume_keeps_the_runs_own_values(launcher, site):
    site("env_vars: {FIRST: old}\nmax_restarts: 0")
    script = "import os, sys; print(os.environ['FIRST'], os.getenv('SECOND')); sys.exit(len(sys.argv) < 2)"
    run = launcher.launch(*launcher.script(script), expect=1)
    site("env_vars: {FIRST: new, SECOND: new}\ncluster: slurm\nbase_results_dir: elsewhere")

    launcher.cli("resume", run, "training_cfg.script_args=[go]")

    assert launcher.cli("logs", run).stdout.count("old None") == 2
