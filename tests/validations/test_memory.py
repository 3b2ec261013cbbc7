"""The estimate against its references: transformers' counts, PyTorch's memory tracker, and the ZeRO paper."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest

from launcher.cli.fit import fit
from launcher.config import catalogue
from tests.support.driver import ROOT
from validations.memory.estimate import estimate, model_states
from validations.memory.load import Adapter, Load
from validations.memory.model_types import UnknownArchitectureError, read_architecture

LLAMA = read_architecture(catalogue.models_of("llama")["7b"]["architecture"])
SIZES = {"vocab_size": 101, "hidden_size": 48, "num_hidden_layers": 3, "num_attention_heads": 4}
DECODER = {**SIZES, "intermediate_size": 80, "num_key_value_heads": 2, "pad_token_id": 0}


@pytest.mark.parametrize(
    ("strategy", "gigabytes"), [("ddp", 120), ("zero1", 31.4), ("zero2", 16.6), ("zero3", 1.9)]
)
def test_model_states_are_those_of_the_zero_paper(strategy, gigabytes):
    load = Load(LLAMA, rows=1, width=1, strategy=strategy, ranks=64)
    assert round(sum(model_states(load, 7.5e9)) / 1e9, 1) == gigabytes
    assert estimate(load).model_states / LLAMA.parameters == pytest.approx(gigabytes / 7.5, rel=0.02)


def test_quantising_shrinks_the_frozen_linear_layers_alone():
    def weights(method):
        return estimate(Load(LLAMA, 1, 512, adapter=Adapter(method, rank=1))).parts["weights"] / 1e9

    assert [round(weights(method), 1) for method in ("lora", "qlora_8bit", "qlora_4bit")] == [13.5, 7.0, 3.9]


@pytest.mark.parametrize(("strategy", "size"), [("ddp", 4), ("fsdp", 4 / 8), ("zero3", 2 / 8)])
def test_towers_cost_their_weights_and_nothing_else(strategy, size):
    whole = read_architecture(catalogue.models_of("gemma3")["4b"]["architecture"])
    load = Load(whole, 1, 512, strategy=strategy, ranks=8, shard_degree=8 if strategy == "fsdp" else 1)
    with_towers, alone = estimate(load), estimate(replace(load, model=replace(whole, towers=0)))
    assert with_towers.parts == alone.parts | {"weights": alone.parts["weights"] + size * whole.towers}
    assert (with_towers.parameters, with_towers.trained_parameters) == (4_300_079_472, 3_880_263_168)


def test_a_reference_model_costs_nothing_where_turning_the_adapter_off_gives_it():
    load = Load(LLAMA, 2, 512, objective="dpo", has_reference=True)
    assert estimate(load).parts["further_models"] == 2 * LLAMA.parameters
    assert estimate(replace(load, adapter=Adapter("lora"))).parts["further_models"] == 0


@pytest.mark.parametrize(
    "change", [{"hidden_size": None}, {"hidden_size": "48"}, {"num_attention_heads": 0}, {"model_type": []}]
)
def test_a_config_that_cannot_be_sized_says_which_field(change):
    with pytest.raises(UnknownArchitectureError, match=next(iter(change))):
        read_architecture({"model_type": "llama", **DECODER, **change})


def test_the_estimate_imports_neither_the_launcher_nor_torch():
    code = "import sys, validations.memory.verdict, validations.memory.model_types; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True
    )
    assert not {"launcher", "torch"} & set(loaded.stdout.split())


@pytest.mark.slow
@pytest.mark.parametrize(
    "chosen",
    [
        (
            "gpt2/124m_lora",
            "llama3/1b_dpo",
            "t5/small_pretrain",
            "llama3/1b_lora devices=1 batch=4",
            "nemotron/9b_lora",
        ),
        pytest.param(
            ("glm/4.7-flash", "qwen3.5/9b", "qwen3.5/4b", "gemma3/4b", "gemma4/26b", "nemotron3/120b"),
            marks=pytest.mark.campaign,
        ),
        pytest.param(("gpt_oss/", "llama/7b", "llama3/1b_pretrain"), marks=pytest.mark.campaign),
    ],
    ids=["small", "hybrids_and_towers", "large"],
)
def test_the_estimate_is_within_a_tenth_of_the_memory_tracker(chosen):
    """In a process of its own, since it fakes the process group. docs/benchmarks.md has all the rows."""
    command = [sys.executable, ROOT / "benchmarks/memory.py", *chosen]
    rows = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()[2:]
    assert len(rows) == len(chosen)
    assert all(abs(float(row.split("|")[-2].strip(" %"))) < 10 for row in rows), rows


@pytest.mark.parametrize(
    ("overrides", "has_mask"),
    [
        ([], False),
        (["recipes.model.train_batch_size=1"], True),
        (["recipes.model.attn_implementation=sdpa"], True),
        (["recipes.model.config_overrides.attention_dropout=0.1"], True),
        (["recipes.trainer.precision=fp32"], True),
        (["instance_type=g4dn.metal"], True),
    ],
)
def test_a_mask_is_counted_only_where_attention_needs_one(capsys, overrides, has_mask):
    """A mask grows with the square of the width, and all else with the width."""

    def activations(width):
        keys = ["recipes.model.activation_checkpointing=false", f"recipes.model.max_context_width={width}"]
        fit(["recipes=llama3/1b_finetune", "instance_type=p5.48xlarge", *keys, *overrides, "--json"])
        return json.loads(capsys.readouterr().out)["breakdown"]["activations"]

    assert (activations(16384) > 2.05 * activations(8192)) == has_mask
