"""Each tuning method and each family of model really learns, and what it saves loads again."""

import json

import pytest

from tests.support.training_runs import train, tuning

pytestmark = pytest.mark.slow

RATES = {
    "lora": 5e-3,
    "dora": 5e-3,
    "qlora_4bit": 5e-3,
    "qlora_8bit": 5e-3,
    "prompt_tuning": 2e-2,
    "p_tuning": 5e-3,
    "prefix_tuning": 2e-2,
    "bottleneck": 5e-3,
    "ia3": 3e-2,
}
SIZES = {"vocab_size": 420, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
T5_SIZES = {"vocab_size": 420, "d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2}
FAMILIES = {
    "gpt2": (SIZES, "packed"),
    "opt": (SIZES | {"ffn_dim": 64, "word_embed_proj_dim": 32}, "packed"),
    "bloom": (SIZES, "padded"),
    "rwkv": (SIZES | {"rescale_every": 1}, "padded"),
    "mixtral": (
        SIZES | {"intermediate_size": 32, "num_key_value_heads": 1, "output_router_logits": True},
        "packed",
    ),
    "t5": (T5_SIZES, "padded"),
    "mt5": (T5_SIZES, "padded"),
    "bert": (SIZES | {"intermediate_size": 64}, "padded"),
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return train(tmp_path_factory.mktemp("base"), {"trainer.limit_val_batches": 0})


@pytest.fixture(scope="module")
def families(tmp_path_factory):
    made = {}

    def pretrained(family):
        if family not in made:
            settings = {"model.architecture": {"model_type": family, **FAMILIES[family][0]}}
            settings |= {
                "trainer.max_steps": 12,
                "model.max_context_width": 32,
                "trainer.limit_val_batches": 4,
            }
            made[family] = train(tmp_path_factory.mktemp(family), settings)
        return made[family]

    return pretrained


def held_out_loss(loaded, run, batches=None):
    """Of a model loaded afresh, on the run's own validation examples, padded."""
    import torch

    from launcher.workloads.training.batches import Collator
    from launcher.workloads.training.example_file import ExampleFile
    from launcher.workloads.training.loss import summed_loss

    examples = ExampleFile(next(run.folder.glob("tokens/*/validation.arrow")))
    batch = Collator(loaded.tokenizer, loaded.kind)(
        [examples[n] for n in range(batches * 8 if batches else len(examples))]
    )
    with torch.no_grad():
        return float(summed_loss(loaded.model, batch, loaded.kind) / batch["targets"])


def assert_learnt_and_reloads(run, tolerance=1e-4, batches=None):
    from launcher.workloads import models
    from launcher.workloads.training.saved_model import load_checkpoint

    before, after = run.figures("eval_loss")
    assert after < before
    # A base model that had changed, or an adapter that was not saved whole, would give another loss.
    for loaded in (
        models.load(run.output),
        load_checkpoint(run.folder / "checkpoints" / run.checkpoints[-1]),
    ):
        assert held_out_loss(loaded, run, batches) == pytest.approx(after, abs=tolerance)


def evaluation_of(run, folder):
    """What the stage `evaluation` makes of a tuning stage's output."""
    from launcher.stages.evaluation.stages import LossSettings
    from launcher.workloads.evaluation.loss import evaluate
    from tests.support.finished_models import results, run_stage

    data = {"train_dir": "builtin:python_reference_completions"}
    settings = {"data": data, "compare_with_base": True, "max_context_width": 128}
    return results(run_stage(evaluate, LossSettings, folder, str(run.output), **settings))


@pytest.mark.parametrize("method", RATES)
def test_a_method_lowers_held_out_loss_with_its_own_parameters_alone(base, tmp_path, method):
    settings = tuning(base, peft_type=method) | {"model.optim.lr": RATES[method], "trainer.max_steps": 20}
    run = train(tmp_path, settings)

    # The reloaded base has the quantised weights, but not bitsandbytes' coarser arithmetic.
    assert_learnt_and_reloads(run, 0.005 if method.startswith("qlora") else 1e-4)
    marks = ("lora_", "prompt_embeddings", ".bottleneck.", "ia3_")
    assert [name for name in run.weights() if not any(mark in name for mark in marks)] == []
    evaluated = evaluation_of(run, tmp_path / "evaluation")
    assert evaluated["metrics"]["loss"] < evaluated["base"]["metrics"]["loss"]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_pretrains_on_text(families, family):
    run = families(family)

    assert_learnt_and_reloads(run, batches=4)
    assert f"batches are {FAMILIES[family][1]}" in run.log


@pytest.mark.parametrize(
    ("family", "method"),
    [
        *(("t5", method) for method in (None, "lora", "prompt_tuning", "prefix_tuning", "bottleneck", "ia3")),
        *(("gpt2", method) for method in ("bottleneck", "ia3")),
        ("bert", "lora"),
        ("mixtral", "lora"),
        ("rwkv", "ia3"),
    ],
)
def test_other_families_take_the_methods(families, tmp_path, family, method):
    settings = tuning(families(family), peft_type=method) | {"model.optim.lr": RATES.get(method, 5e-3)}
    settings |= {"trainer.max_steps": 8, "trainer.limit_val_batches": 2, "model.max_context_width": 48}
    settings |= {"model.data.max_lost_share": 1}

    assert_learnt_and_reloads(train(tmp_path, settings), batches=2)


def test_packing_changes_no_loss(base, tmp_path):
    settings = tuning(base) | {"trainer.max_steps": 5, "trainer.log_every_n_steps": 1}
    settings |= {"model.data.train_dir": "builtin:python_reference_chat", "model.max_context_width": 128}
    packed = train(tmp_path / "packed", settings)
    padded = train(tmp_path / "padded", settings | {"model.data.packing": False})

    assert "batches are packed" in packed.log
    assert "batches are padded" in padded.log
    for name in ("loss", "eval_loss"):
        assert packed.figures(name) == pytest.approx(padded.figures(name), rel=1e-4)


def test_overrides_arguments_and_loggers_reach_the_libraries(base, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    settings = {
        "trainer.max_steps": 4,
        "trainer.args": {"logging_steps": 2, "logging_first_step": False},
        "model.config_overrides": {"attention_dropout": 0.25},
        "model.attn_implementation": "eager",
        "model.optim.name": "adafactor",
        "exp_manager.create_tensorboard_logger": True,
    }
    train(tmp_path, tuning(base) | settings, warn_at=2)
    run = train(tmp_path, tuning(base) | settings)

    assert json.loads((run.output / "config.json").read_text())["attention_dropout"] == 0.25
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("train/loss")
    assert [event.step for event in events] == [2, 4]
    assert [event.value for event in events] == pytest.approx(run.figures("loss"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"trainer.args": {"loging_steps": 1}},
            "trainer.args.loging_steps: TrainingArguments has no such field. Did",
        ),
        ({"model.config_overrides": {"atention_dropout": 0}}, "Did you mean attention_dropout?"),
        ({"model.peft": {"peft_type": "lora", "target_modules": ["nothing"]}}, "has no layer named nothing"),
        ({"model.max_context_width": 4096}, "max_position_embeddings is 2048"),
        ({"model.hf_model_name_or_path": "/no/such/model"}, "/no/such/model does not exist on this node"),
    ],
)
def test_what_only_the_job_can_see_is_a_plain_error(base, tmp_path, settings, message):
    log = train(tmp_path, tuning(base) | settings, fails=True).log

    assert message in log
    assert "Traceback" not in log


@pytest.mark.slow
def test_qlora_has_the_same_gradients_after_a_validation_on_any_cpu(tmp_path, monkeypatch):
    import bitsandbytes
    import torch
    import transformers

    from launcher.settings.training import ModelSettings, PeftSettings
    from launcher.workloads.training import adapters
    from launcher.workloads.training.strategies import Strategy
    from launcher.workloads.training.world import World
    from tests.support.finished_models import write_model

    monkeypatch.setattr(bitsandbytes.nn.modules, "has_avx512bf16", lambda: True)
    folder, settings = (
        str(write_model(tmp_path, hidden_size=64)),
        PeftSettings(peft_type="qlora_4bit", dropout=0),
    )
    options = adapters.quantisation(
        Strategy(ModelSettings(peft=settings), World(0, 1, 0, torch.device("cpu")), "fp32")
    )
    base = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
    model, ids = adapters.attach(base, settings, folder, folder), torch.arange(16)[None]

    def gradients():
        loss = model.train()(input_ids=ids, labels=ids).loss
        return torch.autograd.grad(loss, [weight for weight in model.parameters() if weight.requires_grad])

    before = gradients()
    with torch.no_grad():
        model.eval()(input_ids=ids)
    assert all(map(torch.equal, before, gradients()))
