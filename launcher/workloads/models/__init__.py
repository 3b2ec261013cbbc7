"""Loads a model or an adapter, from a folder or the hub, with its tokenizer, and holds it to its provenance.

Ranks that ask for the same hub file wait on the cache's lock, so a node downloads it once.
"""

import os
import re
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from launcher.workloads import transformers_internals
from launcher.workloads.models import bottleneck, generation_config, quantised, scratch, untuned
from launcher.workloads.models.model_files import (
    OWN_BASE,
    AdapterFiles,
    explain_load_errors,
    find_adapter,
    folder_of,
    optional_file,
    provenance_of,
)
from launcher.workloads.models.provenance import Base, Provenance
from launcher.workloads.models.structure import for_the_language_model, has_towers, name_the_body
from launcher.workloads.stage_run import WorkloadError
from validations.errors import abbreviate, suggest

STOP_TOKENS = "trained_stops"
"""This key of tokenizer_config.json lists the tokens with which the model was trained to end its turn."""
END_OF_TEXT = "end_of_text"
"""This one keeps the token that ends a document, once a chat's stop token has become the `eos_token`."""


class Kind(StrEnum):
    CAUSAL = "causal"
    SEQ2SEQ = "seq2seq"
    MASKED = "masked"

    @classmethod
    def of(cls, config: Any) -> "Kind":
        if getattr(config, "is_encoder_decoder", False):
            return cls.SEQ2SEQ
        can_mask = config.model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
        return cls.MASKED if can_mask and not getattr(config, "is_decoder", False) else cls.CAUSAL

    @property
    def auto_class(self) -> Any:
        name = {"causal": "CausalLM", "seq2seq": "Seq2SeqLM", "masked": "MaskedLM"}[self]
        return getattr(transformers, f"AutoModelFor{name}")


@dataclass(frozen=True)
class Loaded:
    model: Any
    tokenizer: Any
    kind: Kind
    provenance: Provenance | None = None
    """This is the folder's provenance.json, once the model has been verified against it."""


def load(
    source: str | Path,
    *,
    base_model: str | Path | None = None,
    trust_remote_code: bool = False,
    revision: str | None = None,
    **options: Any,
) -> Loaded:
    """Loads a model, or an adapter on its base model (`base_model`, else the one that it names), in eval mode.

    It fails if the folder has a provenance.json and the model does not give the outputs that are noted there.
    `options` go to `from_pretrained`: `dtype`, `device_map`, `attn_implementation`.
    """
    adapter, saved = find_adapter(source, revision), provenance_of(source, revision)
    hub: dict[str, Any] = {"trust_remote_code": trust_remote_code, "revision": revision}

    def read(**more: Any) -> tuple[Any, Any, Base | None]:
        if adapter is None:
            config = load_config(source, **hub)
            return load_weights(source, config, **hub, **more), load_tokenizer(source, **hub), None
        model, tokenizer, base = load_base(adapter, saved, base_model, trust_remote_code, **more)
        return _with_adapter(model, adapter, source, revision).eval(), tokenizer, base

    # The check is of the weights as they are stored, on the CPU. They are only mapped, so that load is cheap.
    is_as_stored = options in ({}, {"dtype": "auto"})
    model, tokenizer, base = read(**{"dtype": "auto"} if saved else options)
    if saved:
        saved = saved.verify(source, model, tokenizer, base)
        if not is_as_stored:
            del model
            model, tokenizer, _ = read(**options)
    return Loaded(model, tokenizer, Kind.of(model.config), saved)


