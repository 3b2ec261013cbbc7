"""Defines the settings of `conversion` and `export`."""

from typing import Literal

from pydantic import PositiveFloat, PositiveInt

from launcher.settings.model_source import ModelSource, RewritingSettings
from validations.types import Items, Line, Settings, Text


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
    formats: Items[Literal["huggingface", "onnx"]] = ("huggingface",)
    """`huggingface` fills `output/`; `onnx` goes to `output/onnx/`."""
    onnx: OnnxSettings = OnnxSettings()
    """For the format `onnx`."""
    card: CardSettings = CardSettings()
    """What the model card says beyond the run's own record."""
