"""Evaluation, LoRA, DPO, evaluation again and export as one command, judged by plain transformers and PEFT."""

import math

import pytest

from tests.support.driver import metrics

pytestmark = pytest.mark.slow

WORDS = ["list", "class", "value", "name", "type", "object", "string", "number"]


def answer_log_probability(model, tokenizer, prompt, answer):
    import torch

    asked = tokenizer(prompt)["input_ids"]
    ids = torch.tensor([[*tokenizer(prompt + answer)["input_ids"], tokenizer.eos_token_id]])
    with torch.no_grad():
        scores = model(input_ids=ids).logits[0, :-1].log_softmax(-1)
    return float(scores.gather(1, ids[0, 1:, None])[len(asked) - 1 :].sum())


def test_each_stage_starts_from_the_weights_that_it_should(launcher):
    import peft
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from tests.support.finished_models import logits, results, write_lines, write_model

    folder = launcher.folder
    base = write_model(folder / "base")
    answers = [{"prompt": f"{one} of {two}:", "completion": " the"} for one in WORDS for two in WORDS]
    # All pairs are one, so the first step's figures do not depend on the order of the data.
    pair = {"prompt": "a list is", "chosen": " the", "rejected": " not that"}
    held_out = {"prompt": "a name is", "chosen": " the", "rejected": " not this"}
    run = launcher.launch(
        "stages=[evaluation@before,training@lora,dpo,evaluation@tuned,export]",
        "recipes=generic/lora",
        f"lora.model.hf_model_name_or_path={base}",
        f"lora.model.data.train_dir={write_lines(folder / 'answers.jsonl', answers)}",
        *("lora.trainer.max_steps=12", "lora.model.optim.lr=0.02"),
        f"dpo.model.data.train_dir={write_lines(folder / 'pairs.jsonl', [pair] * 8)}",
        f"dpo.model.data.val_dir={write_lines(folder / 'held_out.jsonl', [held_out])}",
        *("dpo.trainer.max_steps=3", "dpo.trainer.log_every_n_steps=1", "dpo.model.optim.lr=1e-3"),
        "export.model.dtype=float32",
    )

    tokenizer, load = AutoTokenizer.from_pretrained(base), AutoModelForCausalLM.from_pretrained
    tuned = peft.PeftModel.from_pretrained(load(base), run / "lora/output").eval()
    start, untuned = (
        answer_log_probability(model, tokenizer, pair["prompt"], pair["chosen"])
        for model in (tuned, load(base))
    )
    first = next(line for line in metrics(run / "dpo") if "loss" in line)
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-4)
    assert first["logps/chosen"] == pytest.approx(start, abs=1e-3)
    assert start > untuned + 0.5

    exported = load(run / "export/output")
    assert torch.allclose(logits(exported), logits(load(run / "dpo/output")), atol=1e-5)
    assert not torch.allclose(logits(exported), logits(tuned), atol=1e-4)

    before, after = (results(run / name / "output") for name in ("before", "tuned"))
    assert (before["model"], before["data"]) == (str(base), after["data"])
    for report, model in ((before, load(base)), (after, exported)):
        chosen, rejected = (
            answer_log_probability(model, tokenizer, held_out["prompt"], held_out[side])
            for side in ("chosen", "rejected")
        )
        assert report["metrics"]["margin"] == pytest.approx(chosen - rejected, abs=1e-3)
    card = (run / "export/output/README.md").read_text()
    assert card.count("Measured on") == 1 and "Measured on the output of the stage dpo" in card
