import json
import math

import pytest
import torch
import transformers
import yaml

from launcher.agent.files import write_json
from launcher.stages.evaluation.stages import LossSettings
from launcher.workloads.evaluation import subjects
from launcher.workloads.evaluation.loss import evaluate
from launcher.workloads.stage_run import WorkloadError
from tests.support.finished_models import (
    results,
    run_stage,
    tokenizer,
    write_adapter,
    write_lines,
    write_model,
)

TEXTS = ["The for statement loops.", "A class.", "Names refer to objects, and are bound by assignment."]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), initializer_range=0.3)


@pytest.fixture
def measure(tmp_path):
    texts = write_lines(tmp_path / "texts.jsonl", ({"text": text} for text in TEXTS))

    def run(source, **settings):
        settings.setdefault("data", {"val_dir": texts})
        return results(run_stage(evaluate, LossSettings, tmp_path / "evaluation", source, **settings))

    return run


def reference_loss(folder, rows):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    total = sum(
        model(torch.tensor([ids]), labels=torch.tensor([ids])).loss.item() * (len(ids) - 1) for ids in rows
    )
    return total / sum(len(ids) - 1 for ids in rows)


def prepared(folder, ids, words):
    words.save_pretrained(folder / "tokenizer")
    (folder / "validation").mkdir()
    (folder / "validation/a.bin").write_bytes(torch.tensor(ids, dtype=torch.uint16).numpy().tobytes())
    write_json(folder / "dataset.json", {"sequence_length": 8, "dtype": "uint16", "shards": ["a"]})
    return str(folder)


@pytest.mark.parametrize("batch_size", [1, 3])
def test_the_loss_is_transformers_own_mean_over_tokens(model, measure, tmp_path, batch_size):
    rows = [[*tokenizer()(text)["input_ids"], tokenizer().eos_token_id] for text in TEXTS]
    figures = measure(model, batch_size=batch_size)["metrics"]
    assert figures["loss"] == pytest.approx(reference_loss(model, rows), abs=1e-5)
    assert figures["perplexity"] == pytest.approx(math.exp(figures["loss"]))
    line = json.loads((tmp_path / "evaluation/metrics.jsonl").read_text())
    assert (line["loss"], line["tokens"]) == (figures["loss"], sum(map(len, rows)) - 3)


def test_it_takes_the_model_and_the_held_out_split_of_earlier_stages(model, measure, tmp_path, monkeypatch):
    ids = list(range(10, 26))
    monkeypatch.setenv("LAUNCHER_INPUT_MODEL", str(model))
    monkeypatch.setenv("LAUNCHER_INPUT_DATA", prepared(tmp_path / "data", ids, tokenizer()))
    monkeypatch.setenv("LAUNCHER_HEARTBEAT_FILE", str(tmp_path / "beat"))
    expected = reference_loss(model, [ids[:8], ids[8:]])
    assert measure(None, data={})["metrics"]["loss"] == pytest.approx(expected, abs=1e-5)
    assert (tmp_path / "beat").exists()


def test_tokens_of_another_tokenizer_are_refused(model, measure, tmp_path):
    other = transformers.AutoTokenizer.from_pretrained(model)
    other.add_tokens(["unheard-of"])
    with pytest.raises(WorkloadError, match="another tokenizer"):
        measure(model, data={"val_dir": prepared(tmp_path / "data", [5] * 16, other)})


def test_with_no_data_it_uses_the_python_reference_and_says_so(model, measure):
    report = measure(model, data={"val_share": 0.1}, limit=1)
    assert report["data"] == ["builtin:python_reference"]
    assert report["metrics"]["tokens"] > 10


@pytest.mark.parametrize("method", ["lora", "prompt", "bottleneck"])
@pytest.mark.slow
def test_an_adapter_is_measured_beside_its_base_model(model, measure, tmp_path, method):
    alone = measure(model)["metrics"]
    report = measure(write_adapter(tmp_path / "adapter", model, method), compare_with_base=True)
    assert report["base"] == {"model": str(model), "metrics": alone}
    assert abs(report["metrics"]["loss"] - alone["loss"]) > 1e-3


@pytest.mark.slow
def test_the_base_of_a_whole_model_is_where_its_training_began(model, measure, tmp_path, capsys):
    trained = write_model(tmp_path / "training/output", seed=1)
    assert "base" not in measure(trained, compare_with_base=True)
    assert "Set model.base_model_name_or_path" in capsys.readouterr().err

    def base_after(start):
        (tmp_path / "training/config.yaml").write_text(yaml.safe_dump({"trainer": {}, "model": start}))
        return measure(trained, compare_with_base=True)["base"]

    assert base_after({"hf_model_name_or_path": str(model)})["metrics"] == measure(model)["metrics"]
    untrained = base_after({"architecture": {"model_type": "llama"}})
    assert untrained["model"] == "untrained"
    assert untrained["metrics"]["perplexity"] == pytest.approx(len(tokenizer()), rel=0.1)


@pytest.mark.parametrize("model_type", ["t5", "bert"])
@pytest.mark.slow
def test_masked_and_sequence_to_sequence_models_get_the_same_masks_each_time(measure, tmp_path, model_type):
    folder = write_model(tmp_path / "model", model_type)
    first, second = (measure(folder, batch_size=size)["metrics"] for size in (1, 3))
    assert first == pytest.approx(second, rel=1e-4)
    assert first["tokens"] > 3


def test_a_width_beyond_the_models_is_refused(model, measure):
    with pytest.raises(WorkloadError, match="the model takes 64 tokens"):
        measure(model, max_context_width=65)


def test_a_model_spreads_over_the_gpus_only_if_it_is_too_large_for_one():
    def devices(layers, gpus):
        config = transformers.LlamaConfig(num_hidden_layers=layers)
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        return subjects.plan_devices(model, [8 * 2**30] * gpus)

    assert devices(4, gpus=4) == {"": 0}
    spread = devices(32, gpus=4)
    assert set(spread.values()) == {0, 1, 2, 3}
    assert {f"model.layers.{number}" for number in range(32)} <= set(spread)
