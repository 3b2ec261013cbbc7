"""Describes a tokenizer in GGUF's terms, and refuses one that llama.cpp would read otherwise.

The description is of the tokenizer as transformers runs it, since that is what the model was trained with.
It can differ from the tokenizer.json that was published.
"""

import json
import re
from dataclasses import dataclass
from typing import Any

import gguf

from launcher.agent.records import warn
from launcher.workloads import models
from launcher.workloads.export import prompting
from launcher.workloads.models import Loaded
from launcher.workloads.stage_run import WorkloadError

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_WORDS, _SIGNS = rf"{_CONTRACTIONS}|{_LEAD}\p{{L}}+", r" ?[^\s\p{L}\p{N}]+"
_LLAMA3 = rf"{_WORDS}|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_SPACES}"
_QWEN2 = rf"{_WORDS}|\p{{N}}|{_SIGNS}[\r\n]*|{_SPACES}"
_TEKKEN = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}|{_SIGNS}[\r\n/]*|{_SPACES}"

_PRE_TOKENIZERS = {
    (("words",), False): "gpt-2",
    (("digits", "words"), False): "smollm",
    ((_LLAMA3, "bytes"), True): "llama-bpe",
    ((_LLAMA3, "bytes"), False): "dbrx",
    ((_QWEN2, "bytes"), False): "qwen2",
    ((_TEKKEN, "bytes"), True): "tekken",
}
"""llama.cpp has its ways of splitting text built in. This maps a tokenizer's steps and `ignore_merges` to one."""

_ALWAYS_STOPS = (
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"),
    *("<|im_end|>", "<|endoftext|>", "<end_of_turn>"),
)
"""llama.cpp ends an answer at these tokens whether or not the file names them."""
_SPACE = "\u2581"
_NEVER_MERGED = -1e9

Fields = dict[str, Any]


@dataclass(frozen=True)
class Vocabulary:
    tokens: list[str]
    types: list[int]
    merges: list[list[str]]
    pre_tokenizer: str | None
    """It is None for a tokenizer of SentencePiece's kind."""
    adds_space: bool

    def add_to(self, writer: Any, loaded: Loaded) -> None:
        tokenizer = loaded.tokenizer
        writer.add_tokenizer_model("gpt2" if self.pre_tokenizer else "llama")
        writer.add_tokenizer_pre(self.pre_tokenizer or "default")
        writer.add_token_list(self.tokens)
        writer.add_token_types(self.types)
        if self.pre_tokenizer:
            writer.add_token_merges([" ".join(pair) for pair in self.merges])
        else:
            # llama.cpp joins the pair whose result scores highest, so an earlier merge gets a higher score.
            scores = {"".join(pair): -float(rank) for rank, pair in reversed(list(enumerate(self.merges)))}
            writer.add_token_scores([scores.get(token, _NEVER_MERGED) for token in self.tokens])
        writer.add_add_space_prefix(self.adds_space)
        writer.add_add_bos_token(prompting.adds_bos(tokenizer))
        writer.add_add_eos_token(False)
        roles = stop_roles(loaded)
        named = {
            # Left out, llama.cpp would take an ordinary token for it.
            "bos": roles.get("eos") if tokenizer.bos_token_id is None else tokenizer.bos_token_id,
            "unk": tokenizer.unk_token_id,
            "pad": tokenizer.pad_token_id,
        }
        for role, token in (named | roles).items():
            if token is not None and token < len(self.tokens):
                getattr(writer, f"add_{role}_token_id")(token)
        # Ollama's own engine reads this list in place of llama.cpp's roles.
        writer.add_array("tokenizer.ggml.eos_token_ids", stop_tokens(loaded))
        if isinstance(template := tokenizer.chat_template, dict):
            listed = [{"name": name, "template": _bound(text, tokenizer)} for name, text in template.items()]
            writer.add_chat_template(listed)
        elif template:
            writer.add_chat_template(_bound(template, tokenizer))


def _bound(template: str, tokenizer: Any) -> str:
    """Defines the special tokens that a template uses. llama.cpp gives it only `bos_token` and `eos_token`."""
    tokens = {
        n: text for n, text in tokenizer.special_tokens_map.items() if n not in ("bos_token", "eos_token")
    }
    if tokenizer.bos_token is None:
        tokens["bos_token"] = ""
    used = {name: text for name, text in tokens.items() if re.search(rf"\b{name}\b", template)}
    lines = (f"{{% set {name} = {json.dumps(text, ensure_ascii=False)} %}}\n" for name, text in used.items())
    return "".join(lines) + template


def stop_tokens(loaded: Loaded) -> list[int]:
    """Returns the ids at which generation ends. The tokenizer's own is first."""
    tokenizer = loaded.tokenizer
    ids = (token for token in models.end_token_ids(loaded.model, tokenizer) if 0 <= token < len(tokenizer))
    return sorted(ids, key=lambda token: (token != tokenizer.eos_token_id, token))


