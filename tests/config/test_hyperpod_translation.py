"""`recipes.external_trainer=null`: LLMFT and verl recipes in our own trainer."""

import json
from functools import partial

import pytest
import yaml

from launcher.config.hyperpod.translation.rewards import built_in
from launcher.settings.dotted import get
from launcher.workloads.stage_run import WorkloadError
from tests.support import hyperpod_two
from tests.support.hyperpod_two import CONFIG, command_line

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
    warnings = " ".join(json.loads((run / "run.json").read_text())["stages"][0]["warnings"])
    for words in ("ray_cluster", "critic", "actor_rollout_ref.rollout.{name, gpu_memory_utilization}"):
        assert words in warnings
    assert "data.shuffle = false is not followed" in warnings
    assert "take 2 updates on one rollout" in warnings
    assert "kl_loss_coef" not in warnings
    assert (run / "training/code/built_in.py").is_file()
    again = yaml.safe_load((launcher.dry_run(config_path=run) / "training/config.yaml").read_text())
    assert (again["model"], again["trainer"]) == (config["model"], config["trainer"])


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
        ("verl_grpo", f"{CONFIG}.algorithm.adv_estimator=gae", "would change what is learned. Use grpo"),
        ("verl_grpo", f"{ACTOR}.kl_loss_type=mse", "would change what is learned. Use low_var_kl or k3"),
        ("verl_grpo", f"{ACTOR}.strategy=megatron", "is for Megatron"),
        ("verl_grpo", f"+{ACTOR}.new_loss=0.5", "new_loss = 0.5: is unknown here"),
        ("verl_grpo", f"+{CONFIG}.reward_model.reward_kwargs.reward_fn_name=llmj", "judge on Amazon Bedrock"),
        ("verl_grpo", f"{CONFIG}.custom_reward_function.name=prime_code", "only AWS's image has"),
        ("verl_grpo", f"{CONFIG}.data.max_response_length=99", "samples up to rollout.response_length = 8"),
        ("verl_grpo", f"{CONFIG}.data.train_batch_size=many", "must be a number"),
        ("verl_sft", f"{CONFIG}.data.truncation=left", "Use right or error"),
        ("llmft_dpo", f"{CONFIG}.model_config.peft_config.lora_dropout=0.1", "without dropout"),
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


def test_the_reward_of_gsm8k_wants_the_last_marked_number():
    texts = ["so #### 1,200", "#### 7\n#### 1200", "1200", "#### 1200.0", "#### 1200" + " " * 300]
    assert [built_in.by_data_source("openai/gsm8k", text, "1200") for text in texts] == [1, 1, 0, 0, 0]
    with pytest.raises(WorkloadError, match="data_source 'taco'"):
        built_in.by_data_source("taco", "", "")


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


def parquet(launcher, source):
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


@pytest.mark.campaign
def test_a_data_source_without_a_reward_ends_the_job(launcher, theirs):
    result = trained(launcher, theirs, "verl_grpo", parquet(launcher, "taco"), fails=True)
    assert "the data has the data_source 'taco'" in result.log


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
