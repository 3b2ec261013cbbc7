"""What is typed takes effect or is refused, and a demo's limits go with the demo's data."""

import json
from functools import reduce
from operator import getitem

import pytest
import yaml

from launcher.cli.main import main
from tests.support.driver import metrics

SMOL = ("recipes=smollm2/135m_lora", "cluster=slurm")
GRPO = ("recipes=smollm2/135m_grpo", "cluster=slurm")
PPO = (
    *("stages=[rlhf_ppo]", "rlhf_ppo=smollm2/135m", "cluster=slurm"),
    "rlhf_ppo.ppo.reward_model.hf_model_name_or_path=team/reward",
)
MODEL, DATA = "recipes.model.hf_model_name_or_path", "recipes.model.data.train_dir"
PREPARED = ("stages=[data_preparation]", "data_preparation=generic/tiny")
TEAM = """\
defaults: [/recipes/smollm2/135m_lora@_here_, _self_]
model:
  revision: v1
  data: {train_dir: team/tickets, subset: open, val_dir: team/checks, columns: {prompt: q, completion: a}}
trainer: {args: {learning_rate: 0.5}}
"""


def values(job, *keys):
    return tuple(reduce(getitem, key.split("."), job.config) for key in keys)


@pytest.fixture
def own(launcher):
    """Plans a recipe of the user's, which may extend `team`."""

    def planned(text, *overrides, method="plan"):
        launcher.write("mine/recipes/team.yaml", TEAM)
        launcher.write("mine/recipes/own.yaml", text)
        launch = ("recipes=own", "cluster=slurm", *overrides)
        done = getattr(launcher, method)(*launch, config_dirs=(launcher.folder / "mine",))
        return done.jobs[0] if method == "plan" else done

    return planned


def extending(name, text=""):
    return f"defaults: [/recipes/{name}@_here_, _self_]\n{text}\n"


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (SMOL, {"trainer.max_steps": 30, "trainer.limit_val_batches": 16}),
        ((*SMOL, f"{DATA}=team/data"), {"trainer.max_steps": None, "trainer.limit_val_batches": None}),
        ((*SMOL, f"{DATA}=team/data", "recipes.trainer.max_steps=30"), {"trainer.max_steps": 30}),
        ((*GRPO, f"{DATA}=team/data"), {"trainer.max_steps": None}),
        (PPO, {"ppo.episodes": 10000}),
        ((*PPO, "rlhf_ppo.model.data.train_dir=team/data"), {"ppo.episodes": None}),
        (("pipeline=tiny", "stages=[data_preparation,training]"), {"trainer.max_steps": 120}),
        (
            ("pipeline=tiny", "stages=[data_preparation,training]", "data_preparation.data.train_dir=a/b"),
            {"trainer.max_steps": None},
        ),
        ((*SMOL, "stages=[download,training]", "download=dataset/wikitext"), {"trainer.max_steps": None}),
    ],
)
def test_a_demos_limits_go_with_its_data(launcher, overrides, expected):
    assert values(launcher.plan(*overrides).jobs[-1], *expected) == tuple(expected.values())