def stop_roles(loaded: Loaded) -> dict[str, int]:
    """Gives the stop tokens the three roles at which llama.cpp ends an answer. A template's `eos_token` is `eos`."""
    name, stops = loaded.tokenizer.convert_ids_to_tokens, stop_tokens(loaded)
    needed = stops[:1] + [token for token in stops[1:] if name(token) not in _ALWAYS_STOPS]
    roles = dict(zip(("eos", "eot", "eom"), needed, strict=False))
    if len(roles) < len(needed):
        raise WorkloadError(
            f"a GGUF file can name {len(roles)} stop tokens, and this model has {', '.join(name(needed))}. "
            "Shorten eos_token_id in its generation_config.json."
        )
    return roles


def describe(loaded: Loaded, key: str) -> Vocabulary:
    """Returns the vocabulary, with a token for each row of the embedding. `key` is where the stage's settings lie."""
    tokenizer = loaded.tokenizer
    try:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise _Unsupported("it has no tokenizer.json")
        fields = json.loads(tokenizer.backend_tokenizer.to_str())
        model = fields["model"]
        if model["type"] != "BPE" or model["continuing_subword_prefix"] or model["end_of_word_suffix"]:
            raise _Unsupported(f"it is {model['type']}, and not byte-level or SentencePiece BPE")
        pre_tokenizer = None if model["byte_fallback"] else _pre_tokenizer(fields)
        adds_space = pre_tokenizer is None and _adds_space(fields, bool(tokenizer.chat_template))
    except _Unsupported as why:
        raise WorkloadError(
            f"llama.cpp would not split text as this tokenizer does: {why}. Set {key}.gguf.converter to "
            f"llama.cpp's convert_hf_to_gguf.py, or take gguf out of {key}.formats."
        ) from None
    if stripping := [t["content"] for t in fields["added_tokens"] if t["lstrip"] or t["rstrip"]]:
        warn(f"llama.cpp keeps the spaces beside {', '.join(stripping[:3])}, which this tokenizer drops")
    rows = loaded.model.get_input_embeddings().weight.shape[0]
    return Vocabulary(
        *_tokens(fields, rows, tokenizer.unk_token_id), model["merges"], pre_tokenizer, adds_space
    )


class _Unsupported(Exception):
    pass


def _steps(part: Fields | None) -> list[Fields]:
    if part is None:
        return []
    if part["type"] != "Sequence":
        return [part]
    parts = part.get("pretokenizers") or part.get("normalizers") or ()
    return [step for inner in parts for step in _steps(inner)]


def _pre_tokenizer(fields: Fields) -> str:
    # Qwen's tokenizers compose accents. Nearly all text is in that form already.
    if others := [step["type"] for step in _steps(fields["normalizer"]) if step["type"] != "NFC"]:
        raise _Unsupported(f"it has the normalizer {others[0]}")
    steps = _steps(fields["pre_tokenizer"])
    if name := _PRE_TOKENIZERS.get((tuple(map(_split_of, steps)), fields["model"]["ignore_merges"])):
        return name
    raise _Unsupported(f"its pre-tokenizer ({', '.join(step['type'] for step in steps)}) is not a known one")


def _split_of(step: Fields) -> str:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False, "use_regex": splits}:
            return "words" if splits else "bytes"
        case {"type": "Digits", "individual_digits": True}:
            return "digits"
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
            return str(pattern)
    return "unknown"


def _adds_space(fields: Fields, is_for_chat: bool) -> bool:
    """Returns whether llama.cpp should put a space before a text. It then does so after each special token too."""
    replace = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
    steps = _steps(fields["normalizer"]) + _steps(fields["pre_tokenizer"])
    if steps in ([replace], [{"type": "Prepend", "prepend": _SPACE}, replace]):
        return len(steps) == 2
    match steps:
        case [{"type": "Metaspace", "replacement": "\u2581", "split": False, "prepend_scheme": scheme}]:
            if scheme != "first":
                return bool(scheme == "always")
            # A chat starts with a special token, and so gets no space at all.
            choice = "none, as a chat needs" if is_for_chat else "one there and after each special token"
            warn(
                f"this tokenizer adds a space only at the start of a text. llama.cpp cannot, and adds {choice}"
            )
            return not is_for_chat
    raise _Unsupported(f"its steps ({', '.join(step['type'] for step in steps)}) are not SentencePiece's")


def _tokens(fields: Fields, rows: int, unknown: int | None) -> tuple[list[str], list[int]]:
    kind, has_bytes = gguf.TokenType, fields["model"]["byte_fallback"]
    found = {
        number: (text, kind.BYTE if has_bytes and re.fullmatch("<0x[0-9A-F]{2}>", text) else kind.NORMAL)
        for text, number in fields["model"]["vocab"].items()
    }
    for added in fields["added_tokens"]:
        found[added["id"]] = (added["content"], kind.CONTROL if added["special"] else kind.USER_DEFINED)
    if has_bytes and unknown in found:
        found[unknown] = (found[unknown][0], kind.UNKNOWN)
    if beyond := [text for number, (text, _) in found.items() if number >= rows]:
        warn(f"the model has no embedding for {', '.join(beyond[:3])}, so llama.cpp reads that as plain text")
    listed = [found.get(number, (f"[PAD{number}]", kind.UNUSED)) for number in range(rows)]
    return [text for text, _ in listed], [int(type_) for _, type_ in listed]
