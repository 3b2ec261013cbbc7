"""Whichever way a model leaves, plain transformers and PEFT get the outputs of the model that was trained."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

from launcher.settings.export import ConversionSettings, ExportSettings
from launcher.stages.evaluation.stages import LossSettings
from launcher.workloads import models
from launcher.workloads.conversion import convert
from launcher.workloads.evaluation.loss import evaluate
from launcher.workloads.export.__main__ import export
from launcher.workloads.stage_run import WorkloadError
from launcher.workloads.training.saved_model import load_checkpoint
from tests.support.finished_models import results, run_stage, write_model
from tests.support.trained_here import distance, outputs, tune

pytestmark = pytest.mark.slow

WIDE = {"hidden_size": 64, "intermediate_size": 64, "initializer_range": 0.1}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("base"), **WIDE)


def plain(folder, base=None, method=None, reward=False):
    """With no code of ours."""
    import peft

    kind = transformers.AutoModelForSequenceClassification if reward else transformers.AutoModelForCausalLM
    if not (folder / "adapter_config.json").exists():
        return kind.from_pretrained(folder)
    options = {"num_labels": 1} if reward else {}
    if method in ("qlora_4bit", "qlora_8bit"):
        bits = {
            f"load_in_{method[-4:]}": True,
            "bnb_4bit_quant_type": "nf4",
            "bnb_4bit_use_double_quant": True,
        }
        options = {"quantization_config": transformers.BitsAndBytesConfig(**bits), "device_map": "cpu"}
    return peft.PeftModel.from_pretrained(kind.from_pretrained(base, **options), folder)


def converted(folder, source, **settings):
    return run_stage(convert, ConversionSettings, folder / "conversion", source, **settings)


def exported(folder, source, **settings):
    return run_stage(export, ExportSettings, folder / "export", source, **settings)


@pytest.mark.parametrize(
    ("method", "reward"),
    [
        *((method, False) for method in (None, "lora", "dora", "qlora_4bit", "qlora_8bit", "ia3")),
        *((method, False) for method in ("prompt_tuning", "p_tuning", "prefix_tuning", "bottleneck")),
        *((method, True) for method in (None, "lora")),
    ],
)
def test_each_way_out_gives_the_trained_outputs(base, tmp_path, method, reward):
    live = tune(tmp_path / "training", base, method, reward=reward)
    exact = 0.05 if "qlora" in str(method) else 1e-3

    def lost(folder):
        # No other library has bottleneck adapters.
        return live.lost_share(
            models.load(folder).model if method == "bottleneck" else plain(folder, base, method, reward)
        )

    assert lost(live.output) < exact
    as_it_is = {"merge_adapter": False} if method else {"model": {"dtype": "float32"}}
    assert lost(converted(tmp_path, live.checkpoint, **as_it_is)) < exact
    if method not in ("prompt_tuning", "p_tuning", "prefix_tuning", "bottleneck"):
        assert lost(converted(tmp_path, live.checkpoint, model={"dtype": "float32"})) < exact
        assert lost(exported(tmp_path, live.output)) < 0.1


def test_an_adapter_keeps_the_config_that_it_was_trained_with(base, tmp_path):
    rope = {"rope_type": "linear", "factor": 4.0, "rope_theta": 10000.0}
    live = tune(tmp_path / "training", base, "lora", {"model.config_overrides.rope_parameters": rope})

    model = plain(exported(tmp_path, live.output))
    assert model.config.rope_parameters["rope_type"] == "linear"
    assert live.lost_share(model) < 0.1


@pytest.mark.parametrize("method", ["lora", None])
def test_an_export_is_as_narrow_as_keeps_the_tuning(base, tmp_path, method):
    narrow = converted(tmp_path / "narrow", base, model={"dtype": "bfloat16"})
    slight = tune(tmp_path / "slight", narrow, method, {"model.optim.lr": 1e-5})
    strong = tune(tmp_path / "strong", narrow, method)

    assert plain(exported(tmp_path, strong.output)).dtype is torch.bfloat16
    model = plain(exported(tmp_path, slight.output))
    assert model.dtype is torch.float32
    assert slight.lost_share(model) < 0.1
    with pytest.raises(WorkloadError, match=r"in bfloat16 the result keeps only \d+% .* min_kept_share"):
        exported(tmp_path, slight.output, model={"dtype": "bfloat16"})
    assert slight.lost_share(plain(tmp_path / "export/output").float()) > 0.1
    exported(tmp_path, slight.output, model={"dtype": "bfloat16"}, min_kept_share=0)


@pytest.mark.parametrize("targets", [["q_proj", "lm_head"], ["embed_tokens"]])
def test_an_adapter_on_tied_embeddings_merges(tmp_path, targets):
    tied = write_model(tmp_path / "tied", tie_word_embeddings=True, **WIDE)
    live = tune(tmp_path / "training", tied, "lora", {"model.peft.target_modules": targets})

    assert live.lost_share(plain(converted(tmp_path, live.output, model={"dtype": "float32"}))) < 1e-3


def test_a_merge_that_goes_wrong_fails_and_keeps_its_files(base, tmp_path, monkeypatch):
    from peft.tuners.lora import Linear

    live = tune(tmp_path / "training", base, "lora")
    delta = Linear.get_delta_weight
    monkeypatch.setattr(Linear, "get_delta_weight", lambda *arguments: delta(*arguments) / 2)
    with pytest.raises(WorkloadError, match="keeps only"):
        converted(tmp_path, live.output)
    assert (tmp_path / "conversion/output/model.safetensors").exists()


def test_a_classifier_from_elsewhere_keeps_its_head(base, tmp_path):
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=3)
    classifier.save_pretrained(write_model(tmp_path / "classifier"))

    output = exported(tmp_path, tmp_path / "classifier")
    assert torch.equal(outputs(plain(output, reward=True)), outputs(classifier))
    assert "AutoModelForSequenceClassification" in (output / "README.md").read_text()


@pytest.mark.parametrize("method", [None, "ia3"])
def test_a_stage_trains_on_from_an_adapter(base, tmp_path, method):
    first = tune(tmp_path / "first", base, "lora")
    second = tune(tmp_path / "second", first.output, method)

    assert distance(second.before, first.after) < 1e-4
    moved = shutil.move(second.output, tmp_path / "moved")
    assert second.lost_share(plain(exported(tmp_path, moved))) < 0.1


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The hub's cache, offline, with two commits of team/model. Returns a way to move a branch."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    repository = tmp_path / "hub/models--team--model"
    for seed in (1, 2):
        write_model(repository / "snapshots" / (str(seed) * 40), seed=seed, **WIDE)
    (repository / "refs").mkdir()
    return lambda branch, seed: (repository / "refs" / branch).write_text(str(seed) * 40)


def test_later_stages_and_a_resume_stay_at_the_commit_that_was_trained_on(hub, tmp_path):
    hub("main", 2)
    hub("v1", 1)
    settings = {"model.revision": "v1", "model.optim.sched.name": "constant"}
    whole = tune(tmp_path / "whole/training", "team/model", "lora", settings)
    tune(tmp_path / "run/training", "team/model", "lora", settings | {"trainer.max_steps": 2})
    hub("v1", 2)
    # As on a back end that brings a job only its checkpoints.
    shutil.copytree(tmp_path / "run/training/checkpoints", tmp_path / "elsewhere/training/checkpoints")
    resumed = tune(tmp_path / "elsewhere/training", "team/model", "lora", settings)
    sibling = tune(tmp_path / "run/peft", "team/model", "lora", settings)

    assert distance(resumed.after, whole.after) < 1e-5
    assert distance(sibling.before, whole.before) == 0
    assert whole.lost_share(plain(exported(tmp_path, resumed.output))) < 0.1
    data = {"train_dir": "builtin:python_reference", "max_lost_share": 1}

    def loss(source, **more):
        return results(
            run_stage(evaluate, LossSettings, tmp_path / "evaluation", source, data=data, limit=4, **more)
        )

    first_commit = next(tmp_path.glob("hub/*/snapshots/1*"))
    assert loss(resumed.output, compare_with_base=True)["base"]["metrics"] == loss(first_commit)["metrics"]
    assert json.loads((resumed.output / "provenance.json").read_text())["base"]["commit"] == "1" * 40


@pytest.mark.parametrize("family", ["gemma2", "t5", "bert", "gpt2", "rwkv", "mixtral"])
def test_a_slight_adapter_on_a_narrow_base_of_any_family_is_exported(tmp_path, family):
    own = {"head_dim": 8, "hidden_size": 40} if family == "gemma2" else {}
    narrow = converted(tmp_path, write_model(tmp_path / "base", family, **own), model={"dtype": "bfloat16"})
    settings = {"model.optim.lr": 1e-5, "trainer.precision": "bf16"}
    settings |= {"model.peft.target_modules": ["q_proj"]} if family == "mixtral" else {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tests.support.trained_here.outputs", lambda model: None)
        live = tune(tmp_path / "training", narrow, "lora", settings)

    weights = load_file(exported(tmp_path, live.output) / "model.safetensors")
    assert {weight.dtype for weight in weights.values()} == {torch.float32}


@pytest.mark.parametrize(("method", "reward"), [("lora", True), ("bottleneck", False), (None, False)])
def test_folders_without_a_provenance_load_all_the_same(base, tmp_path, method, reward):
    live = tune(tmp_path / "training", base, method, reward=reward)
    for folder, load in ((live.output, models.load), (live.checkpoint, load_checkpoint)):
        (folder / "provenance.json").unlink()
        assert live.lost_share(load(folder).model) < 1e-3
