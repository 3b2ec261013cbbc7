import json

import pytest
import torch

from launcher.stages.evaluation.stages import GenerationSettings
from launcher.workloads import models
from tests.support.finished_models import results, run_stage, write_adapter, write_lines, write_model

pytestmark = pytest.mark.slow

PROMPTS = ["The for statement", "A", "Names refer to objects, and"]


def answers(source, tmp_path, completions=("x",) * 3, **settings):
    from launcher.workloads.evaluation.generation import evaluate

    records = [{"prompt": p, "completion": c} for p, c in zip(PROMPTS, completions, strict=True)]
    data = {"val_dir": write_lines(tmp_path / "pairs.jsonl", records)}
    output = run_stage(
        evaluate, GenerationSettings, tmp_path / "stage", source, data=data, max_new_tokens=6, **settings
    )
    lines = (output / "predictions.jsonl").read_bytes().splitlines()
    return [json.loads(line)["prediction"] for line in lines], results(output)


@pytest.mark.parametrize(
    ("prediction", "reference", "expected"),
    [
        (" The cat sat.", "the cat sat", (1, 1, 1, 1)),
        ("the cat ran", "the cat sat", (0, 2 / 3, 1 / 2, 2 / 3)),
        ("кошка спит", "Кошка спит", (1, 1, 1, 1)),
        ("猫在睡", "猫在跑", (0, 2 / 3, 1 / 2, 2 / 3)),
        ("", "?", (0, 0, 0, 0)),
    ],
)
def test_scores_agree_with_cases_worked_out_in_any_script(prediction, reference, expected):
    from launcher.workloads.evaluation.generation import score

    assert tuple(score(prediction, reference).values()) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("prediction", "reference", "matches"),
    [
        *(
            (a, b, 0)
            for a, b in [("3/14", "3.14"), ("x < 2", "x > 2"), ("-5", "5"), (".5", "5"), ("C", "C++")]
        ),
        *((a, b, 0) for a, b in [("a != b", "a = b"), ("f(x)", "f[x]"), ("$5", "5%"), ("1,5", "1.5")]),
        *((a, b, 1) for a, b in [("x<2", "x < 2"), ("3.14.", "3.14"), ('"Yes, it is!"', "yes it is")]),
        *(
            (a, b, 1)
            for a, b in [("well-known", "well known"), ("猫在睡。", "猫在睡"), ("it\u2019s", "it's")]
        ),
    ],
)
def test_an_exact_match_forgives_the_punctuation_of_prose_and_no_other_sign(prediction, reference, matches):
    from launcher.workloads.evaluation.generation import score

    assert score(prediction, reference)["exact_match"] == matches


@pytest.mark.parametrize(
    ("model_type", "method"),
    [
        *(("t5", method) for method in (None, "prompt", "bottleneck", "ia3")),
        *(("gpt2", method) for method in ("bottleneck", "ia3", "prompt")),
        *(("llama", method) for method in ("lora", "prefix")),
        *((family, None) for family in ("rwkv", "xlstm", "recurrent_gemma")),
    ],
)
def test_batched_answers_are_those_of_each_prompt_alone(tmp_path, model_type, method):
    shape = {"initializer_factor": 5.0} if model_type == "t5" else {"initializer_range": 0.5}
    source = write_model(tmp_path / "model", model_type, **shape)
    source = write_adapter(tmp_path / "adapter", source, method) if method else source
    loaded, expected = models.load(source), []
    for prompt in PROMPTS:
        ids = loaded.tokenizer(prompt)["input_ids"] + [loaded.tokenizer.eos_token_id] * (model_type == "t5")
        row = torch.tensor([ids])
        written = loaded.model.generate(input_ids=row, attention_mask=torch.ones_like(row), max_new_tokens=6)[
            0
        ]
        expected.append(
            loaded.tokenizer.decode(written[len(ids) * (model_type != "t5") :], skip_special_tokens=True)
        )
    predictions, report = answers(
        source,
        tmp_path,
        [text if text.strip() else "?" for text in (*expected[:2], "something else")],
        compare_with_base=True,
    )
    assert any(expected)
    assert predictions == expected
    assert report["metrics"]["exact_match"] == pytest.approx(
        sum(bool(text.strip()) for text in expected[:2]) / 3
    )
    assert ("base" in report) == bool(method)
