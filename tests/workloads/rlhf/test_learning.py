"""The four stages really learn, and lose nothing when they are interrupted."""

import json

import pytest

from tests.support.driver import metrics
from tests.support.finished_models import write_lines, write_model
from tests.support.rlhf_runs import assert_ppo_learned, fifths, run_stage, share_preferred
from tests.support.training_runs import CHECKPOINTS

pytestmark = pytest.mark.slow

LORA = {"model.peft.peft_type": "lora", "model.peft.rank": 4}
FSDP = {"model.strategy": "fsdp"}


@pytest.fixture(scope="module")
def pipeline(shared_launcher):
    return shared_launcher.launch("pipeline=tiny_rlhf", "instance_type=cpu")


@pytest.fixture
def run(launcher, pipeline):
    """Runs a stage on the pipeline's pre-trained model and reward model."""

    def run(stage, settings, model=pipeline / "training/output", **options):
        if stage == "rlhf_ppo":
            settings = {"ppo.reward_model.hf_model_name_or_path": pipeline / "rlhf_rm/output", **settings}
        return run_stage(launcher, stage, model, settings, **options)

    return run


def results(stage_folder):
    return json.loads((stage_folder / "output/results.json").read_text())


def test_the_pipeline_learns_a_preference_from_pairs_and_ppo_follows_it(pipeline):
    accuracies = [line["eval_accuracy"] for line in metrics(pipeline / "rlhf_rm") if "eval_accuracy" in line]
    assert accuracies[0] < 0.7
    assert results(pipeline / "rlhf_rm")["metrics"]["accuracy"] == accuracies[-1] > 0.9
    assert_ppo_learned(pipeline / "rlhf_ppo")
    before, after = (share_preferred(pipeline / stage / "output") for stage in ("training", "rlhf_ppo"))
    print(f"preferred completions: {before:.2f} -> {after:.2f}; accuracy {accuracies[-1]:.3f}")
    assert after > before + 0.4
    evaluation = results(pipeline / "evaluation")
    assert evaluation["model"] == str(pipeline / "rlhf_ppo/output")
    assert evaluation["base"]["model"] == str(pipeline / "training/output")


@pytest.mark.campaign
@pytest.mark.parametrize("seed", [1, 2])
def test_ppo_learns_with_other_seeds(run, seed):
    assert_ppo_learned(run("rlhf_ppo", {"model.seed": seed}).folder)


def test_dpo_raises_its_margin(run):
    trained = run("dpo", {})
    assert trained.figures("eval_margin")[0] == pytest.approx(0, abs=1e-4)
    assert trained.figures("eval_margin")[-1] > 0.3
    assert trained.figures("eval_accuracy")[-1] > 0.75


def test_grpo_raises_its_reward(run):
    trained = run("grpo", {})
    first, last = fifths(trained.folder, "reward")
    print(f"reward {first:.2f} -> {last:.2f}")
    assert last > first + 0.3
    assert 0 < fifths(trained.folder, "kl")[1] < 2


