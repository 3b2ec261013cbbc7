"""Every family and every method of the catalogue trains, with its own settings on a shrunken model."""

import math
import runpy
from functools import partial

import pytest

from launcher.config import catalogue
from tests.support.families import plain_class
from tests.support.shrunken import shrunken_config

pytestmark = pytest.mark.slow

DATA = {"pretrain": "", "dpo": "_preferences", "grpo": "_prompts"}
# CI trains these in test_families.py.
CURRENT = (
    "deepseek_v3",
    "gemma3",
    "gemma4",
    "glm",
    "llama4",
    "nemotron",
    "nemotron3",
    "olmo3",
    "phi4",
    "qwen3.5",
    "qwen3.6",
)
FAMILIES = [
    pytest.param(
        f"{family}/{list(catalogue.models_of(family))[-1]}_finetune",
        marks=pytest.mark.campaign if family in CURRENT else (),
    )
    for family in catalogue.families()
]
CURRENT_PAIRS = [
    pytest.param(f"{family}/{model}_{method}", marks=pytest.mark.campaign)
    for family in CURRENT
    for model in dict.fromkeys(list(catalogue.models_of(family))[place] for place in (0, -1))
    for method in ("lora", "pretrain")
    if (model, method) != ("e2b", "pretrain")
]
METHODS = [f"llama3/8b_{method}" for method in catalogue.METHODS if method != "finetune"]
UNUSUAL_PAIRS = ["gpt_oss/20b_grpo", "mixtral/8x7b_lora", "gemma2/2b_dpo", "rwkv/169m_dpo", "rwkv/169m_grpo"]
UNUSUAL_PAIRS += [
    "falcon/7b_grpo",
    "gpt2/124m_qlora",
    "t5/small_qlora",
    "mt5/small_pretrain",
    "bert/base_lora",
    "gemma4/e2b_pretrain",
]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    from launcher.settings.builtin_data import BUILTINS
    from launcher.workloads import models
    from launcher.workloads.data.tokenizer import train_tokenizer

    texts = (record["text"] for record in BUILTINS["python_reference"]())
    return models.load_tokenizer(train_tokenizer(texts, 600, tmp_path_factory.mktemp("tokens"), sentinels=8))


def run(launcher, tokenizer, name, *overrides, folder="stage"):
    from launcher.settings.builtin_data import BUILTINS
    from launcher.workloads.models import Kind
    from launcher.workloads.rlhf.__main__ import main
    from tests.support.finished_models import write_lines
    from tests.support.training_runs import attempt

    model, method = launcher.folder / "model", name.rpartition("_")[2]
    if not model.exists():
        full = catalogue.recipe(name)[1]["model"]["architecture"]
        fields = {"vocab_size": len(tokenizer) + 8, "decoder_start_token_id": tokenizer.pad_token_id}
        fields |= {key: getattr(tokenizer, key) for key in ("pad_token_id", "bos_token_id", "eos_token_id")}
        config = shrunken_config(full, **fields)
        kind = plain_class(config) if hasattr(config, "text_config") else Kind.of(config).auto_class
        kind.from_config(config).save_pretrained(model)
        tokenizer.save_pretrained(model)
    records = list(BUILTINS["python_reference" + DATA.get(method, "_completions")]())[:16]
    data = write_lines(launcher.folder / "data.jsonl", [{**record, "answer": "1"} for record in records])
    settings = [
        "run.runs_on=[cpu]",
        "trainer={num_nodes: 1, max_steps: 3, log_every_n_steps: 1, limit_val_batches: 0}",
    ]
    settings += [
        f"model.hf_model_name_or_path={model}",
        f"model.data.train_dir={data}",
        "model.optim.lr=0.01",
    ]
    settings += ["model.max_context_width=96", "model.optim.sched.warmup_steps=0", *overrides]
    if method == "grpo":
        settings += ["grpo={max_new_tokens: 4, rewards: [pattern], pattern: e}", "model.train_batch_size=8"]
        settings += ["trainer.accumulate_grad_batches=1"]
    (job,) = launcher.plan(f"recipes={name}", "instance_type=cpu", *(f"recipes.{s}" for s in settings)).jobs
    supervised = partial(runpy.run_module, "launcher.workloads.training", run_name="__main__")
    return attempt(
        launcher.folder / folder,
        job.config,
        partial(main, method) if method in ("dpo", "grpo") else supervised,
    )


@pytest.mark.parametrize("name", [*FAMILIES, *METHODS, *UNUSUAL_PAIRS, *CURRENT_PAIRS])
def test_a_shrunken_model_takes_real_steps(launcher, tokenizer, name):
    trained = run(launcher, tokenizer, name)
    assert len(trained.figures("loss")) == 3
    assert all(map(math.isfinite, trained.figures("loss")))
    assert max(trained.figures("grad_norm")) > 0
    assert trained.weights()


@pytest.mark.parametrize(
    ("precision", "ranks"),
    [("bf16", 2), *(pytest.param(*case, marks=pytest.mark.campaign) for case in [("bf16", 1), ("fp32", 2)])],
)
@pytest.mark.parametrize("name", FAMILIES)
def test_the_checks_stay_quiet_in_bf16_and_sharded(launcher, tokenizer, name, precision, ranks):
    from launcher.workloads.training.saved_model import load_checkpoint

    trained = run(launcher, tokenizer, name, f"trainer.precision={precision}", f"trainer.devices={ranks}")
    assert ("running fsdp" in trained.log) == (ranks > 1)
    assert "was not held against" not in trained.log
    assert load_checkpoint(trained.folder / "checkpoints/checkpoint-3").provenance.precision == "fp32"


def test_experts_that_the_ranks_do_not_divide_are_shared_evenly(launcher, tokenizer):
    name, batch = "mixtral/8x7b_finetune", "model.global_batch_size=4"
    alone = run(launcher, tokenizer, name, batch, folder="alone")
    sharded = run(launcher, tokenizer, name, batch, "trainer.devices=2")
    assert sharded.figures("loss") == pytest.approx(alone.figures("loss"), rel=1e-3)
    held = [rank["local_parameters"] for rank in sharded.ranks["ranks"]]
    assert max(held) < 1.01 * min(held)
    further = run(launcher, tokenizer, name, batch, "trainer.devices=2", "trainer.max_steps=4")
    assert "resuming from" in further.log
