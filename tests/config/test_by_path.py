"""Configs that are chosen by their path, and paths that lie beside a config."""

import pytest

RECIPE = """
defaults: [/recipes/tiny/pretrain@_here_, _self_]
model:
  seed: 7
  data:
    train_dir: ${here:data/train.jsonl}
"""


@pytest.mark.parametrize(
    "path", ["./the team, 実験/my.v2.yaml", "the team, 実験/my.v2.yaml", "./the team, 実験/my.v2"]
)
def test_a_recipe_is_launched_by_its_path_and_finds_the_data_beside_it(launcher, path):
    data = launcher.write("the team, 実験/data/train.jsonl", '{"text": "a"}\n')
    launcher.write("the team, 実験/my.v2.yaml", RECIPE)
    [job] = launcher.plan(f"recipes={path}").jobs

    assert (job.config["model"]["seed"], job.config["model"]["data"]["train_dir"]) == (7, str(data))


def test_a_file_extends_one_beside_it_and_counts_as_the_users_own(launcher):
    launcher.write("team/base.yaml", RECIPE)
    file = launcher.write("team/short.yaml", "defaults: [base, _self_]\ntrainer: {max_steps: 3}")
    [job] = launcher.plan(f"recipes={file}", "recipes.model.data.train_dir=/other.jsonl").jobs

    assert (job.config["model"]["seed"], job.config["trainer"]["max_steps"]) == (7, 3)


def test_any_group_takes_a_path(launcher):
    launcher.write("quiz.yaml", "family: llama\ntasks: [piqa]")
    launcher.write("loss.yaml", "limit: 3")
    launcher.write("lab.yaml", "cluster_type: slurm\npartition: gpu")
    launcher.write("all.yaml", "# @package _global_\nstages: [training, evaluation@quiz, evaluation]")
    run = launcher.dry_run(
        "pipeline=./all.yaml", "quiz=./quiz.yaml", "evaluation=loss.yaml", "cluster=./lab.yaml"
    )

    assert "piqa" in (run / "quiz/config.yaml").read_text()
    assert "limit: 3" in (run / "evaluation/config.yaml").read_text()
    assert "--partition=gpu" in (run / "training/job.sbatch").read_text()


def test_messages_name_the_file(launcher):
    file = launcher.write("bad.yaml", "defaults: [/recipes/tiny/pretrian@_here_]")

    assert f"there is no file {launcher.folder}/gone.yaml" in launcher.refused("recipes=./gone.yaml")
    assert str(file) in launcher.refused("recipes=./bad.yaml")
