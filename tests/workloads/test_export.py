import json
import re
from contextlib import chdir

import pytest
import torch
import transformers
import yaml

from launcher.settings.export import ExportSettings
from launcher.workloads import models
from launcher.workloads.export.__main__ import export
from launcher.workloads.stage_run import WorkloadError
from tests.support.finished_models import logits, run_stage, write_adapter, write_lines, write_model


@pytest.fixture
def run(tmp_path):
    """A run that has tuned and evaluated an adapter."""
    write_adapter(tmp_path / "peft/output", write_model(tmp_path / "private/base"))
    data = {"train_dir": "https://me:hunter2@data.example/pairs.jsonl?signature=hunter3"}
    model = {"hf_model_name_or_path": "owner/base", "hf_access_token": "hunter4", "data": data}
    model |= {"optim": {"lr": 0.003}, "peft": {"peft_type": "lora"}}
    (tmp_path / "peft/config.yaml").write_text(
        yaml.safe_dump({"trainer": {"args": {"x": "hunter5"}}, "model": model})
    )
    write_lines(tmp_path / "peft/metrics.jsonl", [{"step": 1, "loss": 5.0}, {"step": 20, "loss": 1.25}])
    stages = [{"name": "export", "depends_on": ["peft", "scores"]}]
    (tmp_path / "run.json").write_text(json.dumps({"name": "My model", "stages": stages}))
    evaluated(tmp_path, tmp_path / "peft/output")
    return tmp_path


def evaluated(run, model):
    (run / "scores/output").mkdir(parents=True, exist_ok=True)
    (run / "scores/config.yaml").write_text("compare_with_base: true")
    report = {"model": str(model), "data": [str(run / "private/held.jsonl")], "metrics": {"perplexity": 7.5}}
    report["base"] = {"model": "owner/base", "metrics": {"perplexity": 300.0}}
    (run / "scores/output/results.json").write_text(json.dumps(report))


def exported(folder, source, **settings):
    return run_stage(export, ExportSettings, folder / "export", source, **settings)


def test_an_adapter_becomes_a_plain_folder_whose_card_tells_its_story_and_no_secret(run):
    output = exported(run, run / "peft/output", card={"license": "mit"}, model={"dtype": "float32"})
    model = transformers.AutoModelForCausalLM.from_pretrained(output)
    torch.testing.assert_close(logits(model), logits(models.load(run / "peft/output").model))
    assert model.config.architectures == ["LlamaForCausalLM"]
    assert {"tokenizer.json", "generation_config.json", "model.safetensors"} <= {
        f.name for f in output.iterdir()
    }
    assert (output / "model.safetensors").stat().st_mode == (output / "config.json").stat().st_mode
    card = (output / "README.md").read_text()
    header = yaml.safe_load(card.split("---")[1])
    assert (header["license"], header["base_model"]) == ("mit", "owner/base")
    for fact in (
        "# My model",
        "| Method | lora |",
        "| 0.003 |",
        "| Steps | 20 |",
        "| 1.25 |",
        "pairs.jsonl at data.example",
    ):
        assert fact in card
    assert "| Metric | This model | owner/base |" in card and "| perplexity | 7.5 | 300 |" in card
    assert "hunter" not in card
    assert str(run) not in card


def test_the_card_leaves_out_the_figures_of_another_model(run):
    evaluated(run, run / "private/base")
    assert "perplexity" not in (exported(run, run / "peft/output") / "README.md").read_text()


def test_with_no_run_folder_the_card_says_what_it_lacks(tmp_path):
    output = exported(tmp_path, write_model(tmp_path / "model"))
    assert "No record of the training" in (output / "README.md").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["llama", "t5", "bert"])
