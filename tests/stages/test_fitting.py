import json
import re

import pytest
import yaml

from launcher.config import catalogue

TOO_BIG = (
    "recipes=llama3/70b_finetune",
    "cluster=slurm",
    "instance_type=g5.xlarge",
    "recipes.trainer.num_nodes=1",
)
ANY_MODEL = ("recipes=generic/finetune", "cluster=slurm", "instance_type=g5.xlarge")
SEVEN_B = json.dumps(catalogue.models_of("llama")["7b"]["architecture"])


def job(launcher, *overrides):
    return launcher.plan(*overrides).jobs[-1]


def offered(message):
    return [line.split() for line in re.findall(r"^ {6}(\S.*?) +#", message, re.MULTILINE)]


@pytest.mark.parametrize(
    "launch",
    [
        TOO_BIG,
        ("recipes=llama3/8b_finetune", "cluster=slurm", "recipes.model.max_context_width=131072"),
        (
            *("recipes=mixtral/8x7b_finetune", "cluster=slurm", "recipes.model.shard_degree=8"),
            "recipes.model.expert_model_parallel_degree=8",
        ),
        ("recipes=llama3/8b_finetune", "cluster=slurm", "instance_type=g5.12xlarge"),
        ("recipes=llama3/8b_lora", "cluster=slurm", "recipes.model.train_batch_size=32"),
        ("recipes=qwen3/32b_grpo", "cluster=slurm", "instance_type=a100x8"),
        ("recipes=llama/13b_dpo", "cluster=slurm", "recipes.model.strategy=zero1", "instance_type=a100x8"),
    ],
)
def test_an_overflow_is_refused_with_lines_that_fit_when_pasted(launcher, launch):
    message = launcher.refused(*launch)
    assert re.search(r"needs about [\d,.]+ GiB of memory a GPU, and each has [\d.]+ GiB", message)
    assert len(offered(message)) >= 2
    for line in offered(message):
        assert job(launcher, *launch, *line).warnings == ()


def test_the_refusal_can_be_overridden_and_still_warns(launcher):
    assert "skip_checks=memory" in launcher.refused(*TOO_BIG)
    assert "will probably run out" in job(launcher, *TOO_BIG, "skip_checks=memory").warnings[0]


@pytest.mark.slow
def test_a_near_miss_only_warns(launcher):
    launch = ("recipes=llama3/8b_lora", "cluster=slurm", "instance.device_memory_gib=21")
    assert (
        "warning: training may run out of memory"
        in launcher.cli(*launch, "recipes.trainer.chunked_loss=false", "dry_run=true").stderr
    )


def test_a_cpu_at_most_warns(launcher):
    huge = ("recipes.model.architecture.hidden_size=262144", "recipes.trainer.accelerator=cpu")
    assert "run out of memory" in job(launcher, "cluster=slurm", "instance_type=g5.xlarge", *huge).warnings[0]


def test_the_plan_shows_memory_tokens_and_checkpoint_size(launcher):
    note = job(launcher, "recipes=llama/7b_finetune", "cluster=slurm").notes[0]
    assert re.match(
        r"6.74B parameters, up to 32,768 tokens a step, 75.3 GiB a checkpoint.* of 40.0 GiB a GPU", note
    )


def test_any_models_config_is_read_from_its_folder_or_the_hubs_cache(launcher, monkeypatch):
    folder = launcher.write("model/config.json", "\ufeff" + SEVEN_B).parent
    launcher.write("hub/models--someone--model/refs/main", "abc")
    launcher.write("hub/models--someone--model/snapshots/abc/config.json", SEVEN_B)
    monkeypatch.setenv("HF_HUB_CACHE", str(launcher.folder / "hub"))
    for name in (folder, "someone/model", "Qwen/Qwen2.5-7B-Instruct"):
        assert "does not fit" in launcher.refused(*ANY_MODEL, f"recipes.model.hf_model_name_or_path={name}")


