"""Preference and reinforcement training stop on a false signal, and only then."""

import json
import math
import re
from functools import partial

import pytest

from launcher.workloads.rlhf.__main__ import main
from tests.support.finished_models import write_lines, write_model, write_reward_model
from tests.support.rlhf_runs import tiny_stage
from tests.support.training_runs import attempt

pytestmark = pytest.mark.slow

LORA = {"model.peft.peft_type": "lora", "model.peft.rank": 4}
BF16 = {"trainer.precision": "bf16"}
FSDP = {"model.strategy": "fsdp", "trainer.devices": 2}
SHAPE = {"initializer_range": 0.2, "max_position_embeddings": 256}
RECORDS = [{"prompt": f"Name {n}:", "chosen": " an object", "rejected": " the loop"} for n in range(24)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write_model(folder / "llama", attention_dropout=0.1, **SHAPE)
    write_reward_model(folder / "reward", **SHAPE)
    write_lines(folder / "records.jsonl", RECORDS)
    return folder


@pytest.fixture
def run(launcher, folder):
    def run(stage, settings, model=folder / "llama", workload=main, **options):
        usual = {
            "trainer.max_steps": 1,
            "model.train_batch_size": 8,
            "model.data.train_dir": folder / "records.jsonl",
        }
        usual |= {"model.max_context_width": 48}
        if stage == "rlhf_ppo":
            usual |= {"ppo.reward_model.hf_model_name_or_path": folder / "reward", "ppo.rollout_size": 16}
            usual |= {"ppo.episodes": "null", "ppo.epochs": 1, "model.global_batch_size": 16}
        elif stage == "grpo" and "grpo.rewards" not in settings:
            usual["grpo.pattern"] = "e"
        (job,) = launcher.plan(*tiny_stage(stage, model, usual | settings), "instance_type=cpu").jobs
        return attempt(launcher.folder / "stage", job.config, partial(workload, job.command[-1]), **options)

    return run


def with_function(launcher, body, prefix=""):
    code = f"{prefix}def mine(prompts, completions, **columns):\n    return {body}\n"
    launcher.write("stage/code/mine.py", code)
    return {"grpo.rewards": "[function]", "grpo.function": f"{launcher.write('mine.py', code)}:mine"}


def with_another_reference(method):
    """The stage's workload, with a reference whose weights are a tenth larger."""
    from launcher.workloads.rlhf import policy

    load_like = policy.load_like

    def altered(*args, **kwargs):
        model = load_like(*args, **kwargs)
        for weight in model.parameters():
            weight.data = weight.data * 1.1
        return model

    policy.load_like = altered
    main(method)


@pytest.mark.parametrize("family", ["llama", "falcon", "mixtral"])
@pytest.mark.parametrize("stage", ["dpo", "grpo"])
def test_dropout_of_any_form_leaves_the_first_loss_at_ln_2_and_the_first_kl_at_0(
    run, launcher, stage, family
):
    noise = {"router_jitter_noise": 0.1} if family == "mixtral" else {}
    model = write_model(launcher.folder / family, family, attention_dropout=0.1, **noise, **SHAPE)
    trained = run(stage, {"trainer.args.router_aux_loss_coef": 0} if noise else {}, model)
    figure, identity = ("loss", math.log(2)) if stage == "dpo" else ("kl", 0)
    assert trained.figures(figure)[0] == pytest.approx(identity, abs=1e-6)
    assert json.loads((trained.output / "config.json").read_text())["attention_dropout"] == 0.1


@pytest.mark.parametrize("settings", [BF16, BF16 | LORA, BF16 | FSDP], ids=["full", "lora", "fsdp"])
@pytest.mark.parametrize("stage", ["dpo", "grpo", "rlhf_ppo"])
def test_rounding_in_bf16_stays_well_within_what_is_allowed(run, stage, settings):
    checks = re.findall(r"by (\S+) nats a token; (\S+) is allowed", run(stage, settings).log)
    print(checks)
    assert checks
    assert all(float(found) < float(allowed) / 3 for found, allowed in checks)


@pytest.mark.parametrize(
    ("stage", "settings"), [("dpo", {}), ("dpo", BF16 | FSDP), ("grpo", {}), ("rlhf_ppo", {})], ids=str
)
def test_a_reference_that_is_another_model_stops_the_run_before_any_update(run, stage, settings):
    stopped = run(stage, settings, workload=with_another_reference, fails=True)
    assert "so training would follow a false signal" in stopped.log
    assert "step 1/" not in stopped.log


def test_an_adapter_that_starts_as_a_change_is_stopped_unless_it_is_accepted(run):
    settings = LORA | {"model.peft.args.init_lora_weights": False}
    assert "raise dpo.start_tolerance" in run("dpo", settings, fails=True).log
    assert run("dpo", settings | {"dpo.start_tolerance": 100}).weights()


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ("[float(n) if n % 4 else float('-inf') for n in range(len(completions))]", "returned -inf"),
        ("[None] * len(completions)", "returned None for every completion"),
        ("1.0", "returned 1.0 for"),
    ],
    ids=["infinite", "absent", "no list"],
)
def test_a_reward_that_teaches_nothing_fails_early_and_names_the_function(run, launcher, body, said):
    settings = with_function(launcher, body) | {"trainer.max_steps": 30, "model.train_batch_size": 32}
    stopped = run("grpo", settings, fails=True)
    assert f"mine.py:mine {said}" in stopped.log
    assert "step 9/" not in stopped.log


def test_an_awaited_reward_that_applies_to_some_completions_only_is_learned_from(run, launcher):
    settings = with_function(launcher, "[None if n % 2 else n for n in range(len(completions))]", "async ")
    assert run("grpo", settings).figures("rewards/mine/mean") == [3]


@pytest.mark.parametrize("section", ["grpo", "ppo"])
def test_a_reward_model_that_overflows_is_named(run, launcher, section):
    broken = write_reward_model(launcher.folder / "broken", 3e38, **SHAPE)
    settings = {f"{section}.reward_model.hf_model_name_or_path": broken}
    stage, more = ("grpo", {"grpo.rewards": "[model]"}) if section == "grpo" else ("rlhf_ppo", {})
    log = run(stage, settings | more, fails=True).log
    assert re.search(f"the reward model {re.escape(str(broken))} returned (nan|-?inf)", log)


def test_a_reward_function_gets_text_under_a_chat_template_and_can_still_ask_for_the_message(run, launcher):
    body = "[(len(text) == len(text[0]['content'])) + n / 100 for n, text in enumerate(completions)]"
    trained = run(
        "grpo",
        with_function(launcher, body) | {"grpo.apply_chat_template": True, "model.max_context_width": 96},
    )
    assert trained.figures("reward") == pytest.approx([1.035])


def test_ppo_learns_in_a_single_step_whatever_share_the_warm_up_has(run):
    schedule = {"model.optim.sched.name": "cosine", "model.optim.sched.warmup_steps": 0.03}
    assert run("rlhf_ppo", schedule | {"model.optim.lr": 0.001}).figures("learning_rate") == [0.001]
