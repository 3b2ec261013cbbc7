"""Evaluation follows the data: pairs get accuracy and margin, and answers are scored as the model was asked them."""

import json

import pytest

from launcher.settings.evaluation import GenerationSettings, LossSettings
from tests.support.finished_models import results, run_stage, write_lines
from tests.support.rlhf_runs import run_stage as run_feedback
from tests.support.templates import byte_tokenizer, tiny_model
from tests.support.training_runs import train

pytestmark = pytest.mark.slow

PAIRS = [{"prompt": f"{n}+1?", "chosen": str(n + 1), "rejected": "x" * (n % 3 + 1)} for n in range(5, 25)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), byte_tokenizer("phi4"), initializer_range=0.3)


def chat_ids(tokenizer, *texts, **options):
    turns = [
        {"role": role, "content": text} for role, text in zip(("user", "assistant"), texts, strict=False)
    ]
    return tokenizer.apply_chat_template(turns, return_tensors="pt", **options)["input_ids"]


def scores_on_pairs(folder, source):
    from launcher.workloads.evaluation.loss import evaluate

    data = {"val_dir": write_lines(folder / "pairs.jsonl", PAIRS)}
    return results(run_stage(evaluate, LossSettings, folder / "scores", source, data=data, trained_on=[]))[
        "metrics"
    ]


def assert_ranks_as(scores, value_of):
    margins = [
        value_of(pair["prompt"], pair["chosen"]) - value_of(pair["prompt"], pair["rejected"])
        for pair in PAIRS
    ]
    assert scores["accuracy"] == sum(margin > 0 for margin in margins) / len(PAIRS)
    assert scores["margin"] == pytest.approx(sum(margins) / len(PAIRS), abs=1e-3)


def test_a_model_is_scored_on_pairs_by_the_probability_of_each_answer(tmp_path, model):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    plain = transformers.AutoModelForCausalLM.from_pretrained(model).requires_grad_(False)

    def log_probability(prompt, answer):
        ids, start = (
            chat_ids(tokenizer, prompt, answer),
            chat_ids(tokenizer, prompt, add_generation_prompt=True).shape[1],
        )
        return float(
            plain(ids).logits[0, start - 1 : -1].log_softmax(1).gather(1, ids[0, start:, None]).sum()
        )

    assert_ranks_as(scores_on_pairs(tmp_path, model), log_probability)


def test_a_reward_model_learns_plain_pairs_through_the_template_and_is_scored_on_them(
    launcher, tmp_path, model
):
    import transformers

    data = write_lines(tmp_path / "train.jsonl", PAIRS)
    run = run_feedback(launcher, "rlhf_rm", model, {"model.data.train_dir": data, "trainer.max_steps": 8})
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.output)
    plain = transformers.AutoModelForSequenceClassification.from_pretrained(run.output).requires_grad_(False)

    scores = scores_on_pairs(tmp_path, run.output)
    assert_ranks_as(scores, lambda *texts: float(plain(chat_ids(tokenizer, *texts)).logits))
    assert scores["accuracy"] > 0.9


def test_answers_are_scored_without_their_reasoning_and_with_the_system_prompt_of_training(tmp_path):
    from launcher.workloads.evaluation.generation import evaluate

    base = tiny_model(tmp_path / "base", byte_tokenizer("qwen3"))
    answers = [{"role": "assistant", "content": word, "reasoning_content": "hm"} for word in ("blue", "red")]
    rows = [
        {"messages": [{"role": "user", "content": q}, a]}
        for q, a in zip(("sky", "rose"), answers, strict=True)
    ]
    file = write_lines(tmp_path / "chats.jsonl", rows)
    own = {
        "hf_model_name_or_path": str(base),
        "data.train_dir": file,
        "data.val_share": 0,
        "data.system_prompt": "Be.",
    }
    run = train(
        tmp_path / "run", {f"model.{key}": value for key, value in own.items()} | {"trainer.max_steps": 60}
    )

    settings = {"data": {"val_dir": file}, "trained_on": [], "compare_with_base": True}
    output = run_stage(evaluate, GenerationSettings, tmp_path / "scores", run.output, **settings)
    lines = [json.loads(line) for line in (output / "predictions.jsonl").read_text().splitlines()]
    assert [(one["prompt"], one["reference"], one["prediction"]) for one in lines] == [
        ("sky", "blue", "blue"),
        ("rose", "red", "red"),
    ]
    found, base_found = results(output)["metrics"], results(output)["base"]["metrics"]
    assert (found["exact_match"], found["stopped"], base_found["exact_match"]) == (1, 1, 0)
    assert found["tokens"] == base_found["tokens"]


def test_grpo_is_given_the_templates_prompt_and_keeps_samples_with_their_rewards(launcher, tmp_path, model):
    data = write_lines(tmp_path / "prompts.jsonl", [{"question": pair["prompt"]} for pair in PAIRS])
    settings = {"model.data.train_dir": data, "model.data.system_prompt": "Count.", "trainer.max_steps": 2}
    run = run_feedback(
        launcher, "grpo", model, settings | {"grpo.pattern": "'[a-m]'", "grpo.rewards": "[pattern]"}
    )

    samples = [json.loads(line) for line in (run.folder / "samples.jsonl").read_text().splitlines()]
    assert [sample["step"] for sample in samples] == [1] * 4 + [2] * 4
    for sample in samples:
        assert sample["prompt"].startswith("systemCount.user") and sample["prompt"].endswith("+1?assistant")
        assert sample["reward"] == any("a" <= letter <= "m" for letter in sample["answer"])
