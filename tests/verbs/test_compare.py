"""`compare`, and the figures and sizes of `runs`."""

import json
import os
import re

import yaml

from launcher.runs import disk_use
from tests.support.finished_runs import SIZE, end, trained_run, trained_sweep
from tests.support.local_verbs import verb


def compared(launcher, *runs, part="differences"):
    return [run[part] for run in json.loads(verb(launcher.folder, "compare", *runs, "--json"))["runs"]]


def edit_config(run, change):
    tree = yaml.safe_load((run / "config.yaml").read_text())
    change(tree)
    (run / "config.yaml").write_text(yaml.safe_dump(tree))


def test_only_the_keys_that_differ_stand_beside_the_results(launcher):
    first = launcher.dry_run("pipeline=tiny", "recipes.model.optim.lr=1e-3", "env_vars.ONLY_HERE=1")
    second = launcher.dry_run("pipeline=tiny", "recipes.run.name=other", "base_results_dir=elsewhere")
    end(first / "training", step=9, eval_loss=2.5, loss=float("nan"), learning_rate=0.1)
    end(first / "evaluation", results={"acc": 0.5, "acc_stderr": 0.1})
    end(second / "training", eval_loss=2.25)
    assert compared(launcher, first, second) == [
        {"env_vars.ONLY_HERE": "1", "recipes.model.optim.lr": 0.001},
        {"env_vars.ONLY_HERE": None, "recipes.model.optim.lr": 0.01},
    ]
    assert compared(launcher, first, second, part="results") == [
        {"training.step": 9, "training.eval_loss": 2.5, "evaluation.acc": 0.5},
        {"training.eval_loss": 2.25},
    ]
    text = " ".join(verb(launcher.folder, "compare", first, second).split())
    assert "recipes.model.optim.lr 0.001 0.01" in text
    assert "training.eval_loss 2.5 2.25 evaluation.acc 0.5 -" in text
    assert "Name a second run" in verb(launcher.folder, "compare", first, first, expect=2)


def test_another_cluster_stage_or_release_is_one_difference_or_none(launcher):
    old, new = launcher.dry_run("pipeline=tiny"), launcher.dry_run("pipeline=tiny")
    edit_config(old, lambda tree: (tree.pop("schedule"), tree["recipes"]["trainer"].pop("tf32")))
    assert "No key differs." in verb(launcher.folder, "compare", old, new)
    edit_config(new, lambda tree: tree["recipes"]["trainer"]["args"].update(adam_beta1=0.5))
    assert compared(launcher, old, new)[1] == {"recipes.trainer.args.adam_beta1": 0.5}
    stages = "stages=[data_preparation,training]"
    other = launcher.dry_run("pipeline=tiny", stages, "cluster=slurm", "instance_type=cpu", "schedule=graph")
    assert set(compared(launcher, old, other)[0]) == {
        "stages",
        "instance_type",
        "cluster.cluster_type",
        "schedule",
    }


def test_secrets_that_a_stored_config_holds_stay_hidden(launcher):
    runs = [trained_run(launcher) for _ in range(2)]
    for run, word in zip(runs, ("first", "second"), strict=True):
        url = f"https://b.s3.amazonaws.com/{word}.jsonl?X-Amz-Signature=hush{word}0123456789abcdef"
        edit_config(run, lambda t, w=word, u=url: t["env_vars"].update(HF_TOKEN=f"hush-{w}", DATA=u))
    verb(launcher.folder, "report", *runs)
    texts = [verb(launcher.folder, "compare", *runs, *flag) for flag in ([], ["--json"])]
    for text in (*texts, (runs[0] / "comparison.html").read_text()):
        assert not re.search("hush-?(first|second)", text)
    (runs[0] / "config.yaml").write_text("{")
    assert f"cannot read {runs[0]}/config.yaml" in verb(launcher.folder, "compare", *runs, expect=2)


def test_a_sweep_stands_for_its_points_and_many_runs_get_a_row_each(launcher):
    sweep = trained_sweep(launcher, *({"eval_loss": n} for n in range(7)))
    again = sweep.points[0].run.folder
    assert compared(launcher, sweep.folder, again) == [{"env_vars.N": str(n)} for n in range(7)]
    last = verb(launcher.folder, "compare", sweep.folder).splitlines()[-1]
    assert last.split() == [sweep.points[6].run.folder.name, "succeeded", "6", "6"]


def test_runs_shows_the_held_out_figure_and_counts_a_hard_link_once(launcher, monkeypatch):
    first, second = trained_run(launcher, loss=1, eval_loss=2.5), trained_run(launcher)

    def listed():
        return json.loads(verb(launcher.folder, "runs", "--json"))

    before = listed()
    assert [row["headline"] for row in before] == [
        {"stage": "training", "name": "eval_loss", "value": 2.5},
        None,
    ]
    assert before[0]["bytes"] == sum(file.stat().st_size for file in first.rglob("*") if file.is_file())
    large = launcher.write(first / "large", bytes(SIZE))
    os.link(large, first / "again")
    os.link(large, second / "large")
    (second / "outside").symlink_to(first)
    assert [now["bytes"] - then["bytes"] for now, then in zip(listed(), before, strict=True)] == [SIZE, 0]
    monkeypatch.setattr(disk_use, "_ENTRIES_OF_A_RUN", (10, 10))
    assert re.search(r"over [\d.]+ \w+ +training: eval_loss 2.5", verb(launcher.folder, "runs"))
