"""The memory that exporting to ONNX takes besides mapped files, which the system can drop. See docs/benchmarks.md.

python benchmarks/onnx_export.py
"""

import re
import sys
import tempfile
import threading
import time
from pathlib import Path
from pydoc_data.topics import topics

sys.path.insert(0, str(Path(__file__).parents[1]))

import torch
import transformers

from launcher.settings.base import with_values
from launcher.settings.export import ExportSettings
from launcher.workloads.data.tokenizer import train_tokenizer
from launcher.workloads.export import onnx_graph  # noqa: F401 (its libraries are not to be counted)
from launcher.workloads.export.__main__ import export
from launcher.workloads.models import scratch
from launcher.workloads.stage_run import StageRun

MODEL = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 4, "num_attention_heads": 16}


def unmapped_mib() -> int:
    return int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0]) >> 10


def stored(folder: Path) -> int:
    """Stores a Llama in bf16, and returns its parameters."""
    train_tokenizer(list(topics.values())[:9], 512, folder)
    config = transformers.LlamaConfig(vocab_size=512, **MODEL)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    return int(model.num_parameters())


def main() -> None:
    # A large model soon has its first GiB behind it.
    scratch.IN_MEMORY_BYTES = 0
    samples: list[int] = []

    def sample() -> None:
        while True:
            samples.append(unmapped_mib())
            time.sleep(0.05)

    with tempfile.TemporaryDirectory() as folder:
        parameters = stored(source := Path(folder, "model"))
        values = {"model.hf_model_name_or_path": str(source), "formats": ["onnx"]}
        before = unmapped_mib()
        threading.Thread(target=sample, daemon=True).start()
        export(StageRun(with_values(ExportSettings(), values), Path(folder)))
    print(f"{parameters:,} parameters are {4 * parameters >> 20:,} MiB in fp32")
    print(f"the export added at most {max(samples) - before:,} MiB to the interpreter's {before:,}")


if __name__ == "__main__":
    main()
