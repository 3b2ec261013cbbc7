import json
from functools import cache

import pytest

from launcher.config import catalogue
from launcher.config.compose import Collection, Composed
from launcher.config.overrides import Override
from launcher.config.validate import Draft
from launcher.verbs import launching

NAMES = [name for name in catalogue.names() if not name.startswith("generic/")]
CLUSTERS = {"slurm": "job.sbatch", "k8s": "manifest.yaml", "sm_jobs": "request.json"}


@cache
def composed(cluster):
    return Collection().compose([Override.parse(f"cluster={cluster}")])


def planned(name, cluster):
    """Hydra composes once for each cluster, which saves most of the time."""
    base = composed(cluster)
    tree = {**base.tree, "recipes": catalogue.recipe(name)[1]}
    return launching.plan_draft(Draft(Composed(tree, {**base.choices, "recipes": name}), []), "abcde")


def test_every_recipe_fits_its_default_hardware_with_room():
    assert len(NAMES) > 300
    jobs = {name: planned(name, "slurm")[1].jobs[0] for name in NAMES}
    assert {name: job.warnings for name, job in jobs.items() if job.warnings} == {}
    assert all(job.device != "cpu" and "Memory: about" in job.notes[0] for job in jobs.values())


@pytest.mark.slow
@pytest.mark.parametrize("cluster", CLUSTERS)
def test_every_recipe_renders(cluster):
    for name in NAMES:
        config, plan = planned(name, cluster)
        assert config.cluster.render(plan)[f"training/{CLUSTERS[cluster]}"], name


def test_a_name_gives_the_model_the_method_and_the_class(launcher):
    def job(name):
        return launcher.plan(f"recipes={name}", "cluster=slurm").jobs[0]

    qlora, dpo = job("llama3/70b_qlora").config["model"], job("llama3/8b_dpo")
    assert (qlora["hf_model_name_or_path"], qlora["peft"]["peft_type"]) == (
        "meta-llama/Llama-3.1-70B",
        "qlora_4bit",
    )
    assert (dpo.name, dpo.stage_class, dpo.command[-1]) == ("training", "Dpo", "dpo")
    assert dpo.config["model"]["hf_model_name_or_path"] == "meta-llama/Llama-3.1-8B-Instruct"
    assert job("qwen2.5/0.5b_grpo").stage_class == "Grpo"


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["recipes=llama3/8b_lroa"], "mean llama3/8b_lora?"),
        (["recipes=bert/base_dpo"], "no such config"),
        (["recipes=generic/lora"], "Set recipes.model.hf_model_name_or_path"),
        (["recipes=llama3/8b_lora", "cluster=slurm", "recipes.dpo.beta=0.2"], "recipes.dpo: unknown key"),
    ],
)
def test_mistakes_in_choosing_are_refused(launcher, overrides, words):
    assert words in launcher.refused(*overrides)


def test_a_users_recipe_extends_ours_and_a_file_wins_over_the_catalogue(launcher):
    extension = "defaults: [/recipes/qwen2.5/1.5b_dpo@_here_, _self_]\ndpo: {beta: 0.3}\n"
    launcher.write("mine/recipes/team/tuned.yaml", extension)
    launcher.write("mine/recipes/llama3/8b_lora.yaml", extension)
    for name in ("team/tuned", "llama3/8b_lora"):
        plan = launcher.plan(f"recipes={name}", "cluster=slurm", config_dirs=(launcher.folder / "mine",))
        config = plan.jobs[0].config
        assert (config["dpo"]["beta"], config["model"]["architecture"]["hidden_size"]) == (0.3, 1536)


def test_the_saved_config_of_a_dpo_recipe_launches_the_same_job(launcher):
    run = launcher.dry_run("recipes=llama3/8b_dpo", "cluster=slurm")
    again = launcher.dry_run(config_path=run)
    assert (again / "training/config.yaml").read_text() == (run / "training/config.yaml").read_text()


def test_the_search_shows_size_hardware_and_memory(launcher):
    rows = json.loads(launcher.cli("recipes", "MIXTRAL", "8x7b", "lora", "--json").stdout)
    (row,) = (row for row in rows if row["name"] == "mixtral/8x7b_lora")
    assert (row["parameters"], row["instance_type"], row["nodes"]) == (46_702_792_704, "p5.48xlarge", 1)
    assert 2 * row["parameters"] / 8 < row["bytes_per_device"] < 80 * 2**30


@pytest.mark.parametrize(
    ("name", "extends", "cure"),
    [
        ("qwen3/8b_lora", "qwen3/8b_lora@_here_", "lead back to itself"),
        ("team/mine", "qwen3/8b_lroa@_here_", "Did you mean qwen3/8b_lora?"),
        ("team/mine", "qwen3/8b_lora", "end that entry with @_here_"),
    ],
)
def test_a_slip_in_what_a_recipe_extends_gets_a_cure(launcher, name, extends, cure):
    launcher.write(f"mine/recipes/{name}.yaml", f"defaults: [/recipes/{extends}, _self_]\n")
    assert cure in launcher.refused(
        f"recipes={name}", "cluster=slurm", config_dirs=(launcher.folder / "mine",)
    )
