"""The current families learn what plain transformers would, and what text does not train comes through unchanged."""

import pytest
import torch

from launcher.settings.evaluation import LossSettings
from launcher.settings.export import ConversionSettings, ExportSettings
from launcher.workloads.conversion import convert
from launcher.workloads.evaluation.loss import evaluate
from launcher.workloads.export.__main__ import export
from tests.support.families import (
    FAMILIES,
    STRATEGIES,
    assert_whole,
    cases,
    load_plainly,
    pairs,
    plain_loss,
    publish,
    tuning,
    untuned,
)
from tests.support.finished_models import logits, results, run_stage, write_lines
from tests.support.training_runs import CHECKPOINTS, train

pytestmark = pytest.mark.slow

UNPACKED = ("qwen3_5", "qwen3_5_moe", "nemotron_h", "glm_moe_dsa")


def assert_steps_as_plain_transformers(folder, base, **settings):
    """One step of plain gradient descent at the rate 1 moves each weight by its gradient."""
    descent = {"model.optim.name": "sgd", "model.optim.lr": 1, "trainer.gradient_clip_val": 0}
    fast = {"trainer.chunked_loss": True, "model.activation_checkpointing": "selective"}
    rows = {"model.tokens_per_step": 512, "model.train_batch_size": 1, "trainer.max_steps": None}
    trained = train(folder / "stage", tuning(base, **descent | fast | rows | settings))
    before, after = load_plainly(base, dtype=torch.float32), load_plainly(trained.output)
    loss = plain_loss(before)
    loss.backward()
    assert trained.figures("loss") == pytest.approx([loss.item()], rel=1e-5)
    for (name, old), new in zip(before.named_parameters(), after.parameters(), strict=True):
        wanted = torch.zeros_like(old) if old.grad is None else old.grad
        assert (old - new - wanted).norm() <= 2e-3 * wanted.norm() + 1e-5, name
    for (name, old), new in zip(before.named_buffers(), after.buffers(), strict=True):
        assert torch.equal(old, new), name
    assert untuned(trained.output) == untuned(base)
    return trained


@pytest.mark.parametrize(
    ("family", "strategy"),
    cases(
        [
            *pairs(FAMILIES, ("alone", "fsdp")),
            *pairs(("gemma3", "qwen3_5"), ("ddp", "tensor")),
            ("glm_moe_dsa", "ddp"),
            *pairs(("qwen3_5_moe", "nemotron_h", "deepseek_v3"), ("experts",)),
        ],
        ("qwen3_5_moe", "alone"),
        ("gemma4_shared", "fsdp"),
    ),
)
def test_the_fast_paths_give_the_loss_and_the_gradient_of_plain_transformers(tmp_path, family, strategy):
    trained = assert_steps_as_plain_transformers(tmp_path, publish(tmp_path, family), **STRATEGIES[strategy])
    assert ("a padded row of its own" in trained.log) == (family in UNPACKED)
    assert "speed-ups: chunked loss" + ("" if strategy == "experts" else ", selective") in trained.log


@pytest.mark.campaign
@pytest.mark.parametrize("family", FAMILIES)
def test_so_do_batches_of_examples_with_whole_blocks_recomputed(tmp_path, family):
    batch = {"model.tokens_per_step": None, "model.train_batch_size": 8, "trainer.chunked_loss": False}
    batch["model.activation_checkpointing"] = True
    assert_steps_as_plain_transformers(tmp_path, publish(tmp_path, family), **batch)


@pytest.mark.parametrize(
    ("family", "field", "reach"),
    cases(
        [
            *(("llama4", field, 24) for field in ("attention_chunk_size", "floor_scale")),
            ("glm_moe_dsa", "index_topk", 2048),
        ],
        ("llama4", "floor_scale", 24),
    ),
)
def test_rows_are_not_packed_where_a_model_goes_by_the_place_in_the_row(tmp_path, family, field, reach):
    trained = assert_steps_as_plain_transformers(tmp_path, publish(tmp_path, family, **{field: reach}))
    assert "a padded row of its own" in trained.log


@pytest.mark.parametrize(
    ("family", "strategy"),
    cases(
        [*pairs(FAMILIES, ("fsdp",)), *pairs(("gemma3", "qwen3_5"), ("alone", "ddp", "zero3"))],
        ("qwen3_5", "fsdp"),
    ),
)
def test_what_is_not_tuned_comes_through_a_resume_and_every_way_out(tmp_path, family, strategy):
    base = publish(tmp_path, family)
    settings = {"trainer.max_steps": 4, "trainer.precision": "bf16", "model.optim.weight_decay": 0.5}
    settings |= {f"{CHECKPOINTS}.every_n_train_steps": 1, f"{CHECKPOINTS}.save_top_k": 1}
    settings = tuning(base, **settings, **{"model.train_batch_size": 2}, **STRATEGIES[strategy])
    assert train(tmp_path / "stage", settings, warn_at=1).paused
    trained = train(tmp_path / "stage", settings)
    assert "resuming from" in trained.log
    assert "warning: " not in trained.log
    assert assert_whole(trained.output, base).dtype is (
        torch.bfloat16 if strategy == "zero3" else torch.float32
    )
    narrow = {"model": {"dtype": "bfloat16"}, "min_kept_share": 0}
    converted = run_stage(
        convert, ConversionSettings, tmp_path / "a", trained.folder / "checkpoints", **narrow
    )
    assert assert_whole(converted, base).dtype is torch.bfloat16
    assert_whole(run_stage(export, ExportSettings, tmp_path / "b", trained.output), base)


