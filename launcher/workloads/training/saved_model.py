"""Stores a trained model: writes its description and its final folder, and turns a checkpoint into a model."""

import copy
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers

from launcher.workloads import models, transformers_internals
from launcher.workloads.models import bottleneck, model_files, untuned, weight_writer
from launcher.workloads.models.provenance import Provenance, config_fields, head_of
from launcher.workloads.models.structure import has_towers, tower_names
from launcher.workloads.stage_run import WorkloadError
from launcher.workloads.training.tensor_files import Tensors, read_weights


def is_adapted(model: Any) -> bool:
    return hasattr(model, "peft_config") or hasattr(model, "bottleneck_config")


def trained_tensors(model: Any) -> Tensors:
    """Returns what training changes: the parameters that learn and, without an adapter, the rest of the state."""
    if is_adapted(model):
        return {name: value for name, value in model.named_parameters() if value.requires_grad}
    stored = model.state_dict().keys()
    buffers = {name: value for name, value in model.named_buffers() if name in stored}
    return {**dict(model.named_parameters()), **buffers}


def describe(model: Any, tokenizer: Any, folder: Path) -> None:
    """Writes all that is needed, beside the trained tensors, to rebuild the model."""
    plain_config(model).save_pretrained(folder)
    if getattr(model, "generation_config", None) is not None:
        model.generation_config.to_json_file(folder / "generation_config.json")
    tokenizer.save_pretrained(folder)
    if hasattr(model, "peft_config"):
        model.peft_config["default"].save_pretrained(folder)
    elif hasattr(model, "bottleneck_config"):
        model.bottleneck_config.save_pretrained(folder)


def load_checkpoint(
    folder: Path, *, base_model: str | Path | None = None, trust_remote_code: bool = False
) -> models.Loaded:
    """Loads the model in a checkpoint of any strategy, in one process. An adapter comes on its base model."""
    weights, adapter, saved = read_weights(folder), model_files.find_adapter(folder), Provenance.read(folder)
    config, base = models.load_config(folder, trust_remote_code=trust_remote_code), None
    if adapter is None:
        model = _empty_model(config, trust_remote_code)
        if (folder / "generation_config.json").exists():
            model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    else:
        # A checkpoint without a provenance has the config as trained all the same.
        trained = saved or Provenance(config.architectures[0], config_fields(config), [], [])
        model, _, base = models.load_base(adapter, trained, base_model, trust_remote_code, dtype="auto")
        model = _with_new_adapter(model, adapter)
    _assign(model, weights)
    if adapter is None:
        _align_towers(model)
        untuned.attach(model, untuned.Untuned.kept_in(folder))
    tokenizer = models.load_tokenizer(folder, trust_remote_code=trust_remote_code)
    verified = saved and saved.verify(folder, model.eval(), tokenizer, base)
    return models.Loaded(model.eval(), tokenizer, models.Kind.of(config), verified)


def save(model: Any, tokenizer: Any, weights: Iterable[tuple[str, torch.Tensor]], folder: Path) -> None:
    """Writes a folder for `models.load`, in one process. `weights` yields each of the `trained_tensors`, whole.

    `model` may be sharded. It is of no more use afterwards if it has a PEFT adapter.
    """
    folder.mkdir(parents=True, exist_ok=True)
    adapter = {name: weight.cpu() for name, weight in weights} if is_adapted(model) else {}
    if hasattr(model, "bottleneck_config"):
        bottleneck.save(model.bottleneck_config, adapter, folder)
    elif hasattr(model, "peft_config"):
        # A prompt is saved as its encoder's output, so the encoder needs its whole weights.
        for name, weight in adapter.items():
            owner, _, leaf = name.rpartition(".")
            module = model.get_submodule(owner)
            module.register_parameter(leaf, torch.nn.Parameter(weight.to(getattr(module, leaf).device)))
        model.eval().save_pretrained(folder, state_dict=adapter, save_embedding_layers=False)
        if (
            models.STOP_TOKENS in tokenizer.init_kwargs
            and getattr(model, "generation_config", None) is not None
        ):
            model.generation_config.save_pretrained(folder)
        _write_card(model, folder)
    else:
        weight_writer.write(outline(model), weights, folder)
    tokenizer.save_pretrained(folder)
    models.share_per_umask(folder)