def load_base(
    adapter: AdapterFiles,
    saved: Provenance | None,
    given: str | Path | None,
    trust_remote_code: bool,
    **options: Any,
) -> tuple[Any, Any, Base]:
    """Loads an adapter's base model with the commit, config, head and rounding that the adapter was trained on."""
    own = adapter.folder / OWN_BASE
    source = own if own.is_dir() else given or adapter.base_model
    revision = adapter.revision if str(source) == adapter.base_model else None
    hub: dict[str, Any] = {"trust_remote_code": trust_remote_code, "revision": revision}
    config = load_config(source, **hub)
    has_tokenizer = (adapter.folder / "tokenizer_config.json").exists()
    tokenizer = load_tokenizer(adapter.folder if has_tokenizer else source, **hub)
    if has_towers(config) and _is_for_text_alone(adapter, saved, config):
        config.architectures = ["ForCausalLM"]
    stored_head = auto_class_of(config)
    if saved and saved.config.get("model_type") == config.model_type:
        kept = {
            name: getattr(config, name, None) for name in ("dtype", "quantization_config", "name_or_path")
        }
        config = transformers_internals.config_from_json(
            type(config), {**saved.config, "architectures": [saved.head]}
        )
        config.update({name: value for name, value in kept.items() if value})
    elif adapter.task == "SEQ_CLS":
        config.architectures = ["ForSequenceClassification"]
        config.num_labels = _labels_of(adapter) or config.num_labels
        config.pad_token_id = config.get_text_config().pad_token_id = tokenizer.pad_token_id
    if is_classifier(config) and stored_head is auto_class_of(config):
        options["ignore_mismatched_sizes"] = (
            True  # The adapter brings its own head, perhaps for other labels.
        )
    model = load_weights(source, config, new_head=auto_class_of(config) is not stored_head, **hub, **options)
    if STOP_TOKENS in tokenizer.init_kwargs and model.can_generate():
        stops = tokenizer.convert_tokens_to_ids(tokenizer.init_kwargs[STOP_TOKENS])
        model.generation_config.eos_token_id = [*stops, *sorted(end_token_ids(model, tokenizer) - set(stops))]
    if saved and saved.quantised:
        quantised.round_like_training(model, saved.quantised)
    return model, tokenizer, Base.of(source, folder_of(source, revision).name)


def _is_for_text_alone(adapter: AdapterFiles, saved: Provenance | None, config: Any) -> bool:
    """Returns whether the adapter was trained on the language model alone, whose layers have other names."""
    from safetensors import safe_open

    if saved:
        return bool(saved.config.get("model_type") == config.text_config.model_type)
    if not (file := adapter.folder / "adapter_model.safetensors").exists():
        return False
    with safe_open(file, "pt") as weights:
        return any(name.startswith("base_model.model.model.layers.") for name in list(weights.keys()))


def _labels_of(adapter: AdapterFiles) -> int | None:
    """Returns the number of outputs of the head that a classifier's adapter brings."""
    from safetensors import safe_open

    if not (file := adapter.folder / "adapter_model.safetensors").exists():
        return None
    with safe_open(file, "pt") as weights:
        heads = [n for n in sorted(weights.keys()) if re.search(r"\.(score|classifier|out_proj)\.weight$", n)]
        return int(weights.get_slice(heads[-1]).get_shape()[0]) if heads else None


def _with_adapter(model: Any, adapter: AdapterFiles, source: str | Path, revision: str | None) -> Any:
    if adapter.is_bottleneck:
        return bottleneck.load(model, adapter.folder)
    import peft

    with explain_load_errors(source):
        adapted = peft.PeftModel.from_pretrained(model, str(source), revision=revision)
        stored = peft.load_peft_weights(str(source), device="cpu", revision=revision).keys()
    held = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False).keys()
    # PEFT saves whole embeddings beside an adapter on them, and renames what older releases wrote.
    unused = {name for name in stored - held if re.search(r"lora_|ia3_", name)}
    if len(stored) < len(held) or len(unused) > len(held - stored):
        wrong = sorted(held - stored or unused)
        raise WorkloadError(
            f"the adapter {source} does not fit its base model: {abbreviate(wrong, 3)} "
            f"{'are missing' if held - stored else 'would go unused'}. Check which model it was trained on."
        )
    return adapted