@pytest.mark.slow
def test_a_demo_recipe_trains_a_whole_epoch_of_the_users_data(launcher):
    lines = (json.dumps({"prompt": f"Count {n}:", "completion": f" {n + 1}"}) + "\n" for n in range(130))
    data = launcher.write("mine.jsonl", "".join(lines))
    one_a_step = ("recipes.model.train_batch_size=1", "recipes.model.data.concatenate=false")
    run = launcher.launch(f"{DATA}={data}", "recipes.model.data.val_share=0", *one_a_step)
    assert metrics(run / "training")[-1]["step"] == 130


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ((*SMOL, "recipes.trainer.max_epochs=1"), {"trainer.max_steps": None, "trainer.max_epochs": 1}),
        ((*SMOL, "recipes.trainer={max_epochs:2}"), {"trainer.max_steps": None, "trainer.max_epochs": 2}),
        ((*PPO, "rlhf_ppo.trainer.max_steps=5"), {"trainer.max_steps": 5, "ppo.episodes": None}),
        ((*PPO, "rlhf_ppo.trainer.max_epochs=2"), {"trainer.max_epochs": 2, "ppo.episodes": None}),
        ((*GRPO, "recipes.model.global_batch_size=8"), {"trainer.accumulate_grad_batches": 4}),
        ((*GRPO, "recipes.model.data.val_share=0.2"), {"model.data.fallback.val_split": None}),
        (
            (
                "stages=[data_preparation]",
                "data_preparation=gpt3/pile",
                "data_preparation.tokenizer.vocab_size=999",
            ),
            {"tokenizer.name_or_path": None, "tokenizer.vocab_size": 999},
        ),
        (
            ("stages=[download]", "download=dataset/wikitext", "download.dataset.source=team/data"),
            {"dataset.subset": None, "dataset.val_split": None},
        ),
    ],
)
def test_a_typed_key_beats_the_recipes_other_key(launcher, overrides, expected):
    assert values(launcher.plan(*overrides).jobs[-1], *expected) == tuple(expected.values())


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        (f"{MODEL}=HuggingFaceTB/SmolLM2-135M", {"model.revision": "v1", "model.data.subset": "open"}),
        (f"{MODEL}=team/other", {"model.revision": None}),
        (f"{DATA}=team/other", {"model.data.subset": None, "model.data.columns.prompt": "q"}),
        ("recipes.model.data.val_share=0.1", {"model.data.val_dir": None}),
        ("recipes.model.optim.lr=0.25", {"trainer.args": {}, "model.optim.lr": 0.25}),
        ("recipes.model.data.columns={}", {"model.data.columns": {}}),
        ("recipes.model.data={columns:{}}", {"model.data.columns": {}, "model.data.subset": "open"}),
    ],
)
def test_what_a_recipe_says_of_its_own_model_and_data_gives_way(own, override, expected):
    assert values(own(extending("team"), override), *expected) == tuple(expected.values())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (extending("smollm2/135m_lora", "model:\ntrainer:"), {"model.peft.rank": 8, "trainer.max_steps": 30}),
        (extending("smollm2/135m_lora", "model:\n  peft:\n  seed: 1"), {"model.peft.peft_type": "lora"}),
        (extending("smollm2/135m_lora", "model: {peft: null}"), {"model.peft.peft_type": None}),
        (extending("smollm2/135m_lora", "trainer:\n  max_steps:"), {"trainer.max_steps": None}),
        (extending("smollm2/135m_lora", "trainer: {max_epochs: 3}"), {"trainer.max_steps": None}),
        (extending("team"), {"trainer.max_steps": None}),
        (extending("team", "trainer: {max_steps: 7}"), {"trainer.max_steps": 7}),
        (extending("team", "model: {data: {columns: {}}}"), {"model.data.columns": {}}),
        (extending("team", "model: {}"), {"model.revision": "v1"}),
    ],
)
def test_a_file_beats_the_one_that_it_extends_and_an_empty_section_keeps_it(own, text, expected):
    assert values(own(text), *expected) == tuple(expected.values())


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("trainer: {max_steps: 5, max_epochs: 2}", "cannot apply together with recipes.trainer.max_epochs"),
        ("model: {peft: {rank: 4}}", "recipes.model.peft.rank: has no effect"),
    ],
)
def test_a_file_that_contradicts_itself_is_refused(own, text, said):
    assert said in own(extending("smollm2/135m_finetune", text), method="refused")


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        (["recipes.trainer.max_steps=5", "recipes.trainer.max_epochs=1"], "cannot apply together"),
        ([f"{MODEL}=./model", f"{DATA}=data.jsonl"], "Add recipes=generic/finetune"),
        (["pipeline=tiny", f"{MODEL}=team/model"], "Add recipes=generic/finetune"),
        ([*SMOL, f"{MODEL}=null", "recipes.model.do_finetune=true"], f"Set {MODEL}"),
        (["dpo=smollm2/135m"], "dpo: is configured, but no stage of this run uses it. Remove it, or list"),
        (["evaluation.limit=3"], "stages=[training,evaluation]"),
        (["evaluation.limit=3", "stages=[training,export]"], "stages=[training,evaluation,export]"),
        (
            ["pipeline=tiny", "stages=[data_preparation]", "recipes.trainer.max_steps=3"],
            "recipes: is configured",
        ),
        (["training_cfg.run.name=x", "recipes=tiny/pretrain"], "training_cfg, which runs alone"),
        (["recipes.model.peft.rank=4"], "peft.rank: has no effect"),
        ([*SMOL, "recipes.model.peft.virtual_tokens=4"], "peft_type to prompt_tuning"),
        ([*SMOL, f"{MODEL}=./model", "recipes.model.revision=v1"], "applies only to a name on the hub"),
        ([*SMOL, "recipes.model.architecture.num_hidden_layers=2"], "model.config_overrides"),
        ([*GRPO, "recipes.model.data.columns={}"], "change recipes.model.data.fallback.columns"),
        ([*GRPO, "recipes.grpo.pattern=yes"], "add pattern to recipes.grpo.rewards"),
        (["recipes.model.optim.sched={name:constant,warmup_steps:5}"], "constant_with_warmup"),
        (["recipes.trainer.nominal_nodes=2"], "num_nodes=auto"),
        (["pipeline=tiny_all", "export.formats=huggingface", "export.onnx.opset=18"], "no ONNX is written"),
        (["pipeline=tiny_all", "quality_filtering.filters.c4_quality.min_num_sentences=2"], "enabled=true"),
        ([*PREPARED, "data_preparation.tokenizer={name_or_path:a/b,sentinels:9}"], "that the stage trains"),
        (["training_cfg.entry_script=/in/image.sh", "training_cfg.launcher=deepspeed"], "under no launcher"),
        (["cluster=slurm", "cluster.container_runtime=docker"], "there is no container"),
    ],
)
def test_what_would_do_nothing_is_refused(launcher, overrides, said):
    assert said in launcher.refused(*overrides)


