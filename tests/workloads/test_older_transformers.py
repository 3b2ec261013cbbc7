"""An export gives the same token ids and logits in transformers 4.57, which `make` installs beside ours."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

from launcher.config import catalogue
from launcher.settings.export import ExportSettings
from launcher.workloads.export.__main__ import export
from tests.support.finished_models import run_stage, write_model
from tests.support.shrunken import shrunken_config

pytestmark = pytest.mark.slow

OLDER = Path(sys.prefix, "transformers4")
PROGRAM = """
import json, sys, torch, transformers
found = {"version": transformers.__version__}
for folder in sys.argv[1:]:
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        config = transformers.AutoConfig.from_pretrained(folder)
        model = getattr(transformers, config.architectures[0]).from_pretrained(folder, dtype=torch.float32)
        ids = tokenizer("It costs 1,234.50 -- naïve  café!\\n\\tdef f(x): return x " * 2)["input_ids"]
        row = torch.tensor([ids[:60]])
        with torch.no_grad():
            logits = model(input_ids=row, **({"decoder_input_ids": row} if config.is_encoder_decoder else {})).logits
        found[folder] = {"ids": ids, "special": sorted(tokenizer.all_special_ids), "logits": logits[0, :, :50].tolist()}
    except Exception as error:
        found[folder] = {"error": repr(error)}
print(json.dumps(found))
"""
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16, "rope_theta": 500.0}
LLAMA3 = {**YARN, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SMALL_THETA = {"rope_type": "default", "rope_theta": 50.0}
OTHERS = {
    "yarn": ("qwen2", {"rope_parameters": YARN}),
    "llama3_rope": ("llama", {"rope_parameters": LLAMA3}),
    "partial_rope": ("gpt_neox", {"rope_parameters": {**SMALL_THETA, "partial_rotary_factor": 0.5}}),
    "two_ropes": (
        "gemma3_text",
        {
            "num_hidden_layers": 2,
            "head_dim": 8,
            "layer_types": ["sliding_attention", "full_attention"],
            "rope_parameters": {
                "sliding_attention": SMALL_THETA,
                "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 900.0},
            },
        },
    ),
}
ON_THE_HUB = [
    "HuggingFaceTB/SmolLM2-135M",
    "distilbert/distilgpt2",
    "google-t5/t5-small",
    "google/flan-t5-small",
]
TOO_NEW = ("gemma4", "glm", "nemotron", "nemotron3", "qwen3.5", "qwen3.6")
"""4.57 lacks the last model of each, but its spellings must not mislead our own release."""
NAMES = [*catalogue.families(), *OTHERS, *ON_THE_HUB]


def source_of(name, folder):
    if name in ON_THE_HUB:
        # The real tokenizer and config, on one narrow layer.
        config = shrunken_config(transformers.AutoConfig.from_pretrained(name).to_dict())
        kind = (
            transformers.AutoModelForSeq2SeqLM
            if config.is_encoder_decoder
            else transformers.AutoModelForCausalLM
        )
        kind.from_config(config).save_pretrained(folder)
        transformers.AutoTokenizer.from_pretrained(name).save_pretrained(folder)
        return folder
    if name in OTHERS:
        return write_model(folder, OTHERS[name][0], initializer_range=0.2, **OTHERS[name][1])
    fields = list(catalogue.models_of(name).values())[-1]["architecture"]
    shape = shrunken_config(fields, vocab_size=304, pad_token_id=0).to_diff_dict()
    for own in ("vocab_size", "model_type", "bos_token_id", "eos_token_id", "pad_token_id"):
        shape.pop(own, None)
    if "rope_parameters" in shape:
        shape["rope_parameters"]["rope_theta"] = 50.0
    return write_model(folder, fields["model_type"], **shape | {"initializer_range": 0.2})


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    """By name: what 4.57 makes of the export, and what our own release makes of its source."""
    assert OLDER.is_dir(), "run `make test` with CI=true, which installs it"
    root = tmp_path_factory.mktemp("exports")
    sources = [str(source_of(name, root / f"{n}/source")) for n, name in enumerate(NAMES)]
    exports = [str(run_stage(export, ExportSettings, Path(s).with_name("export"), s)) for s in sources]

    def run(folders, env):
        done = subprocess.run(
            [sys.executable, "-c", PROGRAM, *folders], env=os.environ | env, capture_output=True
        )
        assert done.returncode == 0, done.stderr.decode()
        return json.loads(done.stdout.splitlines()[-1])

    older, ours = run(exports, {"PYTHONPATH": str(OLDER)}), run([*sources, *exports], {})
    assert older["version"].startswith("4.57")
    return {n: (older[e], ours[e], ours[s]) for n, e, s in zip(NAMES, exports, sources, strict=True)}


@pytest.mark.parametrize("name", NAMES)
def test_both_releases_read_an_export_as_its_source(found, name):
    *exports, source = found[name]
    for read in exports[name in TOO_NEW :]:
        assert (read.get("error"), source.get("error")) == (None, None)
        assert (read["ids"], read["special"]) == (source["ids"], source["special"])
        torch.testing.assert_close(
            torch.tensor(read["logits"]), torch.tensor(source["logits"]), atol=1e-3, rtol=1e-3
        )
