"""Counts the parameters of the towers that encode images and sound, with their projectors into the language model."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from validations.memory.architecture import Architecture
from validations.memory.readers.config import Config, UnknownArchitectureError
from validations.model_config import TEXT


@dataclass(frozen=True)
class Composite:
    """Reads a model that holds a language model and towers."""

    text_type: str
    language_model: Callable[[Config], Architecture]
    towers: Callable[[Config, int], int]
    """It takes the whole config and the language model's hidden size."""
    tied: bool | None
    """This is the default of the whole config, whose field decides. With None, the language model's does."""

    def __call__(self, config: Config) -> Architecture:
        model = self.language_model(Config({**config.part(TEXT).fields, "model_type": self.text_type}))
        return replace(
            model,
            model_type=config.fields["model_type"],
            tied=model.tied if self.tied is None else config.flag("tie_word_embeddings", self.tied),
            towers=self.towers(config, model.hidden),
        )


def _vit_block(width: int, inner: int) -> int:
    """Counts attention, a feed-forward network and two layer norms, all with biases."""
    return 4 * width * (width + 1) + 2 * width * inner + inner + 5 * width


def _patches(vision: Config) -> int:
    return (vision.size("image_size") // vision.size("patch_size")) ** 2


def _patch_values(vision: Config) -> int:
    return vision.size("num_channels", "in_channels", default=3) * vision.size("patch_size") ** 2


def of_gemma3(config: Config, hidden: int) -> int:
    vision = config.part("vision_config")
    width = vision.size("hidden_size")
    block = _vit_block(width, vision.size("intermediate_size"))
    # The head that pools is a block with a probe in place of one norm.
    head = (block - width) * vision.flag("vision_use_head", True)
    embeddings = (_patch_values(vision) + 1 + _patches(vision)) * width
    return embeddings + vision.size("num_hidden_layers") * block + 2 * width + head + (hidden + 1) * width


def of_llama4(config: Config, hidden: int) -> int:
    vision = config.part("vision_config")
    width, inner = map(vision.size, ("hidden_size", "intermediate_size"))
    embeddings = (_patch_values(vision) + _patches(vision) + 2) * width
    blocks = vision.size("num_hidden_layers") * _vit_block(width, inner)
    adapter = inner * vision.size("projector_input_dim") + vision.size("projector_output_dim") ** 2
    return embeddings + blocks + 4 * width + adapter + vision.size("vision_output_dim") * hidden


def of_qwen3_5(config: Config, hidden: int) -> int:
    vision = config.part("vision_config").over(
        patch_size=16, temporal_patch_size=2, spatial_merge_size=2, num_position_embeddings=2304
    )
    width, positions = map(vision.size, ("hidden_size", "num_position_embeddings"))
    embeddings = (_patch_values(vision) * vision.size("temporal_patch_size") + 1 + positions) * width
    blocks = vision.size("depth") * _vit_block(width, vision.size("intermediate_size"))
    merged = width * vision.size("spatial_merge_size") ** 2
    return embeddings + blocks + 2 * width + (merged + 1) * (merged + vision.size("out_hidden_size"))


def of_gemma4(config: Config, hidden: int) -> int:
    towers = {"vision_config": _gemma4_vision, "audio_config": _gemma4_audio}
    present = (name for name in towers if config.fields.get(name) is not None)
    return sum(towers[name](config.part(name), hidden) for name in present)


def _gemma4_vision(vision: Config, hidden: int) -> int:
    width, inner, head_dim = map(vision.size, ("hidden_size", "intermediate_size", "head_dim"))
    heads = vision.size("num_attention_heads") + vision.size("num_key_value_heads")
    block = (2 * heads * head_dim + 3 * inner + 4) * width + 2 * head_dim
    patch, positions = (
        vision.size("patch_size", default=16),
        vision.size("position_embedding_size", default=10240),
    )
    return (3 * patch**2 + 2 * positions + hidden) * width + vision.size("num_hidden_layers") * block


def _gemma4_audio(audio: Config, hidden: int) -> int:
    width, outputs = audio.size("hidden_size"), audio.size("output_proj_dims", default=1536)
    channels = audio.fields.get("subsampling_conv_channels", (128, 32))
    if not isinstance(channels, list | tuple) or [type(count) for count in channels] != [int, int]:
        raise UnknownArchitectureError("its config has no usable subsampling_conv_channels")
    first, second = map(int, channels)
    subsampling = 10 * first + (9 * first + 1) * second + first // 4 * second * width
    # A conformer has two feed-forward networks, attention with five matrices, a gated convolution and nine norms.
    block = (24 * width + audio.size("conv_kernel_size", default=5) + 9) * width
    block += width // audio.size("num_attention_heads")
    return subsampling + audio.size("num_hidden_layers") * block + (width + 1 + hidden) * outputs
