"""`recipes.external_trainer=null`: LLMFT and verl recipes in our own trainer."""

import json
import math
import re
from functools import partial

import pytest
import yaml

from launcher.planning import preflight
from launcher.runs.run import Run
from launcher.settings.dotted import get
from tests.support import hyperpod_two
from tests.support.hyperpod_two import CONFIG, command_line
from validations.errors import UsageError

OURS = "recipes.external_trainer=null"
ACTOR, ARGS = f"{CONFIG}.actor_rollout_ref.actor", f"{CONFIG}.training_args"
TEMPLATE = (
    "{% for turn in messages %}{{ turn.role[0] }}: {{ turn.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


@pytest.fixture
def theirs(launcher):
    return {"config_path": hyperpod_two.collection(launcher)}


def translated(launcher, theirs, name, *overrides):
    run = launcher.dry_run(*command_line(name, output="/fsx/out"), OURS, *overrides, **theirs)
    return yaml.safe_load((run / "training/config.yaml").read_text()), run


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (
            "llmft_dpo",
            {
                "model.hf_model_name_or_path": "/fsx/model",
                "model.data.columns": {"prompt": "ask", "chosen": "good", "rejected": "bad"},
                "model.data.val_share": 0.25,
                "model.global_batch_size": 16,
                "model.optim.betas": [0.9, 0.95],
                "model.optim.sched.warmup_steps": 0.1,
                "model.peft.rank": 4,
                "model.peft.alpha": 16,
                "model.peft.dropout": 0.05,
                "model.max_context_width": 24 + 16,
                "dpo.max_prompt_tokens": 24,
                "model.shard_degree": 8,
                "trainer.gradient_clip_val": 0.5,
                "trainer.max_epochs": 5,
                "dpo.beta": 0.5,
                "exp_manager.exp_dir": "/fsx/out",
            },
        ),
        (
            "verl_grpo",
            {
                "run.name": "from-the-top",
                "model.global_batch_size": 4 * 4,
                "model.train_batch_size": 2,
                "model.max_context_width": 48 + 8,
                "model.peft.peft_type": None,
                "exp_manager.checkpoint_callback_params.every_n_train_steps": 20 * 8 // 4,
                "grpo.num_generations": 4,
                "grpo.kl_coef": 0.001,
                "grpo.top_k": 0,
                "grpo.max_new_tokens": 8,
                "grpo.updates_per_rollout": 8 // 4,
                "grpo.importance_cap": None,
                "grpo.clip_range": 0.2,
                "trainer.args.epsilon_high": 0.28,
                "trainer.args.delta": 10,
                "trainer.args.shuffle_dataset": False,
                "trainer.args.use_bias_correction_kl": False,
            },
        ),
        (
            "verl_sft",
            {
                "model.data.columns": {"messages": "turns"},
                "model.optim.sched": {"name": "cosine", "warmup_steps": 10, "min_lr": 2e-5},
                "model.peft.args": {"target_modules": ".*(q|v)_proj"},
                "model.seed": 3,
                "model.train_batch_size": 4,
            },
        ),
    ],
)
def test_their_keys_arrive_under_ours(launcher, theirs, name, expected):
    config, _ = translated(launcher, theirs, name)
    assert {key: get(config, key) for key in expected} == expected


@pytest.mark.slow
def test_the_plan_lists_what_has_no_counterpart_and_the_saved_config_is_ours(launcher, theirs):
    config, run = translated(launcher, theirs, "verl_grpo")
    typed = "recipes.training_config.actor_rollout_ref.rollout.gpu_memory_utilization=0.3"
    (job,) = launcher.plan(*command_line("verl_grpo", output="/fsx/out"), OURS, typed, **theirs).jobs
    (notes,) = (note for note in job.notes if "is translated" in note)
    warnings = json.loads(
        (launcher.dry_run(*command_line("verl_grpo"), OURS, typed, **theirs) / "run.json").read_text()
    )
    assert "does not read actor_rollout_ref.rollout.gpu_memory_utilization" in str(
        warnings["stages"][0]["warnings"]
    )
    for words in (
        "ray_cluster",
        "critic",
        "actor_rollout_ref.rollout.{name, gpu_memory_utilization, calculate_log_probs}",
    ):
        assert words in notes
    assert "data.max_response_length" in notes
    assert not any(key in notes for key in ("kl_loss_coef", "shuffle", "clip_ratio_high"))
    assert (run / "training/code/built_in.py").is_file()
    again = yaml.safe_load((launcher.dry_run(config_path=run) / "training/config.yaml").read_text())
    assert (again["model"], again["trainer"]) == (config["model"], config["trainer"])
    assert again["grpo"] == config["grpo"] | {"function": f"{run}/training/code/built_in.py:by_data_source"}