def load_config(source: str | Path, overrides: Mapping[str, Any] | None = None, **hub: Any) -> Any:
    hub.setdefault("trust_remote_code", False)
    with explain_load_errors(source):
        config = transformers.AutoConfig.from_pretrained(str(source), **hub)
        if overrides:
            config = transformers.AutoConfig.from_pretrained(str(source), **hub, **placed(config, overrides))
    stored = getattr(config, "quantization_config", None)
    if isinstance(stored, dict) and stored.get("quant_method") in ("mxfp4", "fp8"):
        # On a GPU transformers would keep it so, which cannot be trained and needs kernels from the hub.
        stored["dequantize"] = True
    return config


def placed(config: Any, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Checks the overrides. Where the model has towers, a field of its language model goes into `text_config`."""
    if not has_towers(config):
        require_fields(config, overrides)
        return dict(overrides)
    text = config.text_config
    outer = {name: value for name, value in overrides.items() if hasattr(config, name)}
    inner = {name: value for name, value in overrides.items() if hasattr(text, name) or name not in outer}
    inner |= outer.pop("text_config", {})
    require_fields(text, inner)
    return {**outer, "text_config": inner}


def require_fields(config: Any, overrides: Mapping[str, Any]) -> None:
    """Refuses an override of a field that the config lacks, which transformers would drop silently."""
    for name in overrides:
        if not hasattr(config, name):
            raise WorkloadError(
                f"model.config_overrides.{name}: a {config.model_type} config has no such field. "
                + suggest(name, config.to_dict())
            )


def is_classifier(config: Any) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in config.architectures or ())


def auto_class_of(config: Any) -> Any:
    """Returns the class that gives a model the head that it was saved with."""
    return (
        transformers.AutoModelForSequenceClassification if is_classifier(config) else language_class(config)
    )


def language_class(config: Any) -> Any:
    """Returns the class for the whole model with a language head. The causal class would drop some models' towers."""
    is_stored_without = any(name.endswith("ForCausalLM") for name in config.architectures or ())
    is_known = config.model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    if has_towers(config) and is_known and not is_stored_without:
        return transformers.AutoModelForImageTextToText
    return Kind.of(config).auto_class


def require_classifier(config: Any) -> None:
    is_known = config.model_type in modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
    if not is_known and "AutoModelForSequenceClassification" not in getattr(config, "auto_map", ()):
        raise WorkloadError(
            f"transformers has no head that scores a text for {config.model_type} models, which a classifier, "
            "a reward model and PPO's critic need. Use a model of another family, or dpo or grpo."
        )


def load_weights(
    source: str | Path | None, config: Any, auto_class: Any = None, *, new_head: bool = False, **options: Any
) -> Any:
    """Loads a model, and fails on any missing or unused weight other than those of a `new_head`.

    Without a `source`, the weights are the option `state_dict`.
    """
    options.setdefault("trust_remote_code", False)
    if isinstance(attention := options.get("attn_implementation"), str):
        options["attn_implementation"] = for_the_language_model(config, attention)
    if auto_class is transformers.AutoModelForSequenceClassification:
        require_classifier(config)
    with explain_load_errors(source) if source else nullcontext():
        model, report = (auto_class or auto_class_of(config)).from_pretrained(
            source and str(source), config=config, output_loading_info=True, **options
        )
    body = {name.partition(".")[0] for name, _ in model.base_model.named_parameters()} | {
        model.base_model_prefix
    }
    missing, unused = (
        sorted(name for name in report[kind] if not new_head or name.partition(".")[0] in body)
        for kind in ("missing_keys", "unexpected_keys")
    )
    unused = [name for name in unused if not untuned.SPARE_WEIGHTS.search(name)]
    # BERT's pooler serves only a head, and a masked model is saved without it.
    missing += sorted(name for name, *_ in report["mismatched_keys"] if name.partition(".")[0] in body)
    missing = [name for name in missing if not (new_head and ".pooler." in name)]
    if missing or unused:
        problems = [f"{abbreviate(missing, 3)} would be random"] if missing else []
        problems += [f"{abbreviate(unused, 3)} would go unused"] if unused else []
        raise WorkloadError(
            f"the weights of {source} do not fit a {type(model).__name__}: {', and '.join(problems)}. "
            "Name a model of that kind, and check its config.json and any model.config_overrides."
        )
    generation_config.make_savable(model)
    if source and Kind.of(config) is Kind.CAUSAL:
        revision, names = options.get("revision"), untuned.PROCESSOR_FILES if has_towers(model.config) else ()
        files = tuple(filter(None, (optional_file(source, name, revision) for name in names)))
        untuned.attach(model, untuned.find(model, folder_of(source, revision), files))
    name_the_body(model)
    return model


def set_dtype(model: Any, dtype: str) -> None:
    """Casts the weights. Buffers, and the layers that the model keeps in float32, stay as they are."""
    if dtype == "auto":
        return
    kept = transformers_internals.float32_modules(model, dtype)
    for name, weight in model.named_parameters():
        if weight.is_floating_point() and not kept.intersection(name.split(".")):
            if weight.dtype is not getattr(torch, dtype):
                weight.data = weight.data.to(getattr(torch, dtype))
                scratch.put_away(weight)
            if not weight.isfinite().all():
                raise WorkloadError(f"{name} is not finite in {dtype}. Use model.dtype=bfloat16 or float32.")
    for config in (model.config, *(getattr(model.config, name) for name in model.config.sub_configs)):
        if config is not None:
            config.dtype = getattr(torch, dtype)


def load_tokenizer(source: str | Path, **hub: Any) -> Any:
    """Loads a tokenizer and makes sure of a pad token. Padding is masked by position, so any token can serve."""
    hub.setdefault("trust_remote_code", False)
    with explain_load_errors(source):
        tokenizer = transformers.AutoTokenizer.from_pretrained(str(source), **hub)
    # Given a config but no tokenizer files, transformers makes up an empty tokenizer.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise WorkloadError(f"{source} has no tokenizer. Put the model's tokenizer files beside its weights.")
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token or tokenizer.convert_ids_to_tokens(0)
    return tokenizer


def encode(tokenizer: Any, texts: list[str]) -> list[list[int]]:
    """Tokenizes for a causal model, with one beginning-of-text token if the model expects it, and no end token."""
    bos, adds_bos = tokenizer.bos_token_id, expects_bos(tokenizer)
    encoded: list[list[int]] = tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
    for ids in encoded:
        if adds_bos:
            ids.insert(0, bos)
        while ids[:2] == [bos, bos]:
            del ids[0]
    return encoded


def expects_bos(tokenizer: Any) -> bool:
    return tokenizer.bos_token_id is not None and tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]


def with_end_token(tokenizer: Any, ids: list[int]) -> list[int]:
    """Ends plain text with the token that ends a document."""
    saved = tokenizer.init_kwargs.get(END_OF_TEXT)
    end = tokenizer.convert_tokens_to_ids(saved) if saved else tokenizer.eos_token_id
    return ids if end is None or ids[-1:] == [end] else [*ids, end]


def end_token_ids(model: Any, tokenizer: Any) -> set[int]:
    """Returns the tokens at which generation stops: the model's own, and the tokenizer's."""
    own = model.generation_config.eos_token_id
    stops = tokenizer.convert_tokens_to_ids(tokenizer.init_kwargs.get(STOP_TOKENS, []))
    return {*(own if isinstance(own, list) else [own]), tokenizer.eos_token_id, *stops} - {None}


def share_per_umask(folder: Path) -> None:
    """Gives safetensors files the mode of any other new file. The library makes them readable by their owner only."""
    umask = os.umask(0o077)
    os.umask(umask)
    for path in folder.rglob("*.safetensors"):
        path.chmod(0o666 & ~umask)