@pytest.mark.parametrize("config", ['{"model_type": "mamba"}', '{"model_type": "llama"}', "[1]", "{", None])
def test_an_unknown_architecture_says_that_it_was_not_checked(launcher, config):
    launcher.write("model/config.json" if config else "model/other", config or "")
    launch = (*ANY_MODEL, f"recipes.model.hf_model_name_or_path={launcher.folder / 'model'}")
    assert "Memory was not checked" in job(launcher, *launch).notes[0]
    assert "needs the model's size" in launcher.refused(*launch, "recipes.trainer.num_nodes=auto")


def test_an_unseen_model_under_a_recipe_that_would_not_fit_warns(launcher):
    unseen = job(launcher, *TOO_BIG, "recipes.model.hf_model_name_or_path=/only/on/the/nodes")
    assert "if its model is the recipe's size" in unseen.warnings[0]


@pytest.mark.slow
def test_a_later_stage_is_sized_by_the_model_before_it_with_its_further_models(launcher):
    launch = ("recipes=llama/7b_finetune", "cluster=slurm", "stages=[training,rlhf_rm,rlhf_ppo]")
    launch += (
        "rlhf_rm=tiny/default",
        "rlhf_ppo=tiny/default",
        "rlhf_ppo.ppo.rollout_size=null",
        "skip_checks=memory",
        "--json",
    )
    _, reward, ppo = json.loads(launcher.cli("fit", *launch).stdout)["stages"]
    assert reward["parameters"] == ppo["parameters"] == 6_738_415_616
    # The critic with its optimiser, the reference, and the reward model.
    assert ppo["breakdown"]["further_models"] > (12 + 2 + 1.9) * ppo["parameters"]


@pytest.mark.parametrize(
    ("instance", "nodes"), [("p6-b200.48xlarge", 1), ("p5en.48xlarge", 2), ("p4d.24xlarge", 8)]
)
def test_auto_picks_the_fewest_nodes_and_keeps_the_recipes_batch(launcher, instance, nodes):
    launch = ("recipes=llama3/70b_finetune", "cluster=slurm", f"instance_type={instance}")
    picked = job(launcher, *launch, "recipes.trainer.num_nodes=auto")
    model, trainer = picked.config["model"], picked.config["trainer"]
    assert (picked.nodes, trainer["num_nodes"], picked.warnings) == (nodes, nodes, ())
    assert model["tokens_per_step"] == 64 * 2048
    picked = job(launcher, *launch, "recipes.trainer.num_nodes=auto", "recipes.model.tokens_per_step=null")
    model, trainer = picked.config["model"], picked.config["trainer"]
    assert (
        model["global_batch_size"]
        == nodes * 8 * model["train_batch_size"] * trainer["accumulate_grad_batches"]
        == 64
    )


def test_auto_shards_when_it_must_and_a_saved_config_chooses_the_same(launcher):
    launch = ("recipes=qwen3/32b_lora", "cluster=slurm", "instance_type=a100x8", "recipes.model.strategy=ddp")
    run = launcher.dry_run(*launch, "recipes.model.global_batch_size=48", "recipes.trainer.num_nodes=auto")
    text = (run / "training/config.yaml").read_text()
    model = yaml.safe_load(text)["model"]
    assert (model["strategy"], model["global_batch_size"]) == ("fsdp", 48)
    assert (launcher.dry_run(config_path=run) / "training/config.yaml").read_text() == text


def test_auto_does_not_change_a_batch_that_was_asked_for(launcher):
    launch = (*TOO_BIG[:2], "recipes.model.global_batch_size=8", "recipes.trainer.num_nodes=auto")
    assert "finds no number of p5.48xlarge nodes" in launcher.refused(*launch)


