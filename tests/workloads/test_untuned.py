"""Towers and unloaded weights on the rarer ways: damage, others' adapters, shards, quantised sources, the hub."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file

from launcher.settings.export import ConversionSettings, ExportSettings
from launcher.workloads import models
from launcher.workloads.conversion import convert
from launcher.workloads.export.__main__ import export
from launcher.workloads.stage_run import WorkloadError
from tests.support.families import (
    UNLOADED,
    assert_whole,
    load_plainly,
    publish,
    stored,
    tuning,
    untuned,
)
from tests.support.finished_models import logits, run_stage
from tests.support.training_runs import train

pytestmark = pytest.mark.slow

WIDE = {"model": {"dtype": "float32"}}


def converted(folder, source, **settings):
    return run_stage(convert, ConversionSettings, folder, source, **settings)


def foreign_adapter(folder, model):
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    (adapted := peft.get_peft_model(model, config)).save_pretrained(folder)
    return adapted.merge_and_unload()


@pytest.mark.parametrize("damage", ["changed", "lost"])
def test_a_result_whose_untuned_weights_differ_is_refused(tmp_path, damage):
    output = converted(tmp_path / "a", publish(tmp_path, "qwen3_5"))
    tensors = {name: value.clone() for name, value in stored(output).items()}
    if damage == "lost":
        del tensors[UNLOADED["qwen3_5"]]
    else:
        tensors["model.visual.pos_embed.weight"][0, 0] += 1
    save_file(tensors, output / "model.safetensors", {"format": "pt"})
    with pytest.raises(WorkloadError, match="does not have the towers and unloaded weights"):
        models.load(output)


def test_an_adapter_that_was_tuned_on_images_elsewhere_keeps_its_change_to_the_tower(tmp_path):
    base = publish(tmp_path, "gemma3")
    theirs = foreign_adapter(tmp_path / "adapter", load_plainly(base, dtype=torch.float32))
    ours = load_plainly(converted(tmp_path / "a", tmp_path / "adapter", **WIDE))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=0.01, rtol=0.01)


def test_an_adapter_for_the_language_model_alone_still_merges(tmp_path):
    base = publish(tmp_path, "qwen3_5")
    alone = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    theirs = foreign_adapter(tmp_path / "adapter", alone)
    ours = load_plainly(converted(tmp_path / "a", tmp_path / "adapter", **WIDE))
    torch.testing.assert_close(logits(ours), logits(theirs), atol=1e-3, rtol=1e-3)


def test_shards_and_files_in_parts_carry_them(tmp_path):
    base, parts = publish(tmp_path, "gemma3"), tmp_path / "parts"
    load_plainly(base).save_pretrained(parts, max_shard_size="100KB")
    models.load_tokenizer(base).save_pretrained(parts)
    shards = converted(tmp_path / "a", parts, tensor_parallel_size=2)
    assert untuned(converted(tmp_path / "b", shards, **WIDE)) == untuned(parts) != {}


def test_a_model_in_fp8_is_widened_and_its_quantised_spare_layer_is_named(tmp_path):
    base = publish(tmp_path, "deepseek_v3")
    tensors = {name: value.clone() for name, value in stored(base).items()}
    for name in [name for name in tensors if "_proj" in name]:
        tensors[name] = (tensors[name] * 4).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = torch.full((1, 1), 0.25)
    save_file(tensors, base / "model.safetensors", {"format": "pt"})
    config = json.loads((base / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    (base / "config.json").write_text(json.dumps(config))
    trained = train(tmp_path / "stage", tuning(base, **{"model.optim.lr": 1e-4}))
    assert "warning: the result lacks model.layers.61.eh_proj.weight" in trained.log
    name = "model.layers.1.mlp.experts.0.up_proj.weight"
    for output in (trained.output, converted(tmp_path / "a", base)):
        torch.testing.assert_close(stored(output)[name].float(), tensors[name].float() / 4, atol=1e-3, rtol=0)
        load_plainly(output)


@pytest.mark.campaign
def test_the_hubs_processor_files_come_along(launcher):
    from tests.support.file_server import serve

    base = publish(launcher.folder, "qwen3_5")
    (launcher.folder / "hub/team").mkdir(parents=True)
    settings = tuning(base, **{"model.hf_model_name_or_path": "team/model"})
    base = base.rename(launcher.folder / "hub/team/model")
    with serve(launcher.folder / "hub") as hub:
        run = launcher.online().launch(
            *("recipes=tiny/pretrain", "stages=[training,export]", "max_restarts=0"),
            *(f"recipes.{key}={json.dumps(value)}" for key, value in settings.items() if "sched" not in key),
            "recipes.model.optim.sched.warmup_steps=0",
            env={"HF_ENDPOINT": hub.url, "HF_HOME": str(launcher.folder / "cache")},
        )
    assert_whole(run / "export/output", base)


def test_an_override_reaches_the_language_model(tmp_path):
    base = publish(tmp_path, "gemma3")
    overrides = {"attention_dropout": 0.25, "text_config": {"sliding_window": 5}}
    text = models.load_config(base, overrides).text_config
    assert (text.attention_dropout, text.sliding_window, text.hidden_size) == (0.25, 5, 64)
    with pytest.raises(WorkloadError, match="sliding_widow: a gemma3_text config has no such field"):
        models.load_config(base, {"sliding_widow": 5})


@pytest.mark.campaign
@pytest.mark.parametrize("family", ["gemma4_shared", "qwen3_5"])
def test_new_tokens_grow_the_language_model_alone(tmp_path, family):
    base, tokens = publish(tmp_path, family), [f"<|new{number}|>" for number in range(12)]
    trained = train(tmp_path / "stage", tuning(base, **{"model.data.special_tokens": tokens}))
    assert untuned(trained.output) == untuned(base)
    assert (
        load_plainly(trained.output).config.text_config.vocab_size
        == len(models.load_tokenizer(trained.output))
        > 312
    )


@pytest.mark.campaign
def test_onnx_holds_the_language_model(tmp_path):
    output = run_stage(export, ExportSettings, tmp_path / "a", publish(tmp_path, "gemma3"), formats=["onnx"])
    assert [1, 300] in json.loads((output / "onnx/check.json").read_text())["shapes"]


@pytest.mark.parametrize("kind", ["onnx", "gguf"])
def test_a_format_that_cannot_hold_the_model_is_refused_before_the_queue(launcher, kind):
    launcher.write("model/config.json", '{"model_type": "qwen3_5", "text_config": {}}')
    model = f"export.model.hf_model_name_or_path={launcher.folder / 'model'}"
    refusal = launcher.refused("stages=[export]", model, f"export.formats=[{kind}]")
    assert f"{kind} cannot be written for a qwen3_5 model" in refusal
