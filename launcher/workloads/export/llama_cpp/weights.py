"""Writes a Llama, Mistral, Qwen2 or Qwen3 model as a GGUF file, one tensor at a time, and runs it from one."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy
import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from launcher.settings.gguf_rules import ARCHITECTURES, BLOCK
from launcher.workloads.export.llama_cpp.vocabulary import Vocabulary
from launcher.workloads.models import Loaded
from launcher.workloads.stage_run import WorkloadError

_Type = gguf.GGMLQuantizationType
_WEIGHTS_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class _Tensor:
    name: str
    weight: torch.Tensor
    order: torch.Tensor
    """Lists the weight's rows in the order of the file."""


def write(loaded: Loaded, vocabulary: Vocabulary, quantization: str, title: str, file: Path) -> None:
    model = loaded.model
    tensors = [*_tensors(model), *_rope_factors(model.config)]
    head = model.get_output_embeddings().weight.data_ptr()
    types = [_type_of(t.weight, _Type[quantization.upper()], t.weight.data_ptr() == head) for t in tensors]
    with closing(gguf.GGUFWriter(file, ARCHITECTURES[model.config.model_type])) as writer:
        writer.add_name(title)
        writer.add_file_type(
            gguf.LlamaFileType["ALL_F32" if quantization == "f32" else f"MOSTLY_{quantization.upper()}"]
        )
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        _add_shape(writer, model.config)
        _add_rope(writer, model.config)
        vocabulary.add_to(writer, loaded)
        for tensor, type_ in zip(tensors, types, strict=True):
            shape = gguf.quant_shape_to_byte_shape(tensor.weight.shape, type_)
            writer.add_tensor_info(tensor.name, shape, numpy.dtype("uint8"), int(numpy.prod(shape)), type_)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for tensor, type_ in zip(tensors, types, strict=True):
            writer.write_tensor_data(_encoded(tensor, type_))


@contextmanager
def taken_from(file: Path, model: Any) -> Iterator[Counter[str]]:
    """Makes the model compute in fp32 with the file's weights, each decoded only while its layer runs.

    It yields how many matrices the file has of each type.
    """
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
    own = {tensor.weight.data_ptr(): tensor for tensor in _tensors(model)}

    def hooks(weight: torch.Tensor) -> tuple[Callable[..., None], Callable[..., None]]:
        kept, tensor = weight.data, own[weight.data_ptr()]

        def decode(*_: object) -> None:
            weight.data = _decoded(stored[tensor.name], tensor)

        def restore(*_: object) -> None:
            weight.data = kept

        return decode, restore

    with ExitStack() as undo:
        for module in model.modules():
            for decode, restore in map(hooks, module.parameters(recurse=False)):
                undo.enter_context(module.register_forward_pre_hook(decode))
                undo.enter_context(module.register_forward_hook(restore, always_call=True))
        yield Counter(t.tensor_type.name.lower() for t in stored.values() if len(t.shape) > 1)


def _head_size(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def _tensors(model: Any) -> Iterator[_Tensor]:
    """Yields the weights under llama.cpp's names. A tied head is left out, and llama.cpp then uses the embedding."""
    config = model.config
    architecture = ARCHITECTURES[config.model_type]
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if (theirs := names.get_name(name, try_suffixes=(".weight", ".bias"))) is None:
            raise WorkloadError(
                f"llama.cpp's {architecture} has no place for {name}. Take gguf out of formats."
            )
        order = torch.arange(len(weight))
        if architecture == "llama" and theirs.split(".")[-2] in ("attn_q", "attn_k"):
            # transformers rotates a head's first half against its second, and llama.cpp rotates neighbours.
            order = order.view(-1, 2, _head_size(config) // 2).transpose(1, 2).flatten()
        yield _Tensor(theirs, weight.detach(), order)


def _rope_factors(config: Any) -> Iterator[_Tensor]:
    """Yields Llama 3's scaling, which llama.cpp takes as a divisor for each frequency."""
    rope, size = config.rope_parameters, _head_size(config)
    if rope["rope_type"] == "llama3":
        plain = rope["rope_theta"] ** -(torch.arange(0, size, 2, dtype=torch.float64) / size)
        scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](config)
        yield _Tensor("rope_freqs.weight", plain / scaled, torch.arange(len(plain)))


def _add_shape(writer: Any, config: Any) -> None:
    # llama.cpp gives these architectures no sliding window, so it computes the same only within one.
    window = getattr(config, "sliding_window", None) or config.max_position_embeddings
    writer.add_context_length(min(window, config.max_position_embeddings))
    writer.add_vocab_size(config.vocab_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(_head_size(config))
    writer.add_value_length(_head_size(config))
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)


def _add_rope(writer: Any, config: Any) -> None:
    rope = config.rope_parameters
    writer.add_rope_dimension_count(_head_size(config))
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(rope["factor"])
    elif rope["rope_type"] == "yarn":
        original = rope["original_max_position_embeddings"]
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(rope["factor"] or config.max_position_embeddings / original)
        writer.add_rope_scaling_orig_ctx_len(original)


def _type_of(weight: torch.Tensor, wanted: Any, is_head: bool) -> Any:
    if weight.dim() == 1:
        return _Type.F32
    if wanted in (_Type.F32, _Type.F16, _Type.BF16):
        return wanted
    if weight.shape[1] % BLOCK:
        return _Type.F16
    # No later layer evens out the head's errors, so it keeps eight bits.
    return _Type.Q8_0 if is_head else wanted


def _slices(weight: torch.Tensor) -> Iterator[slice]:
    rows = max(1, _WEIGHTS_AT_ONCE // weight[0].numel())
    return (slice(start, start + rows) for start in range(0, len(weight), rows))


def _encoded(tensor: _Tensor, type_: Any) -> Any:
    """Returns the tensor's bytes. Only a few rows at a time are widened to fp32."""
    weight = tensor.weight
    encoded = numpy.empty(gguf.quant_shape_to_byte_shape(weight.shape, type_), numpy.uint8).reshape(
        len(weight), -1
    )
    for rows in _slices(weight):
        wide = weight[tensor.order[rows]].float()
        if not (wide if type_ in (_Type.F32, _Type.BF16) else wide.half()).isfinite().all():
            raise WorkloadError(
                f"{tensor.name} is not finite in {type_.name.lower()}. Use gguf.quantization=auto."
            )
        encoded[rows] = gguf.quantize(wide.numpy(), type_).view(numpy.uint8).reshape(len(wide), -1)
    return encoded


def _decoded(stored: Any, tensor: _Tensor) -> torch.Tensor:
    decoded = torch.empty(tensor.weight.shape, dtype=torch.float32)
    for rows in _slices(decoded):
        decoded[tensor.order[rows]] = torch.tensor(gguf.dequantize(stored.data[rows], stored.tensor_type))
    return decoded