def test_fit_reports_an_overflow_without_refusing_or_writing(launcher):
    report = json.loads(launcher.cli("fit", TOO_BIG[0], *TOO_BIG[2:], "--json").stdout)
    assert (report["parameters"], report["fits"]) == (70_553_706_496, False)
    assert report["bytes_per_device"] == sum(report["breakdown"].values()) > 16 * report["parameters"]
    assert "p5.48xlarge" in [option["instance_type"] for option in report["suggestions"]]
    shown = launcher.cli("fit", "recipes=llama/7b_finetune").stdout
    assert all(words in shown for words in ("p4d.24xlarge: fits", "optimiser", "smallest settings"))
    assert not launcher.results.exists()


def test_another_trainers_recipe_at_most_warns(launcher):
    sizes = catalogue.models_of("llama3")["70b"]["architecture"]
    recipe = {"run": {"name": "theirs", "model_type": "hf"}, "trainer": {"num_nodes": 1}, "model": sizes}
    launcher.write("mine/recipes/fine-tuning/llama/big.yaml", yaml.safe_dump(recipe))
    launch = ("recipes=fine-tuning/llama/big", *TOO_BIG[1:3])
    (theirs,) = launcher.plan(*launch, config_dirs=(launcher.folder / "mine",)).jobs
    assert "run out of memory" in theirs.warnings[0]


def test_a_fully_tuned_model_is_evaluated_in_four_bytes_and_too_wide_a_window_warns(launcher):
    launch = ("recipes=llama3/8b_finetune", "stages=[training,evaluation]", "cluster=slurm")
    launch += ("evaluation.run.instance_type=g6e.xlarge",)
    report = json.loads(launcher.cli("fit", *launch, "--json").stdout)
    assert report["stage"] == "training"
    assert report["stages"][1]["breakdown"]["weights"] == 4 * 8_030_261_248
    (warning,) = launcher.plan(*launch, "evaluation.max_context_width=32768").jobs[1].warnings
    assert "Lower evaluation.batch_size or evaluation.max_context_width" in warning


@pytest.mark.parametrize(
    ("recipe", "change", "words"),
    [
        ("qwen3.5/9b_lora", "peft.target_modules=[qkv]", "no linear layer is named qkv"),
        ("nemotron/9b_lora", "peft.target_modules=[out_proj]", "PEFT cannot adapt this model's out_proj"),
        (
            "gemma3/4b_lora",
            "config_overrides.text_config.hiden_size=8",
            "text_config.hiden_size: the config has no",
        ),
        ("gemma4/e4b_lora", "config_overrides.num_hidden_layers=420", "does not fit"),
        ("qwen3.5/9b_finetune", "context_parallel_degree=2", "has recurrent layers"),
        ("gemma4/31b_finetune", "context_parallel_degree=2", "needs plain attention"),
        ("gemma4/31b_finetune", "expert_model_parallel_degree=2", "has no experts"),
    ],
)
def test_composite_and_hybrid_models_are_checked_at_launch(launcher, recipe, change, words):
    assert words in launcher.refused(f"recipes={recipe}", "cluster=slurm", f"recipes.model.{change}")


def test_pre_training_leaves_the_towers_out(launcher):
    notes = [
        job(launcher, f"recipes=gemma3/4b_{how}", "cluster=slurm").notes[0]
        for how in ("finetune", "pretrain")
    ]
    assert [note.split()[0] for note in notes] == ["4.3B", "3.88B"]


@pytest.mark.parametrize(("method", "is_refused"), [("fp8", True), ("awq", False)])
def test_weights_that_are_widened_as_they_load_count_in_full(launcher, method, is_refused):
    config = json.loads(SEVEN_B) | {"quantization_config": {"quant_method": method}}
    folder = launcher.write("model/config.json", json.dumps(config)).parent
    launch = (*ANY_MODEL, f"recipes.model.hf_model_name_or_path={folder}", "instance_type=g5.8xlarge")
    if is_refused:
        assert "of memory a GPU" in launcher.refused(*launch)
    else:
        assert "the stored weights are quantised" in job(launcher, *launch).warnings[0]