def test_onnx_logits_match_pytorchs_on_an_unseen_shape(tmp_path, model_type):
    import onnxruntime

    source = write_model(tmp_path / "model", model_type)
    output = exported(tmp_path, source, formats=["huggingface", "onnx"])
    ids = torch.arange(5, 5 + 4 * 23).view(4, 23)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    inputs |= {"decoder_input_ids": ids[:, :3].contiguous()} if model_type == "t5" else {}
    session = onnxruntime.InferenceSession(output / "onnx/model.onnx")
    (theirs,) = session.run(["logits"], {name: value.numpy() for name, value in inputs.items()})
    assert (torch.from_numpy(theirs) - models.load(source).model(**inputs).logits).abs().max() < 1e-4
    assert json.loads((output / "config.json").read_text())["use_cache"] is True


@pytest.mark.slow
def test_a_graph_outside_the_tolerance_is_set_aside(tmp_path):
    with pytest.raises(WorkloadError, match="differ from PyTorch's"):
        exported(tmp_path, write_model(tmp_path / "model"), formats="onnx", onnx={"tolerance": 1e-12})
    assert not (tmp_path / "export/output/onnx").exists()
    assert (tmp_path / "export/output/onnx-rejected/model.onnx").exists()


def run_the_cards_example(output):
    """Returns the variables that the example leaves."""
    (code,) = re.findall(r"(?ms)^```python\n(.*?)^```$", (output / "README.md").read_text())
    with chdir(output):
        exec(code, variables := {})
    return variables


def test_the_cards_example_chats_with_the_system_prompt_of_the_tuning(tmp_path):
    source, system = write_model(tmp_path / "model"), 'Say "é🙂".\n```\n\\n {x}'
    file = source / "tokenizer_config.json"
    file.write_text(
        json.dumps(json.loads(file.read_text()) | {"system_prompt": system, "prompt_format": "chat"})
    )
    left = run_the_cards_example(exported(tmp_path, source))
    assert (
        left["tokenizer"]
        .decode(left["output"][0])
        .startswith(f"system:\n{system}\nuser:\nHello!\nassistant:\n")
    )


@pytest.mark.parametrize("model_type", ["llama", "t5"])
def test_the_cards_example_continues_a_text_where_there_is_no_chat(tmp_path, model_type):
    source = write_model(tmp_path / "model", model_type)
    (source / "chat_template.jinja").unlink()
    left = run_the_cards_example(exported(tmp_path, source))
    assert "messages" not in left
    assert left["output"].shape[1] > 1


def write_classifier(folder, model_type, labels):
    source = write_model(folder / "model", model_type)
    names = {"id2label": dict(enumerate(labels)), "label2id": {name: n for n, name in enumerate(labels)}}
    model = transformers.AutoModelForSequenceClassification.from_pretrained(source, **names)
    model.save_pretrained(source)
    return source, model.eval()


@pytest.mark.parametrize("labels", [["score"], ["spam", "ham", "unsure"]])
def test_a_classifiers_card_shows_how_to_classify(tmp_path, capsys, labels):
    source, model = write_classifier(tmp_path, "llama", labels)
    output = exported(tmp_path, source)
    assert "pipeline_tag: text-classification" in (output / "README.md").read_text()
    words = run_the_cards_example(output)["tokenizer"]
    scores = model(**words("Some text.", return_tensors="pt")).logits[0]
    printed = capsys.readouterr().out.splitlines()[-1]
    if len(labels) > 1:
        assert f"'label': '{labels[scores.argmax()]}'" in printed
    else:
        assert float(printed) == pytest.approx(scores.item(), abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["llama", "bert"])
def test_a_classifiers_graph_has_its_head(tmp_path, model_type):
    import onnxruntime

    source, model = write_classifier(tmp_path, model_type, ["spam", "ham", "unsure"])
    session = onnxruntime.InferenceSession(exported(tmp_path, source, formats="onnx") / "onnx/model.onnx")
    ids = torch.tensor([[5, 6, 7, 8], [9, 10, model.config.pad_token_id, model.config.pad_token_id]])
    inputs = {"input_ids": ids, "attention_mask": (ids != model.config.pad_token_id).long()}
    (theirs,) = session.run(["logits"], {name: value.numpy() for name, value in inputs.items()})
    torch.testing.assert_close(torch.from_numpy(theirs), model(**inputs).logits)
