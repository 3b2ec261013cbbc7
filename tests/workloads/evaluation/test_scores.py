"""Scores mean what their names say."""

import json

import pytest
import torch
import transformers
import yaml

from launcher.stages.evaluation.stages import GenerationSettings, HarnessSettings, LossSettings
from launcher.workloads.stage_run import WorkloadError
from tests.support.finished_models import results, run_stage, tokenizer, write_lines, write_model

pytestmark = pytest.mark.slow

PROMPT = "Recite:"
ANSWER = " A class is made by a statement, and then bound to its name.\nEvery loop ends when its test has become false."


@pytest.fixture(scope="module")
def reciter(tmp_path_factory):
    """A model that has learned the answer by heart, in plain PyTorch."""
    folder = write_model(tmp_path_factory.mktemp("model"), hidden_size=64, max_position_embeddings=128)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    ids = torch.tensor([[*tokenizer()(PROMPT + ANSWER)["input_ids"], tokenizer().eos_token_id]])
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    while (loss := model(ids, labels=ids).loss) > 0.005:
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    assert len(tokenizer()(ANSWER)["input_ids"]) > 64
    return folder


@pytest.fixture
def harness(tmp_path, monkeypatch):
    import datasets

    from launcher.workloads.evaluation.harness import evaluate

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    return lambda model, **keys: results(
        run_stage(evaluate, HarnessSettings, tmp_path / "stage", model, **keys)
    )


def recital(folder, completion=ANSWER):
    return write_lines(folder / "recital.jsonl", [{"prompt": PROMPT, "completion": completion}])


@pytest.mark.parametrize(("completion", "match"), [(ANSWER, 1), (ANSWER[:-7], 0)], ids=["whole", "start"])
def test_a_long_answer_of_two_lines_matches_and_its_start_does_not(
    reciter, harness, tmp_path, completion, match
):
    from launcher.workloads.evaluation.generation import evaluate

    file = recital(tmp_path, completion)
    generated = run_stage(evaluate, GenerationSettings, tmp_path / "own", reciter, data={"val_dir": file})
    task = harness(reciter, custom_tasks={"recital": {"path": file, "type": "generation"}})
    assert (results(generated)["metrics"]["exact_match"], task["metrics"]["recital/exact_match"]) == (
        match,
        match,
    )


def test_a_limit_that_is_set_holds_and_is_warned_of_if_it_cuts_references(reciter, harness, tmp_path, capsys):
    task = {"path": recital(tmp_path), "type": "generation", "max_new_tokens": 8}
    assert harness(reciter, custom_tasks={"recital": task})["metrics"]["recital/exact_match"] == 0
    assert "max_new_tokens=8 is too few for 1 of 1 references" in capsys.readouterr().err


@pytest.mark.parametrize("form", ["custom_tasks", "include_path"])
def test_no_prompt_holds_its_own_answer_among_its_examples(reciter, harness, tmp_path, monkeypatch, form):
    from lm_eval.models.huggingface import HFLM

    records = [{"prompt": f"Q{n}?", "completion": f"A{n}"} for n in range(6)]
    file, prompts = write_lines(tmp_path / "six.jsonl", records), []
    monkeypatch.setattr(
        HFLM, "generate_until", lambda _, asked, *a: [prompts.append(r.args[0]) or "" for r in asked]
    )
    keys = {"custom_tasks": {"six": {"path": file, "type": "generation"}}}
    if form == "include_path":
        task = {"task": "six", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": file}}}
        task |= {"test_split": "test", "doc_to_text": "prompt", "doc_to_target": "completion"}
        (tmp_path / "tasks").mkdir()
        (tmp_path / "tasks/six.yaml").write_text(yaml.safe_dump(task))
        keys = {"tasks": ["six"], "include_path": str(tmp_path / "tasks")}
    harness(reciter, num_fewshot=3, **keys)
    assert [(prompt.count("A"), f"A{n}" in prompt) for n, prompt in enumerate(prompts)] == [(3, False)] * 6


def test_more_examples_than_there_are_other_questions_are_refused(harness, tmp_path):
    records = [{"prompt": f"Q{n // 2}?", "completion": f"A{n}"} for n in range(4)]
    task = {"path": write_lines(tmp_path / "four.jsonl", records), "type": "generation"}
    with pytest.raises(WorkloadError, match="has only 2 others"):
        harness("/no/such/model", custom_tasks={"four": task}, num_fewshot=3)


def test_a_score_that_is_not_finite_fails_the_stage_and_is_kept(tmp_path):
    from launcher.workloads.evaluation.loss import evaluate

    folder = write_model(tmp_path / "model")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model.lm_head.weight.data.fill_(3e38)
    model.save_pretrained(folder)
    with pytest.raises(WorkloadError, match="not finite: loss, perplexity"):
        run_stage(evaluate, LossSettings, tmp_path / "stage", folder, limit=1)
    assert results(tmp_path / "stage/output")["metrics"]["loss"] is None


def test_a_loss_over_cut_records_is_refused_with_the_width_that_fits(reciter, tmp_path):
    from launcher.workloads.evaluation.loss import evaluate

    width = len(tokenizer()(PROMPT + ANSWER)["input_ids"]) + 1
    keys = {"data": {"val_dir": recital(tmp_path)}, "max_context_width": 32}
    with pytest.raises(WorkloadError, match=f"max_context_width={width} would fit"):
        run_stage(evaluate, LossSettings, tmp_path / "stage", reciter, **keys)
    assert json.loads((tmp_path / "stage/data.json").read_text())["cut"] == 1
