"""Every strategy computes what one process computes, and resumes to the same bits."""

import json

import pytest

from tests.support.training_runs import CHECKPOINTS, train, tuning

pytestmark = pytest.mark.slow

SHORT = {
    "trainer.max_steps": 6,
    "trainer.log_every_n_steps": 1,
    "trainer.deterministic": True,
    "model.train_batch_size": 2,
    "model.val_batch_size": 8,
    "model.global_batch_size": 8,
    "model.architecture.tie_word_embeddings": True,
    "model.architecture.vocab_size": 320,
    "model.optim.weight_decay": 0.1,
    # Uneven lengths, so that ranks hold different numbers of targets.
    "model.data.train_dir": "builtin:python_reference_completions",
    "model.data.val_share": 0.02,
    "model.max_context_width": 128,
}
TWO = {
    "ddp": {},
    "fsdp": {"model.shard_degree": 2},
    "zero1": {"model.strategy": "zero1"},
    "zero2": {"model.strategy": "zero2"},
    "zero3": {"model.strategy": "zero3"},
    "tensor": {"model.tensor_model_parallel_degree": 2},
}


def on_two(strategy):
    return SHORT | {"trainer.devices": 2} | TWO[strategy]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return train(tmp_path_factory.mktemp("alone"), SHORT)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    made = {}

    def run(strategy):
        if strategy not in made:
            made[strategy] = train(tmp_path_factory.mktemp(strategy), on_two(strategy))
        return made[strategy]

    return run


def logits(model):
    import torch

    with torch.no_grad():
        return model(input_ids=torch.arange(5, 45)[None]).logits


def assert_same_training(run, alone):
    import torch
    from transformers import AutoModelForCausalLM

    from launcher.workloads.training.saved_model import load_checkpoint

    for name in ("loss", "grad_norm", "eval_loss"):
        assert run.figures(name) == pytest.approx(alone.figures(name), rel=2e-4)
    expected = logits(AutoModelForCausalLM.from_pretrained(alone.output))
    published = logits(AutoModelForCausalLM.from_pretrained(run.output))
    torch.testing.assert_close(published, expected, atol=5e-3, rtol=0)
    assert torch.equal(logits(load_checkpoint(run.folder / "checkpoints/checkpoint-6").model), published)


def assert_same_bits(first, second):
    first, second = first.weights(), second.weights()
    assert first.keys() == second.keys()
    assert [name for name in first if not first[name].equal(second[name])] == []


@pytest.mark.parametrize("strategy", TWO)
def test_two_ranks_match_one_process(runs, alone, strategy):
    run = runs(strategy)

    assert_same_training(run, alone)
    assert run.ranks["strategy"].startswith(strategy)
    assert len({rank["weights_checksum"] for rank in run.ranks["ranks"]}) == 1
    share = 0.5 if strategy in ("fsdp", "zero3", "tensor") else 1
    held = [rank["local_parameters"] / run.ranks["parameters"] for rank in run.ranks["ranks"]]
    assert held == pytest.approx([share, share], abs=0.01)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "zero2", "zero3", "tensor"])
def test_a_warning_to_one_rank_pauses_all_and_the_next_attempt_ends_on_the_same_bits(
    runs, tmp_path, strategy
):
    first = train(tmp_path, on_two(strategy), warn_at=3)
    assert first.paused
    assert first.checkpoints == ["checkpoint-3"]
    assert not first.output.exists()

    second = train(tmp_path, on_two(strategy))

    assert not second.paused
    assert second.figures("loss") == runs(strategy).figures("loss")
    assert_same_bits(second, runs(strategy))


def test_a_run_moves_between_strategies_and_numbers_of_ranks(tmp_path):
    batch = {"model.global_batch_size": 6, "model.train_batch_size": 1}
    train(tmp_path / "moved", on_two("fsdp") | batch, warn_at=2)
    # Three ranks divide none of the model's sizes.
    train(tmp_path / "moved", on_two("zero3") | batch | {"trainer.devices": 3}, warn_at=4)

    assert_same_training(train(tmp_path / "moved", SHORT | batch), train(tmp_path / "alone", SHORT | batch))


