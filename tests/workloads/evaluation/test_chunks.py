"""The loss in chunks and within a budget is plain transformers' loss, in the memory that `fit` says."""

import json

import pytest
import torch
import transformers

from benchmarks.fake_step import fake_mode, memory_tracker
from launcher.config import catalogue
from launcher.settings.evaluation import LossSettings
from launcher.workloads.evaluation import chunked_loss
from launcher.workloads.evaluation.loss import evaluate
from launcher.workloads.models import Kind
from tests.support.finished_models import results, run_stage, write_adapter, write_lines, write_model

TEXTS = ["The for statement loops.", "A class.", "Names refer to objects, and are bound by assignment."]


def ours(folder, source, texts=TEXTS, **settings):
    data = {"val_dir": write_lines(folder / "texts.jsonl", ({"text": text} for text in texts))}
    return results(run_stage(evaluate, LossSettings, folder / "evaluation", source, data=data, **settings))[
        "metrics"
    ]


@torch.no_grad()
def theirs(model, source):
    words = transformers.AutoTokenizer.from_pretrained(source)
    rows = [torch.tensor([[*words(text)["input_ids"], words.eos_token_id]]) for text in TEXTS]
    total = sum(model(input_ids=ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in rows)
    return total / sum(ids.numel() - 1 for ids in rows)


@pytest.fixture
def passes():
    """The shapes that reach any embedding, and those that leave any linear layer."""
    seen = {torch.nn.Embedding: [], torch.nn.Linear: []}

    def note(module, _, output):
        seen.get(type(module), []).append(getattr(output, "shape", None))

    with torch.nn.modules.module.register_module_forward_hook(note):
        yield seen


@pytest.mark.parametrize(
    ("model_type", "shape"),
    [
        ("llama", {}),
        ("gemma2", {"final_logit_softcapping": 2.0, "head_dim": 8}),
        ("granite", {"logits_scaling": 4.0}),
        ("cohere", {"logit_scale": 0.25}),
        ("rwkv", {}),
    ],
)
def test_chunks_give_the_models_own_loss(tmp_path, monkeypatch, passes, model_type, shape):
    source = write_model(tmp_path / "model", model_type, initializer_range=0.5, **shape)
    monkeypatch.setattr(chunked_loss, "MOST_LOGITS", 5 * 301)
    loss = ours(tmp_path, source)["loss"]
    assert max(shape[:-1].numel() for shape in passes[torch.nn.Linear] if shape[-1] == 301) == 5
    assert loss == pytest.approx(
        theirs(transformers.AutoModelForCausalLM.from_pretrained(source), source), rel=1e-5
    )


@pytest.mark.slow
@pytest.mark.parametrize("method", ["lora", "prefix"])
def test_so_they_do_under_an_adapter_on_a_model_that_caps(tmp_path, monkeypatch, method):
    import peft

    base = write_model(
        tmp_path / "model", "gemma2", initializer_range=0.5, final_logit_softcapping=2.0, head_dim=8
    )
    adapter = write_adapter(tmp_path / "adapter", base, method)
    monkeypatch.setattr(chunked_loss, "MOST_LOGITS", 5 * 301)
    model = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(base), adapter)
    assert ours(tmp_path, adapter)["loss"] == pytest.approx(theirs(model.eval(), base), rel=1e-5)


@pytest.mark.slow
def test_so_they_do_on_a_real_model(tmp_path, monkeypatch):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    monkeypatch.setattr(chunked_loss, "MOST_LOGITS", 7 * 49152)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    assert ours(tmp_path, name)["loss"] == pytest.approx(theirs(model, name), rel=1e-5)


def test_long_examples_go_in_smaller_batches(tmp_path, passes):
    source = write_model(tmp_path / "model", max_position_embeddings=4096)
    texts = [f"{number} " + "A class. " * 200 for number in range(4)]
    together = ours(tmp_path, source, texts, batch_size=4, max_context_width=4096)
    rows, width, _ = max(passes[torch.nn.Embedding], key=torch.Size.numel)
    assert width > 1024 and rows > 1 and rows * width <= 4096
    assert together == pytest.approx(
        ours(tmp_path, source, texts, batch_size=1, max_context_width=4096), rel=1e-5
    )


@pytest.mark.slow
def test_fit_says_what_the_evaluation_of_a_4b_model_takes(launcher):
    """PyTorch's tracker counts fake tensors of the real model's shapes. Every token is a target."""
    launch = "recipes=qwen3/4b_lora", "stages=[training,evaluation]", "evaluation.max_context_width=2048"
    _, report = json.loads(launcher.cli("fit", *launch, "--json").stdout)["stages"]
    shape = {**catalogue.models_of("qwen3")["4b"]["architecture"], "num_hidden_layers": 2}
    with fake_mode():
        config = transformers.AutoConfig.for_model(**shape)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        ids = torch.ones(report["tokens_per_step"] // 2048, 2048, dtype=torch.long)
        with memory_tracker(model) as tracker:
            chunked_loss.chunked_loss(
                model, {"input_ids": ids, "attention_mask": ids, "labels": ids}, Kind.CAUSAL
            )
    tracked = max(peak["Total"] for peak in tracker.get_tracker_snapshot("peak").values())
    weights = report["breakdown"]["weights"]
    assert report["bytes_per_device"] - weights == pytest.approx(
        tracked - 2 * model.num_parameters(), rel=0.05
    )
    assert (report["stage"], report["verdict"], weights) == ("evaluation", "fits", 2 * 4_022_468_096)
