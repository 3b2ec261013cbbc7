"""Tiny random models on disk, and a way to run evaluation, conversion and export on them in this process."""

import json
import tempfile
from functools import cache
from pathlib import Path

import torch
import transformers

from launcher.settings.builtin_data import BUILTINS
from launcher.workloads.data.tokenizer import train_tokenizer
from launcher.workloads.stage_run import StageRun

_DECODER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 4}
_SHAPES = {
    "t5": {
        "d_model": 32,
        "d_ff": 48,
        "d_kv": 8,
        "num_layers": 1,
        "num_heads": 4,
        "decoder_start_token_id": 0,
    },
    "gpt2": {"n_embd": 32, "n_layer": 1, "n_head": 4, "n_positions": 64},
    "bert": {**_DECODER, "max_position_embeddings": 64},
    "rwkv": {"hidden_size": 32, "num_hidden_layers": 2, "context_length": 64},
    "xlstm": {"hidden_size": 128, "num_hidden_layers": 1, "num_heads": 2, "chunk_size": 4},
    "recurrent_gemma": {**_DECODER, "num_hidden_layers": 3, "lru_width": 32},
}


@cache
def tokenizer():
    texts = [record["text"] for record in BUILTINS["python_reference"]()][:20]
    with tempfile.TemporaryDirectory() as folder:
        return transformers.AutoTokenizer.from_pretrained(train_tokenizer(texts, 301, Path(folder)))


def write_model(folder: Path, model_type: str = "llama", *, seed: int = 0, **shape) -> Path:
    from launcher.workloads.models import Kind

    words = tokenizer()
    usual = _SHAPES.get(model_type, {**_DECODER, "num_key_value_heads": 2, "max_position_embeddings": 64})
    ids = {f"{name}_token_id": getattr(words, f"{name}_token_id") for name in ("bos", "eos", "pad")}
    config = transformers.AutoConfig.for_model(model_type, vocab_size=len(words), **{**usual, **ids, **shape})
    torch.manual_seed(seed)
    Kind.of(config).auto_class.from_config(config).save_pretrained(folder)
    words.save_pretrained(folder)
    return folder


def write_adapter(folder: Path, base: Path, method: str = "lora", **options) -> Path:
    """With random weights, so that it changes the model's answers."""
    import peft

    from launcher.workloads import models
    from launcher.workloads.models import bottleneck
    from launcher.workloads.training import saved_model

    loaded = models.load(base)
    torch.manual_seed(1)
    task = {"task_type": "SEQ_2_SEQ_LM" if loaded.kind == "seq2seq" else "CAUSAL_LM"}
    if method == "bottleneck":
        model = bottleneck.attach(loaded.model, bottleneck.BottleneckConfig(str(base), rank=4))
    else:
        config = {
            "lora": lambda: peft.LoraConfig(r=4, **task, **options),
            "ia3": lambda: peft.IA3Config(**task),
            "prompt": lambda: peft.PromptTuningConfig(num_virtual_tokens=4, **task),
            "prefix": lambda: peft.PrefixTuningConfig(num_virtual_tokens=4, **task),
        }[method]()
        model = peft.get_peft_model(loaded.model, config)
    weights = saved_model.trained_tensors(model)
    for weight in weights.values():
        weight.data.add_(torch.randn_like(weight), alpha=0.3)
    saved_model.save(model, loaded.tokenizer, weights.items(), folder)
    return folder


def run_stage(work, settings_model, folder: Path, source=None, **settings) -> Path:
    """Returns the stage's output. The settings go through their saved form, as they do in a job."""
    if source:
        settings["model"] = {"hf_model_name_or_path": str(source), **settings.get("model", {})}
    folder.mkdir(parents=True, exist_ok=True)
    work(StageRun(settings_model.model_validate(settings_model.model_validate(settings).saved()), folder))
    return folder / "output"


def write_lines(file: Path, records) -> str:
    file.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    return str(file)


def results(output: Path) -> dict:
    return json.loads((output / "results.json").read_text())


@torch.no_grad()
def logits(model) -> torch.Tensor:
    return model.eval()(input_ids=torch.arange(5, 25).view(2, 10)).logits


def write_reward_model(folder, weight=None, **shape):
    import transformers

    write_model(folder, **shape)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1)
    if weight is not None:
        model.score.weight.data.fill_(weight)
    model.save_pretrained(folder)
    return folder
