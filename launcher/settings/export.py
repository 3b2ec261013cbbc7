"""Defines the settings of `conversion` and `export`."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, PositiveFloat, PositiveInt

from launcher.settings.model_source import ModelSource, RewritingSettings
from validations.types import AbsolutePath, Items, Line, Settings, Text, absolute_path


def _lower_case(value: object) -> object:
    return value.lower() if isinstance(value, str) else value


def _program(name: str) -> str:
    return absolute_path(name) if "/" in name or not name else name


def _repository(name: str) -> str:
    part = r"\w([\w.-]{0,94}\w)?"
    if not re.fullmatch(f"{part}/{part}", name, re.ASCII) or re.search(r"--|\.\.|\.git$", name):
        raise ValueError("is not a repository's name. Write owner/name, in letters, digits and single - _ .")
    return name


Quantization = Literal[
    "auto", "f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0",
    "q6_k", "q5_k_m", "q5_k_s", "q4_k_m", "q4_k_s", "q3_k_l", "q3_k_m", "q3_k_s", "q2_k",
]  # fmt: skip


class ConversionSettings(RewritingSettings):
    model: ModelSource = ModelSource()
    """What to convert. A path may also be a checkpoint, a folder of them, or tensor-parallel shards."""
    take: Literal["output", "checkpoint"] = "output"
    """Of the earlier stage: its finished model, or its newest complete checkpoint."""
    merge_adapter: bool = True
    """Add an adapter into its base model's weights. Otherwise the result is an adapter."""
    tensor_parallel_size: PositiveInt = 1
    """Split the result into this many shards, one file a rank."""


class OnnxSettings(Settings):
    opset: PositiveInt | None = None
    """The ONNX operator set. The default is the exporter's."""
    tolerance: PositiveFloat = 1e-4
    """The most that a logit may differ from PyTorch's; where logits exceed 1, as a share of the largest."""


class GgufSettings(Settings):
    quantization: Annotated[Quantization, BeforeValidator(_lower_case)] = "auto"
    """The type of the weights. `auto` is the exported model's own. The `_k` types need `llama-quantize`."""
    converter: AbsolutePath | None = None
    """llama.cpp's `convert_hf_to_gguf.py` on the node, for models other than Llama, Mistral, Qwen2 and Qwen3."""
    quantize_program: Annotated[Line, AfterValidator(_program)] = "llama-quantize"
    """llama.cpp's `llama-quantize` on the node: a path, or a name on `PATH`."""


class CardSettings(Settings):
    title: Line | None = None
    """The card's heading. The default is the run's name."""
    description: Text | None = None
    """Markdown that follows the heading."""
    license: Line | None = None
    """A licence identifier of the hub, such as `apache-2.0`. The base model's terms may limit the choice."""


class ExportSettings(RewritingSettings):
    model: ModelSource = ModelSource()
    """What to export. An adapter is merged into its base model."""
    formats: Items[Literal["huggingface", "onnx", "gguf"]] = ("huggingface",)
    """`huggingface` fills `output/`; `onnx` goes to `output/onnx/`, and `gguf` to `output/gguf/`."""
    onnx: OnnxSettings = OnnxSettings()
    """For the format `onnx`."""
    gguf: GgufSettings = GgufSettings()
    """For the format `gguf`, which llama.cpp and Ollama run."""
    push_to_hub: Annotated[Line, AfterValidator(_repository)] | None = None
    """Upload `output/` to this repository of the Hugging Face hub, `owner/name`. It needs `HF_TOKEN`."""
    hub_private_repo: bool = True
    """Upload only to a private repository. If false, only to a public one. A missing one is created so."""
    card: CardSettings = CardSettings()
    """What the model card says beyond the run's own record."""