@pytest.mark.parametrize(
    ("stage", "settings"),
    [
        ("rlhf_ppo", {"ppo.rollout_size": 16}),
        ("rlhf_ppo", {"ppo.rollout_size": 16, "model.activation_checkpointing": True, **FSDP, **LORA}),
        ("grpo", {"grpo.num_generations": 16, "grpo.pattern": "the", **FSDP}),
        ("grpo", {"grpo.num_generations": 16, "grpo.pattern": "the", **FSDP, **LORA}),
        ("dpo", {**FSDP, **LORA}),
        ("rlhf_rm", FSDP),
    ],
    ids=["ppo", "ppo-fsdp-lora", "grpo-fsdp", "grpo-fsdp-lora", "dpo-fsdp-lora", "rm-fsdp"],
)
def test_two_ranks_pause_at_one_step_and_resume_to_the_same_bits(run, stage, settings):
    settings = settings | {
        "trainer.devices": 2,
        "trainer.max_steps": 3,
        "trainer.deterministic": True,
        "trainer.accumulate_grad_batches": 2,
        "trainer.limit_val_batches": 1,
        "model.train_batch_size": 4,
        "model.optim.sched.name": "linear",
        "model.optim.sched.warmup_steps": 0,
        f"{CHECKPOINTS}.save_last": False,
    }
    whole = run(stage, settings, name="whole")
    paused = run(stage, settings, warn_at=1)
    assert (paused.paused, paused.checkpoints) == (True, ["checkpoint-1"])
    assert not list(paused.output.glob("*.safetensors"))
    (tokens,) = paused.folder.glob("tokens/*/train.arrow")
    written = tokens.stat().st_mtime_ns
    resumed = run(stage, settings)
    assert [file.stat().st_mtime_ns for file in resumed.folder.glob("tokens/*/train.arrow")] == [written]
    assert "after step 1" in resumed.log
    assert not resumed.paused
    assert all(norm > 0 for norm in whole.figures("grad_norm"))
    assert {k: v.tolist() for k, v in resumed.weights().items()} == {
        k: v.tolist() for k, v in whole.weights().items()
    }