@pytest.mark.parametrize(
    ("family", "method", "strategy"),
    cases(
        [
            *((family, "lora", "alone") for family in FAMILIES),
            *((family, "lora", "fsdp") for family in ("gemma4_shared", "llama4", "nemotron_h")),
            *((family, "qlora_4bit", "alone") for family in ("gemma3", "gemma4_shared", "qwen3_5")),
            ("glm_moe_dsa", "lora", "ddp"),
            *(("gemma3", method, "ddp") for method in ("dora", "ia3")),
        ],
        ("llama4", "lora", "alone"),
    ),
)
def test_an_adapter_lies_in_the_language_model_and_merges_into_the_whole(tmp_path, family, method, strategy):
    base = publish(tmp_path, family)
    settings = {"model.peft.peft_type": method, "trainer.max_steps": 2, "model.train_batch_size": 2}
    trained = train(tmp_path / "stage", tuning(base, **settings, **STRATEGIES[strategy]))
    assert not [name for name in trained.weights() if "vis" in name or "audio" in name or "modal" in name]
    assert all(value.any() for value in trained.weights().values())
    output = run_stage(
        export, ExportSettings, tmp_path / "export", trained.output, model={"dtype": "float32"}
    )
    merged = assert_whole(output, base)
    if method == "lora":
        import peft

        adapted = peft.PeftModel.from_pretrained(load_plainly(base, dtype=torch.float32), trained.output)
        torch.testing.assert_close(logits(merged), logits(adapted), atol=1e-3, rtol=1e-3)
    data = {"val_dir": str(tmp_path / "data.jsonl")}
    scores = results(run_stage(evaluate, LossSettings, tmp_path / "scores", output, data=data))
    assert scores["metrics"]["loss"] == pytest.approx(plain_loss(merged).item(), rel=1e-4)


@pytest.mark.campaign
@pytest.mark.parametrize(
    ("family", "method"),
    [*pairs(("gemma3", "qwen3_5"), ("prompt_tuning", "bottleneck")), ("gemma4", "p_tuning")],
)
def test_adapters_that_cannot_be_merged_train_and_load(tmp_path, family, method):
    settings = {"model.peft.peft_type": method, "trainer.max_steps": 2, "model.data.val_share": 0.25}
    assert train(tmp_path / "stage", tuning(publish(tmp_path, family), **settings)).figures("eval_loss")


@pytest.mark.campaign
@pytest.mark.parametrize(
    ("family", "settings", "refusal"),
    [
        ("gemma4_shared", {"model.peft.peft_type": "prompt_tuning"}, "a model with per-layer embeddings"),
        ("gemma4_moe", STRATEGIES["experts"], "cannot divide a gemma4 model's experts"),
        (
            "gemma3",
            {"model.peft": {"peft_type": "lora", "target_modules": ["fc1"]}},
            "no layer named fc1 in its language",
        ),
    ],
)
def test_what_cannot_be_right_is_refused(tmp_path, family, settings, refusal):
    assert refusal in train(tmp_path / "stage", tuning(publish(tmp_path, family), **settings), fails=True).log


@pytest.mark.campaign
@pytest.mark.parametrize(
    ("family", "is_balanced"), [("qwen3_5_moe", True), ("llama4", False), ("deepseek_v3", False)]
)
def test_pre_training_makes_the_language_model_and_says_if_nothing_balances_its_experts(
    tmp_path, family, is_balanced
):
    trained = train(tmp_path / "stage", tuning(publish(tmp_path, family), **{"model.do_finetune": False}))
    assert type(load_plainly(trained.output)).__name__.endswith("ForCausalLM")
    assert ("has no balancing loss" in trained.log) != is_balanced


@pytest.mark.campaign
@pytest.mark.parametrize("family", ["gemma4_shared", "qwen3_5"])
def test_lora_learns_a_template_and_the_result_is_scored_on_generation_and_by_the_harness(tmp_path, family):
    from launcher.settings.evaluation import GenerationSettings, HarnessSettings
    from launcher.workloads.evaluation import generation, harness
    from tests.support.templates import FOLDER

    base = publish(tmp_path, family)
    settings = {"model.peft.peft_type": "lora", "model.attn_implementation": "sdpa", "trainer.max_steps": 2}
    settings |= {"model.data.chat_template": str(FOLDER / "phi4.jinja"), "model.max_context_width": 128}
    trained = train(tmp_path / "stage", tuning(base, **settings))
    output = run_stage(export, ExportSettings, tmp_path / "export", trained.output)
    assert untuned(output) == untuned(base)
    data = str(tmp_path / "data.jsonl")
    answers = {"data": {"val_dir": data}, "max_new_tokens": 3}
    assert results(run_stage(generation.evaluate, GenerationSettings, tmp_path / "a", output, **answers))[
        "metrics"
    ]
    questions = write_lines(
        tmp_path / "q.jsonl", [{"prompt": "Is it?", "choices": ["yes", "no"], "answer": 0}]
    )
    tasks = {"tasks": [], "custom_tasks": {"own": {"path": questions, "type": "multiple_choice"}}}
    assert results(run_stage(harness.evaluate, HarnessSettings, tmp_path / "b", output, **tasks))["metrics"]