@pytest.mark.parametrize(
    "overrides",
    [
        ["recipes=tiny/pretrain", f"{MODEL}=team/model"],
        ["pipeline=tiny_all", "stages=[quality_filtering]"],
        ["recipes.trainer.max_steps=null", "recipes.trainer.max_epochs=2"],
        [*SMOL, "recipes.model.peft.peft_type=null"],
        ["stages=[training,peft]", "peft=tiny/default", "peft.model.peft={peft_type:null,rank:4}"],
    ],
)
def test_what_takes_effect_passes_without_a_word(launcher, overrides, capsys, monkeypatch):
    monkeypatch.chdir(launcher.folder)
    assert main([*overrides, "dry_run=true"]) == 0
    assert "warning" not in capsys.readouterr().err


def test_a_primary_config_for_a_stage_that_it_does_not_list_is_refused(launcher):
    launcher.write("mine/config.yaml", "defaults: [{dpo: smollm2/135m}]")
    mine = {"config_path": launcher.folder / "mine"}
    assert "stages=[dpo]" in launcher.refused(**mine)
    assert [job.name for job in launcher.plan("stages=[dpo]", **mine).jobs] == ["dpo"]


def test_on_nodes_takes_no_key_of_a_stage(launcher, capsys, monkeypatch):
    monkeypatch.chdir(launcher.folder)
    assert main(["on-nodes", "command", "run=true", "recipes.trainer.num_nodes=2"]) == 2
    assert "on-nodes runs none" in capsys.readouterr().err


def test_typed_choices_and_data_beat_a_saved_run(launcher):
    saved = {"config_path": launcher.dry_run("recipes=smollm2/135m_lora")}
    assert (launcher.dry_run("cluster=slurm", **saved) / "training/job.sbatch").exists()
    assert values(launcher.plan("recipes=tiny/pretrain", **saved).jobs[0], "model.peft.peft_type") == (None,)
    assert "max_steps = 30: was saved with a run on other data" in launcher.refused(f"{DATA}=a/b", **saved)
    job = launcher.plan(f"{DATA}=a/b", "recipes.trainer.max_epochs=1", **saved).jobs[0]
    assert values(job, "trainer.max_steps") == (None,)


def test_cfg_shows_what_will_run_and_a_reference_finds_the_recipes_model(launcher, capsys, monkeypatch):
    monkeypatch.chdir(launcher.folder)
    assert main([*SMOL, f"{DATA}=a/b", f"env_vars.BASE=${{{MODEL}}}", "--cfg", "job", "--resolve"]) == 0
    shown = yaml.safe_load(capsys.readouterr().out)
    assert (shown["env_vars"], shown["recipes"]["trainer"]) == (
        {"BASE": "HuggingFaceTB/SmolLM2-135M"},
        {"log_every_n_steps": 5},
    )
