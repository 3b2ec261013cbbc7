"""Loads a model or an adapter, from a folder or the hub, together with its tokenizer.

Ranks that ask for the same hub file wait on the cache's lock, so a node downloads it once.
"""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto import modeling_auto
from transformers.utils import cached_file

from launcher.workloads import bottleneck
from launcher.workloads.stage_run import WorkloadError
from validations.errors import suggest

PEFT_CONFIG_FILE = "adapter_config.json"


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


@dataclass(frozen=True)
class AdapterFiles:
    folder: Path
    base_model: str
    is_bottleneck: bool


def load(
    source: str | Path,
    *,
    base_model: str | Path | None = None,
    trust_remote_code: bool = False,
    revision: str | None = None,
    **options: Any,
) -> Loaded:
    """A model, or an adapter on its base model (`base_model`, else the one that it names), in eval mode.

    `options` go to `from_pretrained`: `dtype`, `device_map`, `attn_implementation`.
    """
    adapter = find_adapter(source, revision)
    hub: dict[str, Any] = {"trust_remote_code": trust_remote_code, "revision": None if adapter else revision}
    base = (base_model or adapter.base_model) if adapter else source
    config = load_config(base, **hub)
    model = load_weights(base, config, **hub, **options)
    if adapter is None:
        return Loaded(model, load_tokenizer(base, **hub), Kind.of(config))
    if adapter.is_bottleneck:
        model = bottleneck.load(model, adapter.folder)
    else:
        from peft import PeftModel

        with _explained(source):
            model = PeftModel.from_pretrained(model, str(source), revision=revision)
    has_tokenizer = (adapter.folder / "tokenizer_config.json").exists()
    tokenizer = load_tokenizer(adapter.folder if has_tokenizer else base, **hub)
    return Loaded(model.eval(), tokenizer, Kind.of(config))


def find_adapter(source: str | Path, revision: str | None = None) -> AdapterFiles | None:
    """What `source` holds if it is an adapter; None if it is a whole model."""
    folder = Path(source)
    if not folder.is_dir():
        with _explained(source):
            found = cached_file(
                str(source),
                PEFT_CONFIG_FILE,
                revision=revision,
                _raise_exceptions_for_missing_entries=False,
                _raise_exceptions_for_connection_errors=False,
            )
        if found is None:
            return None
        folder = Path(found).parent
    for name in (PEFT_CONFIG_FILE, bottleneck.CONFIG_FILE):
        if (folder / name).exists():
            base = json.loads((folder / name).read_text(encoding="utf-8"))["base_model_name_or_path"]
            return AdapterFiles(folder, base, name == bottleneck.CONFIG_FILE)
    return None


def load_config(source: str | Path, overrides: Mapping[str, Any] | None = None, **hub: Any) -> Any:
    hub.setdefault("trust_remote_code", False)
    with _explained(source):
        config = transformers.AutoConfig.from_pretrained(str(source), **hub)
        if overrides:
            require_fields(config, overrides)
            config = transformers.AutoConfig.from_pretrained(str(source), **hub, **overrides)
    stored = getattr(config, "quantization_config", None)
    if isinstance(stored, dict) and stored.get("quant_method") == "mxfp4":
        # On a GPU transformers would keep it so, which cannot be trained and needs kernels from the hub.
        stored["dequantize"] = True
    return config


def require_fields(config: Any, overrides: Mapping[str, Any]) -> None:
    """transformers drops a field that it does not know without a word."""
    for name in overrides:
        if not hasattr(config, name):
            raise WorkloadError(
                f"model.config_overrides.{name}: a {config.model_type} config has no such field. "
                + suggest(name, config.to_dict())
            )


def load_weights(source: str | Path, config: Any, auto_class: Any = None, **options: Any) -> Any:
    options.setdefault("trust_remote_code", False)
    with _explained(source):
        return (auto_class or Kind.of(config).auto_class).from_pretrained(
            str(source), config=config, **options
        )


def load_tokenizer(source: str | Path, **hub: Any) -> Any:
    """The tokenizer, with a pad token. Padding is masked by position, so it may double as another token."""
    hub.setdefault("trust_remote_code", False)
    with _explained(source):
        tokenizer = transformers.AutoTokenizer.from_pretrained(str(source), **hub)
    # Given a config but no tokenizer files, transformers makes up an empty tokenizer.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise WorkloadError(f"{source} has no tokenizer. Put the model's tokenizer files beside its weights.")
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token or tokenizer.convert_ids_to_tokens(0)
    return tokenizer


def encode(tokenizer: Any, texts: list[str]) -> list[list[int]]:
    """Token ids for a causal model: the beginning-of-text token once if it expects one, and no end token."""
    bos = tokenizer.bos_token_id
    expects_bos = bos is not None and tokenizer("a")["input_ids"][:1] == [bos]
    encoded: list[list[int]] = tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
    for ids in encoded:
        if expects_bos:
            ids.insert(0, bos)
        while ids[:2] == [bos, bos]:
            del ids[0]
    return encoded


def share_per_umask(folder: Path) -> None:
    """safetensors writes files that only their owner can read; give them the mode of any other new file."""
    umask = os.umask(0o077)
    os.umask(umask)
    for path in folder.rglob("*.safetensors"):
        path.chmod(0o666 & ~umask)


@contextmanager
def _explained(source: str | Path) -> Iterator[None]:
    if os.path.isabs(source) and not os.path.isdir(source):
        raise WorkloadError(
            f"the model folder {source} does not exist on this node. Check the path and mounts."
        )
    try:
        yield
    except (OSError, ValueError) as error:
        reason = " ".join(str(error).split())
        if "gated" in reason.lower():
            cure = (
                f"It is a gated model: accept its terms at https://huggingface.co/{source} and set HF_TOKEN."
            )
        elif "trust_remote_code" in reason:
            cure = "It brings its own code; set trust_remote_code=true if you trust that code."
        elif os.path.isdir(source):
            cure = "The folder needs config.json, the weights and the tokenizer's files."
        else:
            cure = "Check the name, set HF_TOKEN if it is private, or give a folder if the node is offline."
        raise WorkloadError(f"cannot load the model {source}: {reason} {cure}") from error