@pytest.mark.parametrize(("stage", "strategy"), [("rlhf_rm", "zero3"), ("dpo", "zero3"), ("grpo", "zero2")])
def test_zero_gives_the_figures_of_ddp(run, stage, strategy):
    settings = {
        "trainer.devices": 2,
        "trainer.max_steps": 2,
        "trainer.limit_val_batches": 1,
        "model.train_batch_size": 8,
        "model.optim.sched.warmup_steps": 0,
        **({"grpo.pattern": "the"} if stage == "grpo" else {}),
    }
    ddp, zero = (run(stage, settings | {"model.strategy": name}, name=name) for name in ("ddp", strategy))
    assert zero.ranks["strategy"] == strategy
    figure = "reward" if stage == "grpo" else "loss"
    # Under ZeRO-3 a new head is drawn otherwise, so a reward model starts elsewhere.
    assert zero.figures(figure) == pytest.approx(
        ddp.figures(figure), abs=0.15 if stage == "rlhf_rm" else 0.01
    )


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("gpt2", {"n_embd": 16, "n_layer": 1, "n_head": 2}),
        ("bloom", {"hidden_size": 16, "n_layer": 1, "n_head": 2}),
        (
            "opt",
            {
                "hidden_size": 16,
                "word_embed_proj_dim": 8,
                "ffn_dim": 16,
                "num_attention_heads": 2,
                "num_hidden_layers": 1,
            },
        ),
    ],
)
def test_ppo_trains_other_families_and_their_dropout_changes_no_probability(
    launcher, run, pipeline, family, sizes
):
    import transformers

    folder = launcher.folder / family
    config = transformers.AutoConfig.for_model(
        family, vocab_size=1024, bos_token_id=2, eos_token_id=1, **sizes
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(pipeline / "training/output").save_pretrained(folder)
    once = {"ppo.episodes": 32, "ppo.rollout_size": 16, "ppo.epochs": 1, "ppo.clip_range": 0.001}
    trained = run(
        "rlhf_ppo", {**once, "ppo.critic_from": "policy", **(LORA if family == "gpt2" else {})}, folder
    )
    assert trained.figures("clipped") == [0, 0]
    assert abs(trained.figures("kl")[0]) < 1e-4 < abs(trained.figures("kl")[1])
    assert trained.weights()


def test_a_sharded_critic_starts_from_a_reward_model_with_experts(launcher, run, pipeline):
    import transformers

    folder, sizes = (
        launcher.folder / "mixtral",
        {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1},
    )
    config = transformers.MixtralConfig(
        vocab_size=1024, num_attention_heads=2, num_key_value_heads=2, **sizes
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(pipeline / "training/output").save_pretrained(folder)
    reward_model = run("rlhf_rm", {"trainer.max_steps": 2, "trainer.limit_val_batches": 1}, folder, name="rm")
    settings = {
        "ppo.reward_model.hf_model_name_or_path": reward_model.output,
        "ppo.critic_from": "reward_model",
    }
    settings |= {
        "ppo.episodes": 32,
        "ppo.rollout_size": 16,
        "model.train_batch_size": 8,
        "trainer.devices": 2,
    }

    assert run("rlhf_ppo", settings | FSDP).weights()


def test_grpo_sums_an_adapted_reward_model_a_rule_and_the_users_function_on_chats(launcher, run):
    brief = {"trainer.max_steps": 2, "trainer.limit_val_batches": 1, **LORA}
    reward_model = run("rlhf_rm", brief | {"rm.apply_chat_template": True}, name="rm")
    code = "def levels(prompts, completions, level, **_):\n    return [float(x) for x in level]\n"
    launcher.write("stage/code/mine.py", code)
    rows = "".join(f"What is {n} and {n}?;{2 * n};7\r\n" for n in range(20))
    prompts = launcher.write("sums.csv", "\ufeffPrompt;Answer;Level\r\n" + rows + "x" * 9000 + ";1;7\r\n")
    settings = {
        "model.data.train_dir": prompts,
        "grpo.apply_chat_template": True,
        "grpo.rewards": "[model,number,function]",
        "grpo.reward_weights": "[1,1,2]",
        "grpo.function": f"{launcher.write('mine.py', code)}:levels",
        "grpo.reward_model.hf_model_name_or_path": reward_model.output,
    }
    trained = run("grpo", brief | settings)
    parts = (trained.figures(f"rewards/{name}/mean")[0] for name in ("model", "number"))
    assert trained.figures("reward")[0] == pytest.approx(sum(parts) + 2 * 7, abs=1e-4)
    assert "1 dropped (too long" in trained.log
    assert [path.name for path in trained.output.rglob("*.safetensors")] == ["adapter_model.safetensors"]


def test_dpo_saves_its_adapter_alone(run):
    trained = run("dpo", {"trainer.max_steps": 3, "trainer.limit_val_batches": 1, **LORA})
    assert trained.figures("eval_margin")[0] == pytest.approx(0, abs=1e-4)
    assert trained.figures("eval_margin")[-1] != pytest.approx(0, abs=1e-4)
    assert [path.name for path in trained.output.rglob("adapter_config.json")] == ["adapter_config.json"]


def test_a_language_model_is_refused_as_a_reward_model(run, pipeline):
    wrong = {"ppo.reward_model.hf_model_name_or_path": pipeline / "training/output"}
    assert "is not a reward model" in run("rlhf_ppo", wrong, fails=True).log


def test_an_adapted_reward_models_head_learns_in_fp32_beside_a_bf16_body(run):
    brief = {"trainer.max_steps": 2, "trainer.limit_val_batches": 1, "trainer.precision": "bf16"}
    weights = run("rlhf_rm", brief | LORA).weights()
    assert [str(value.dtype) for name, value in weights.items() if "score" in name] == ["torch.float32"]


def test_grpo_can_keep_the_order_of_the_file(launcher):
    seen = launcher.folder / "seen"
    code = (
        f"def mine(prompts, **columns):\n    open({str(seen)!r}, 'a').write(prompts[0])\n    return [0, 1]\n"
    )
    write_lines(data := launcher.folder / "prompts.jsonl", [{"prompt": letter} for letter in "abcde"])
    settings = {
        "model.data.train_dir": data,
        "model.data.val_share": 0,
        "trainer.max_steps": 7,
        "trainer.devices": 1,
        "model.train_batch_size": 2,
        "grpo.num_generations": 2,
        "trainer.args.shuffle_dataset": "false",
        "grpo.rewards": "[function]",
        "grpo.function": f"{launcher.write('stage/code/mine.py', code)}:mine",
        "model.max_context_width": 32,
        "grpo.max_new_tokens": 4,
    }
    run_stage(launcher, "grpo", write_model(launcher.folder / "model"), settings)
    assert seen.read_text() == "abcdeab"