@pytest.mark.slow
def test_our_keys_win_and_stand_in_for_what_cannot_be_translated(launcher, theirs):
    judge = f"+{CONFIG}.reward_model.reward_kwargs.reward_fn_name=llmj"
    ours = "recipes.grpo.rewards=[number]", "recipes.model.optim.lr=1e-6", "recipes.trainer.max_steps=3"
    config, _ = translated(launcher, theirs, "verl_grpo", judge, *ours)
    keys = "grpo.rewards", "grpo.function", "model.optim.lr", "trainer.max_steps"
    assert [get(config, key) for key in keys] == [["number"], None, 1e-6, 3]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "override", "message"),
    [
        ("verl_grpo", f"{CONFIG}.algorithm.adv_estimator=gae", f"add {CONFIG}.algorithm.adv_estimator=grpo"),
        ("verl_grpo", f"{ACTOR}.kl_loss_type=mse", "kl_loss_type=low_var_kl or k3"),
        ("verl_grpo", f"{ACTOR}.strategy=megatron", "is for Megatron"),
        ("verl_grpo", f"+{ACTOR}.new_loss=0.5", "new_loss = 0.5: is unknown here"),
        ("verl_grpo", f"+{CONFIG}.reward_model.reward_kwargs.reward_fn_name=llmj", "judge on Amazon Bedrock"),
        ("verl_grpo", f"{CONFIG}.custom_reward_function.name=prime_code", "only AWS's image has"),
        ("verl_grpo", f"{ACTOR}.clip_ratio=0.1", "verl goes by actor_rollout_ref.actor.clip_ratio_low = 0.2"),
        ("verl_grpo", f"{ACTOR}.ppo_mini_batch_size=3", "must divide data.train_batch_size = 8"),
        ("verl_grpo", f"{CONFIG}.data.train_files=[/a.parquet,/b.parquet]", "Join the files"),
        ("verl_grpo", f"{CONFIG}.data.train_batch_size=many", "must be a number"),
        ("verl_sft", f"{CONFIG}.data.truncation=left", "truncation=right or error"),
        ("llmft_sft", f"{CONFIG}.datasets.preprocessor_cfgs.0.type=Mine", "would change the data"),
        ("llmft_sft", f"{CONFIG}.model_config.chat_template_key=x", "recipes.model.data.chat_template"),
        ("llmft_sft", f"{ARGS}.learning_rate=-1", f"{ARGS}.learning_rate = -1: must be greater than 0"),
        ("llmft_sft", "git.entry_module=my.own", "is for a recipe written for another trainer"),
        ("llmft_sft", "container=a.example.com/hyperpod-recipes:llmft", "Add container=null"),
    ],
)
def test_what_would_change_the_result_is_refused_under_their_key(launcher, theirs, name, override, message):
    assert message in launcher.refused(*command_line(name), OURS, override, **theirs)