def _write_card(model: Any, folder: Path) -> None:
    """Replaces PEFT's blank card. PEFT keeps the base model's stop tokens, so the card says how to take ours."""
    base = model.peft_config["default"].base_model_name_or_path
    card = f"---\nlibrary_name: peft\n---\n\nThis is a PEFT adapter for the model {json.dumps(base)}.\n"
    if has_towers(model.config):
        card += (
            f"\nLoad that as a {head_of(model)}. The adapter's names do not fit its language model alone.\n"
        )
    if (folder / "generation_config.json").exists():
        card += (
            "\nIt ends its answers with a token that the base model does not stop on. After loading it, set\n\n"
            "    model.generation_config.eos_token_id = GenerationConfig.from_pretrained(folder).eos_token_id\n"
            "\nA merged export needs no such step.\n"
        )
    (folder / "README.md").write_text(card, encoding="utf-8")


def plain_config(model: Any) -> Any:
    """Returns the config without what only served training."""
    config = copy.deepcopy(model.config)
    for name in ("distributed_config", "quantization_config"):
        vars(config).pop(name, None)
    for part in (config, config.get_text_config()):
        if hasattr(type(part), "use_cache"):
            part.use_cache = type(part).use_cache
        else:
            vars(part).pop("use_cache", None)
        if getattr(part, "output_router_logits", False):
            part.output_router_logits = False
    config.architectures = [head_of(model)]
    return config


def _empty_model(config: Any, trust_remote_code: bool) -> Any:
    """Builds a model whose parameters take no memory until they are assigned. Its buffers are real."""
    from accelerate import init_empty_weights

    with init_empty_weights(include_buffers=False):
        return models.auto_class_of(config).from_config(config, trust_remote_code=trust_remote_code)


def outline(model: Any) -> Any:
    """Returns a plain model with the types and the ties of this one, on the meta device."""
    with transformers_internals.without_zero3(), torch.device("meta"):
        config = plain_config(model)
        plain = models.auto_class_of(config).from_config(config, trust_remote_code=model.is_remote_code())
    if getattr(model, "generation_config", None) is not None:
        plain.generation_config = model.generation_config
    shapes = {name: value.shape for name, value in plain.state_dict().items()}
    own = {
        **dict(model.named_buffers(remove_duplicate=False)),
        **dict(model.named_parameters(remove_duplicate=False)),
    }
    made: dict[int, torch.Tensor] = {}
    for name, shape in shapes.items():
        empty = torch.empty(shape, dtype=own[name].dtype, device="meta")
        if isinstance(own[name], torch.nn.Parameter):
            empty = torch.nn.Parameter(empty, requires_grad=False)
        owner, _, leaf = name.rpartition(".")
        setattr(plain.get_submodule(owner), leaf, made.setdefault(id(own[name]), empty))
    _align_towers(plain)
    untuned.attach(plain, untuned.of(model))
    return plain


def _align_towers(model: Any) -> None:
    """Gives frozen towers the language model's type. transformers takes the first weight's for the whole model's."""
    names, dtype = tower_names(model), model.get_input_embeddings().weight.dtype
    for name, weight in model.named_parameters():
        if name in names and weight.is_floating_point():
            weight.data = weight.data.to(dtype)


def _with_new_adapter(model: Any, adapter: model_files.AdapterFiles) -> Any:
    if adapter.is_bottleneck:
        return bottleneck.attach(model, bottleneck.BottleneckConfig.read(adapter.folder))
    import peft

    config = peft.PeftConfig.from_pretrained(adapter.folder)
    config.inference_mode = False
    return peft.get_peft_model(model, config)


def _assign(model: Any, weights: Mapping[str, torch.Tensor]) -> None:
    unexpected = model.load_state_dict(weights, strict=False, assign=True).unexpected_keys
    if is_adapted(model):
        missing = [name for name in trained_tensors(model) if name not in weights]
    else:
        # A shared tensor is saved under one of its names; an untied head keeps its own.
        for target, source in model.all_tied_weights_keys.items():
            for empty, filled in ((target, source), (source, target)):
                if model.get_parameter(empty).is_meta:
                    owner, _, leaf = empty.rpartition(".")
                    setattr(model.get_submodule(owner), leaf, model.get_parameter(filled))
        missing = [name for name, value in model.named_parameters() if value.is_meta]
    if wrong := unexpected + missing:
        raise WorkloadError(
            f"the saved tensors do not fit the model: {', '.join(wrong[:3])} ({len(wrong)} in all)"
        )
