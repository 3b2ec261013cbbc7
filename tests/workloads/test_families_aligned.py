"""The stages beyond supervised tuning work with the current families, or refuse them before the queue."""

import pytest
import torch

from launcher.workloads import generation, models
from tests.support.families import (
    FAMILIES,
    RECORDS,
    assert_whole,
    cases,
    load_plainly,
    pairs,
    publish,
    untuned,
)
from tests.support.finished_models import tokenizer, write_lines
from tests.support.rlhf_runs import run_stage, tiny_stage

pytestmark = pytest.mark.slow

PAIRS = [{"prompt": one["prompt"], "chosen": one["completion"], "rejected": " no"} for one in RECORDS]
LORA, FSDP = {"model.peft.peft_type": "lora"}, {"model.strategy": "fsdp", "trainer.devices": 2}
WAYS = {"full": {}, "lora": LORA, "fsdp": FSDP, "ddp": {"model.strategy": "ddp", "trainer.devices": 2}}


def aligned(launcher, stage, base, way="full", **more):
    records = PAIRS if stage in ("dpo", "rlhf_rm") else [{"prompt": one["prompt"]} for one in RECORDS]
    settings = {"model.data.train_dir": write_lines(launcher.folder / f"{stage}.jsonl", records)}
    settings |= {"model.data.val_share": 0, "model.train_batch_size": 8, "model.max_context_width": 64}
    settings |= {"trainer.max_steps": 2, "trainer.log_every_n_steps": 1}
    return run_stage(launcher, stage, base, settings | WAYS[way] | more, name=stage)


@pytest.mark.parametrize("family", cases(list(FAMILIES), "nemotron_h"))
def test_padding_on_the_left_changes_no_answer(tmp_path, family):
    base = publish(tmp_path, family)
    ours, plain = models.load(base, dtype=torch.float32).model, load_plainly(base, dtype=torch.float32)
    prompts = [list(range(5, 5 + length)) for length in (2, 19, 7)]
    answers = generation.generate(ours, prompts, [], with_log_probs=True, max_new_tokens=6)
    for prompt, answer in zip(prompts, answers, strict=True):
        found = plain(input_ids=torch.tensor([prompt + answer.ids]), use_cache=False).logits
        wanted = found[0, len(prompt) - 1 : -1].log_softmax(1)[range(6), answer.ids]
        assert answer.log_probs == pytest.approx(wanted.tolist(), abs=1e-3)


@pytest.mark.parametrize(
    ("family", "way"),
    cases(
        [*pairs(FAMILIES, ["full"]), *pairs(["gemma4_shared", "llama4"], ["lora", "fsdp"])],
        ("gemma4", "full"),
    ),
)
def test_dpo_scores_answers_as_plain_transformers_does(launcher, family, way):
    base = publish(launcher.folder, family)
    trained, plain, words, total = (
        aligned(launcher, "dpo", base, way),
        load_plainly(base, dtype=torch.float32),
        tokenizer(),
        0,
    )
    for pair in PAIRS:
        start = len(words(pair["prompt"])["input_ids"])
        ids = torch.tensor([*words(pair["prompt"] + pair["chosen"])["input_ids"], words.eos_token_id])
        found = plain(input_ids=ids[None], use_cache=False).logits[0, start - 1 : -1]
        total -= torch.nn.functional.cross_entropy(found, ids[start:], reduction="sum").item()
    assert trained.figures("logps/chosen")[0] == pytest.approx(total / len(PAIRS), rel=1e-4)
    assert trained.figures("margin")[0] == pytest.approx(0, abs=1e-4)
    if way != "lora":
        assert_whole(trained.output, base)


@pytest.mark.parametrize(
    ("family", "way"), cases([*pairs(FAMILIES, ["full"]), *pairs(["qwen3_5"], ["lora", "fsdp"])])
)
def test_grpo_passes_its_checks(launcher, family, way):
    base = publish(launcher.folder, family)
    trained = aligned(launcher, "grpo", base, way, **{"grpo.pattern": "^[A-z]", "grpo.max_new_tokens": 4})
    assert max(trained.figures("grad_norm")) > 0
    if way != "lora":
        assert_whole(trained.output, base)


@pytest.mark.parametrize(
    ("family", "way"),
    cases(
        [*pairs(["gemma3", "qwen3_5"], ["ddp", "lora"]), *pairs(["deepseek_v3", "olmo3"], ["full", "lora"])]
    ),
)
def test_a_reward_model_trains_and_ppo_follows_it(launcher, family, way):
    base = publish(launcher.folder, family)
    reward = aligned(launcher, "rlhf_rm", base, way)
    ppo = {"ppo.reward_model.hf_model_name_or_path": reward.output, "ppo.max_new_tokens": 4}
    trained = aligned(launcher, "rlhf_ppo", base, way, **ppo)
    if way != "lora":
        assert untuned(reward.output).items() <= untuned(base).items()
        assert_whole(trained.output, base)


@pytest.mark.parametrize("stage", ["rlhf_rm", "rlhf_ppo"])
def test_a_family_with_no_scoring_head_is_refused_before_the_queue(launcher, stage):
    launcher.write("model/config.json", '{"model_type": "gemma4", "text_config": {}}')
    reward = {"ppo.reward_model.hf_model_name_or_path": "team/reward"} if stage == "rlhf_ppo" else {}
    refusal = launcher.refused(*tiny_stage(stage, launcher.folder / "model", reward))
    assert "no head that scores a text for gemma4 models" in refusal