def test_a_recipe_of_version_one_has_no_translation(launcher, theirs):
    assert "only LLMFT and verl recipes" in launcher.refused(OURS, **theirs)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("override", "key", "value"),
    [
        (f"{CONFIG}.data.max_response_length=99", "grpo.max_new_tokens", 99),
        (f"{CONFIG}.algorithm.rollout_correction.rollout_is=sequence", "grpo.importance_cap", 3),
        (f"{CONFIG}.trainer.total_training_steps=5", "trainer.max_steps", 5 * 2),
        (f"{ACTOR}.optim.weight_decay=0.1", "model.optim.weight_decay", 0.1),
        (f"{ACTOR}.optim.lr_warmup_steps=3", "model.optim.sched.warmup_steps", 3 * 2),
        (f"{ACTOR}.optim.warmup_style=cosine", "model.optim.sched.name", "cosine"),
        (f"{ACTOR}.clip_ratio_c=1.1", "trainer.args.delta", 1.28),
        (f"+{CONFIG}.actor_rollout_ref.model.lora_dropout=0.1", "model.peft.dropout", 0),
    ],
)
def test_the_cure_for_a_key_that_cannot_be_followed_can_be_pasted(launcher, theirs, override, key, value):
    refusal = launcher.refused(*command_line("verl_grpo"), OURS, override, **theirs)
    (cure,) = re.findall(r"[Aa]dd (recipes\S+=\S*\w)", refusal)
    config, _ = translated(launcher, theirs, "verl_grpo", override, cure)
    assert get(config, key) == value


@pytest.mark.slow
@pytest.mark.parametrize(
    "change", [f"{ACTOR}.optim.lr=1e-6", f"{CONFIG}.actor_rollout_ref.model.lora_rank=4"]
)
def test_a_decay_that_would_move_no_bias_or_norm_is_carried_over(launcher, theirs, change):
    config, _ = translated(launcher, theirs, "verl_grpo", f"{ACTOR}.optim.weight_decay=0.01", change)
    assert get(config, "model.optim.weight_decay") == 0.01


def trained(launcher, theirs, name, data, *overrides, **options):
    """Trains a random one-layer Llama from the run folder that the command line writes for this machine."""
    from launcher.workloads.rlhf.__main__ import main
    from tests.support import finished_models, training_runs

    model = finished_models.write_model(launcher.folder / "model", initializer_range=0.1)
    (model / "chat_template.jinja").write_text(TEMPLATE)
    words = command_line(name, model, data)
    stage = launcher.dry_run(*words, OURS, "cluster=local", *overrides, **theirs) / "training"
    method = name.partition("_")[2]
    workload = training_runs._training if method == "sft" else partial(main, method)
    return training_runs.attempt(
        stage, yaml.safe_load((stage / "config.yaml").read_text()), workload, **options
    )


def lines(launcher, records):
    return launcher.write("train.jsonl", "".join(json.dumps(record) + "\n" for record in records))


@pytest.mark.slow
def test_llmft_sft_learns(launcher, theirs):
    chats = ([("user", f"otter {number}?"), ("assistant", "it eats fish")] for number in range(64))
    data = lines(launcher, ({"messages": [{"role": r, "content": c} for r, c in chat]} for chat in chats))
    first, *_, last = trained(launcher, theirs, "llmft_sft", data).figures("eval_loss")
    print(f"held-out loss {first:.2f} -> {last:.2f}")
    assert last < first / 2


@pytest.mark.slow
def test_llmft_dpo_learns(launcher, theirs):
    data = lines(launcher, ({"ask": f"otter {n}?", "good": "it swims", "bad": "it flies"} for n in range(64)))
    result = trained(launcher, theirs, "llmft_dpo", data)
    first, *_, last = result.figures("eval_loss")
    print(f"held-out loss {first:.2f} -> {last:.2f}")
    assert last < first / 2
    assert result.figures("eval_accuracy")[-1] == 1


REWARD = """
def share(data_source, solution_str, ground_truth, extra_info=None):
    assert data_source == "otters" and extra_info["question"]
    return {"score": sum(letter in ground_truth for letter in solution_str) / 8, "other": 0}
"""


def parquet(launcher, source, last_source=None):
    import pyarrow.parquet

    rows = [
        {
            "data_source": source,
            "prompt": [{"role": "user", "content": f"count {number}"}],
            "ability": "math",
            "reward_model": {"style": "rule", "ground_truth": "0123456789"},
            "extra_info": {"index": number, "question": "a few words that no model sees"},
        }
        for number in range(48)
    ]
    rows[-1]["data_source"] = last_source or source
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file := launcher.folder / "train.parquet")
    return file


