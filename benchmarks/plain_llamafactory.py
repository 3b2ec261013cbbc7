"""A peer in training.py: `plain_llamafactory.py MODEL DATA OUTPUT SETTINGS`, the last as JSON for `run_exp`."""

import json
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path

# LLaMA-Factory imports torchaudio and uses it only for sound. PyPI's build does not load beside a CPU build of torch.
sys.modules.update(torchaudio=module_from_spec(ModuleSpec("torchaudio", None)))

from llamafactory.train.tuner import run_exp  # noqa: E402
from transformers import AutoTokenizer  # noqa: E402

model, data, output, settings = sys.argv[1:]
# The template `empty` adds nothing to the text, not even the end token that the other contestants learn.
end = AutoTokenizer.from_pretrained(model).eos_token
pairs = map(json.loads, Path(data).read_text(encoding="utf-8").splitlines())
records = [{"instruction": pair["prompt"], "input": "", "output": pair["completion"] + end} for pair in pairs]
Path("examples.json").write_text(json.dumps(records))
Path("dataset_info.json").write_text(json.dumps({"examples": {"file_name": "examples.json"}}))
job = {"stage": "sft", "do_train": True, "finetuning_type": "full", "template": "empty"}
files = {"model_name_or_path": model, "dataset_dir": ".", "dataset": "examples", "output_dir": output}
run_exp(job | files | json.loads(settings))
