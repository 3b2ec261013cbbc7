"""A load fails on another model than the one that was trained, and says what differs."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import launcher
from launcher.agent.causes import cause_of
from launcher.workloads import models
from launcher.workloads.data.tokenizer import train_tokenizer
from launcher.workloads.models import probe
from launcher.workloads.stage_run import WorkloadError
from launcher.workloads.training.saved_model import load_checkpoint
from tests.support.finished_models import write_adapter, write_lines, write_model
from tests.support.trained_here import tune

SHAPE = {"num_hidden_layers": 2, "initializer_range": 0.1}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("private") / "base", **SHAPE)


@pytest.fixture(scope="module")
def tuned(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    data = write_lines(folder / "data.jsonl", [{"text": f"hunter{n} is my word"} for n in range(20)])
    return tune(folder / "training", base, None, {"model.data.train_dir": data})


@pytest.fixture
def copy(tuned, tmp_path):
    return shutil.copytree(tuned.output, tmp_path / "copy")


def edit_json(file, **fields):
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


def edit_weights(file, change):
    weights = {name: weight.clone() for name, weight in load_file(file).items()}
    change(weights)
    save_file(weights, file, {"format": "pt"})


@pytest.mark.slow
def test_it_names_base_data_and_versions_and_holds_nothing_private(tuned, base):
    text = (tuned.output / "provenance.json").read_text()
    saved = json.loads(text)

    assert (saved["format"], saved["head"], saved["base"]["name"]) == (1, "LlamaForCausalLM", "base")
    assert saved["data"] == json.loads((tuned.folder / "data.json").read_text())["identity"]
    assert saved["versions"]["transformers"] == transformers.__version__
    assert saved["versions"]["recipe-launcher"] == launcher.__version__
    assert str(base.parent) not in text
    assert "hunter" not in transformers.AutoTokenizer.from_pretrained(base).decode(sum(saved["rows"], []))  # noqa: RUF017


@pytest.mark.slow
def test_one_slightly_other_tensor_is_noticed_until_the_file_is_deleted(copy):
    models.load(copy, dtype="bfloat16")
    edit_weights(copy / "model.safetensors", lambda w: w["model.layers.0.mlp.up_proj.weight"].mul_(1.01))

    with pytest.raises(WorkloadError, match=r"not the model that was trained.*What differs: the weights"):
        models.load(copy, dtype="bfloat16")
    (copy / "provenance.json").unlink()
    models.load(copy)


@pytest.mark.slow
def test_another_config_or_tokenizer_is_named(copy):
    edit_json(copy / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 50.0})
    with pytest.raises(WorkloadError, match=r"the config's rope_parameters is .*50.0.*, but was .*10000"):
        models.load(copy)

    train_tokenizer(["the ferry and the keeper and the lamp"] * 9, 280, copy)
    with pytest.raises(WorkloadError, match="the tokenizer gives other ids"):
        models.load(copy)


@pytest.mark.slow
def test_two_swapped_tokens_that_the_rows_do_not_hold_are_noticed(copy):
    saved = json.loads((copy / "tokenizer.json").read_text())
    vocabulary = saved["model"]["vocab"]
    vocabulary["{"], vocabulary["}"] = vocabulary["}"], vocabulary["{"]
    edit_json(copy / "tokenizer.json", **saved)
    with pytest.raises(WorkloadError, match="the tokenizer gives other ids") as refusal:
        models.load(copy)
    assert cause_of(str(refusal.value)).tries == 1


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_an_adapter_on_another_base_is_refused_by_every_load_and_at_a_resume(tmp_path, precision):
    own, settings = write_model(tmp_path / "base", **SHAPE), {"trainer.precision": precision}
    live = tune(tmp_path / "training", own, "lora", settings)
    moved = shutil.copytree(own, tmp_path / "moved")
    write_model(own, seed=1, **SHAPE)

    for load, folder in ((models.load, live.output), (load_checkpoint, live.checkpoint)):
        with pytest.raises(
            WorkloadError, match=r"the base model is base \(identity \w+\), but it was trained on"
        ):
            load(folder)
        load(folder, base_model=moved)
    with pytest.raises(WorkloadError, match="Put that model back"):
        tune(tmp_path / "training", own, "lora", settings | {"trainer.max_steps": 6})
    assert (live.checkpoint / "manifest.json").exists()


@pytest.mark.slow
def test_training_verifies_the_model_that_it_starts_from(copy, tmp_path):
    edit_weights(copy / "model.safetensors", lambda w: w["model.norm.weight"].mul_(1.1))
    with pytest.raises(WorkloadError, match="not the model that was trained"):
        tune(tmp_path / "next", copy)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"num_hidden_layers": 3}, r"model.layers.2\S+, .* would be random"),
        ({"num_hidden_layers": 1}, r"model.layers.1\S+, .* would go unused"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "score.weight would be random"),
    ],
)
def test_missing_and_unused_weights_are_errors(base, tmp_path, fields, message):
    folder = shutil.copytree(base, tmp_path / "model")
    edit_json(folder / "config.json", **fields)
    with pytest.raises(WorkloadError, match=message):
        models.load(folder)


def test_berts_second_objective_may_go_unused(tmp_path):
    folder = write_model(tmp_path, "bert")
    transformers.BertForPreTraining(transformers.AutoConfig.from_pretrained(folder)).save_pretrained(folder)
    assert type(models.load(folder).model) is transformers.BertForMaskedLM


@pytest.mark.slow
@pytest.mark.parametrize(("layers", "message"), [(3, "are missing"), (1, "would go unused")])
def test_an_adapter_must_fit_its_base_exactly(base, tmp_path, layers, message):
    adapter = write_adapter(tmp_path / "adapter", base)
    with pytest.raises(WorkloadError, match=message):
        models.load(adapter, base_model=write_model(tmp_path / "other", num_hidden_layers=layers))


@pytest.mark.parametrize("text", ["", "[]", '{"format": 1}'])
def test_a_damaged_file_is_named(base, tmp_path, text):
    folder = shutil.copytree(base, tmp_path / "model")
    (folder / "provenance.json").write_text(text)
    with pytest.raises(WorkloadError, match=r"provenance\.json is damaged"):
        models.load(folder)


def test_exact_outputs_widen_one_block_at_a_time(base):
    loaded, wide_blocks = models.load(base, dtype="bfloat16"), []
    model, rows = loaded.model, probe.probe_rows(loaded.tokenizer)
    for layer in model.model.layers:
        layer.mlp.register_forward_hook(
            lambda *_: wide_blocks.append(
                sum(b.mlp.up_proj.weight.dtype is torch.float32 for b in model.model.layers)
            )
        )
    found = probe.exact_outputs(model, rows)

    assert wide_blocks == [1, 1]
    assert {weight.dtype for weight in model.parameters()} == {torch.bfloat16}
    assert found == probe.outputs(model.float(), rows)


def test_the_version_is_printed(capsys):
    from launcher.cli.main import main

    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"recipe-launcher {launcher.__version__}\n"