@pytest.mark.slow
def test_verl_grpo_learns_from_its_parquet_and_its_reward_function(launcher, theirs):
    from tests.support.rlhf_runs import fifths

    reward = f"{CONFIG}.custom_reward_function"
    function = f"{reward}.path={launcher.write('code/score.py', REWARD)}", f"{reward}.name=share"
    result = trained(launcher, theirs, "verl_grpo", parquet(launcher, "otters"), *function)
    first, last = fifths(result.folder, "reward")
    print(f"reward {first:.2f} -> {last:.2f}")
    assert last > first + 0.3


@pytest.mark.slow
@pytest.mark.parametrize("as_lines", [False, True])
def test_a_data_source_without_a_reward_is_refused_before_the_queue(launcher, theirs, as_lines):
    import pyarrow.parquet

    def submit(last_source, *overrides):
        data = parquet(launcher, "openai/gsm8k", last_source)
        if as_lines:
            data = lines(launcher, pyarrow.parquet.read_table(data).to_pylist())
        words = *command_line("verl_grpo", "otters/tiny", data), OURS, "skip_checks=python"
        return preflight.before_submit([Run.open(launcher.dry_run(*words, *overrides, **theirs))])

    with pytest.raises(UsageError, match=r"(?s)data_source 'taco'.*recipes.grpo.function=FILE.py:NAME"):
        submit("taco")
    assert submit("aime24") == submit("taco", "recipes.grpo.rewards=[exact_match]") == []


@pytest.mark.slow
def test_llmft_dpo_refuses_a_pair_that_llmft_would_cut(launcher, theirs):
    pairs = (
        {"ask": f"otter {n}?", "good": "it swims" + " far" * (n % 2) * 7, "bad": "no"} for n in range(32)
    )
    limits = "recipes.dpo.max_completion_tokens=8", "recipes.model.max_context_width=64"
    result = trained(launcher, theirs, "llmft_dpo", lines(launcher, pairs), *limits, fails=True)
    assert "dpo.max_completion_tokens = 8: the data has a completion of" in result.log


@pytest.mark.slow
def test_llmft_dpo_trains_with_its_adapters_dropout(launcher, theirs):
    data = lines(launcher, ({"ask": f"otter {n}?", "good": "it swims", "bad": "it flies"} for n in range(32)))
    key, short = f"{CONFIG}.model_config.peft_config.lora_dropout", "recipes.trainer.max_steps=3"
    without, halved = (
        trained(launcher, theirs, "llmft_dpo", data, f"{key}={rate}", short).figures("loss")
        for rate in (0, 0.5)
    )
    assert without[0] == halved[0] == pytest.approx(math.log(2), abs=1e-4)
    assert abs(without[-1] - halved[-1]) > 1e-3


@pytest.mark.campaign
def test_a_data_source_without_a_reward_ends_the_job(launcher, theirs):
    result = trained(launcher, theirs, "verl_grpo", parquet(launcher, "taco"), fails=True)
    assert "a record has the data_source 'taco'" in result.log


@pytest.mark.campaign
def test_our_own_rewards_read_the_ground_truth(launcher, theirs):
    rewards = (
        "recipes.grpo.rewards=[exact_match,pattern]",
        "recipes.grpo.pattern=e",
        "recipes.trainer.max_steps=2",
    )
    result = trained(launcher, theirs, "verl_grpo", parquet(launcher, "otters"), *rewards)
    assert result.figures("rewards/exact_match/mean") == [0, 0]


@pytest.mark.campaign
def test_verl_sft_adapts_the_layers_that_its_pattern_names(launcher, theirs):
    chats = ([("user", f"otter {number}?"), ("assistant", "it eats fish")] for number in range(64))
    data = lines(launcher, ({"turns": [{"role": r, "content": c} for r, c in chat]} for chat in chats))
    result = trained(launcher, theirs, "verl_sft", data, f"{CONFIG}.optim.lr_warmup_steps=1")
    assert {name.split(".")[-3] for name in result.weights()} == {"q_proj", "v_proj"}
    assert len(result.figures("loss")) == 3 * 64 // 32