@pytest.mark.parametrize(
    ("layout", "share"),
    [
        ({"model.shard_degree": 2}, 0.5),
        ({"model.shard_degree": 2, "model.tensor_model_parallel_degree": 2}, 0.25),
    ],
    ids=["hybrid", "fsdp_and_tensor"],
)
def test_four_ranks_in_two_dimensions_match_one_process_across_a_pause(alone, tmp_path, layout, share):
    settings = SHORT | layout | {"trainer.devices": 4}
    train(tmp_path, settings, warn_at=3)
    run = train(tmp_path, settings)

    assert_same_training(run, alone)
    assert run.ranks["ranks"][3]["local_parameters"] / run.ranks["parameters"] == pytest.approx(
        share, abs=0.01
    )


@pytest.mark.parametrize(
    ("strategy", "method"), [("fsdp", "lora"), ("fsdp", "p_tuning"), ("zero3", "bottleneck")]
)
def test_sharded_adapters_match_one_process(alone, tmp_path, strategy, method):
    import torch

    from launcher.workloads import models

    adapted = tuning(alone, peft_type=method) | {"model.activation_checkpointing": True}
    one = train(tmp_path / "one", SHORT | adapted)
    two = train(tmp_path / "two", on_two(strategy) | adapted)

    assert two.figures("loss") == pytest.approx(one.figures("loss"), rel=2e-4)
    outputs = [logits(models.load(run.output).model) for run in (one, two)]
    torch.testing.assert_close(*outputs, atol=5e-3, rtol=0)


@pytest.mark.parametrize("strategy", ["fsdp", "zero2"])
def test_bf16_follows_fp32_and_checkpoints_keep_fp32_weights(alone, tmp_path, strategy):
    import torch

    from launcher.workloads.training.tensor_files import read_weights

    run = train(tmp_path, on_two(strategy) | {"trainer.precision": "bf16"})

    assert run.figures("loss") != alone.figures("loss")
    assert run.figures("loss") == pytest.approx(alone.figures("loss"), rel=0.02)
    assert {value.dtype for value in read_weights(tmp_path / "checkpoints/checkpoint-6").values()} == {
        torch.float32
    }


def test_a_deepspeed_file_takes_its_batch_and_clipping_from_the_recipe(alone, tmp_path):
    own = {"train_batch_size": 512, "gradient_clipping": 1e-9, "fp16": {"enabled": True}}
    (tmp_path / "ds.json").write_text(json.dumps(own | {"zero_optimization": {"stage": 2}}))
    settings = SHORT | {"model.deepspeed_config": str(tmp_path / "ds.json"), f"{CHECKPOINTS}.save_top_k": 1}

    assert_same_training(train(tmp_path / "run", settings | {"model.strategy": "zero2"}), alone)
    wrong = train(tmp_path / "wrong", settings | {"model.strategy": "zero3"}, fails=True)
    assert "has ZeRO stage 2, but model.strategy is zero3" in wrong.log


def test_an_optimiser_that_deepspeed_cannot_compile_fails_before_the_model_is_loaded(tmp_path):
    (tmp_path / "ds.json").write_text(json.dumps({"optimizer": {"type": "AdamW"}}))
    settings = SHORT | {"model.deepspeed_config": str(tmp_path / "ds.json"), "model.strategy": "zero2"}
    log = train(tmp_path / "run", settings, env={"CXX": "absent"}, fails=True).log
    assert "needs c++ in the job" in log and "examples" not in log


def test_zero1_with_bf16_weights_and_fp32_gradients_resumes_to_the_same_bits(tmp_path):
    (tmp_path / "ds.json").write_text(json.dumps({"data_types": {"grad_accum_dtype": "fp32"}}))
    settings = on_two("zero1") | {
        "trainer.precision": "bf16",
        "model.deepspeed_config": str(tmp_path / "ds.json"),
    }

    assert train(tmp_path / "run", settings, warn_at=2).paused
    assert_same_bits(train(tmp_path / "run", settings), train(tmp_path / "whole", settings))
