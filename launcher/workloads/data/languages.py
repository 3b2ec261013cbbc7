"""Sets the languages of a translation model whose tokenizer marks each text with a code: mBART, NLLB, M2M100."""

from typing import Any

from launcher.workloads.stage_run import WorkloadError
from validations.errors import suggest

_KEYS = "model.data.source_language and model.data.target_language"


def has_languages(tokenizer: Any) -> bool:
    return hasattr(tokenizer, "src_lang") and hasattr(tokenizer, "tgt_lang")


def set_languages(tokenizer: Any, source: str | None, target: str | None) -> None:
    """Sets the languages that are given. Any other stays as the tokenizer was saved."""
    if not source and not target:
        return
    if not has_languages(tokenizer):
        raise WorkloadError(f"the model's tokenizer has no language codes. Remove {_KEYS}.")
    if not tokenizer.tgt_lang and not (source and target):
        raise WorkloadError(f"only one language is given. Set both {_KEYS}.")
    codes = _codes(tokenizer)
    for key, attribute, code in (("source", "src_lang", source), ("target", "tgt_lang", target)):
        if code is None:
            continue
        if code not in codes:
            raise WorkloadError(
                f"model.data.{key}_language: the model's tokenizer has no code {code!r}. {suggest(code, codes)}"
            )
        setattr(tokenizer, attribute, code)
        # What is here is saved with the model, for the stages and programs that load it.
        tokenizer.init_kwargs[attribute] = code


def require_languages(tokenizer: Any) -> None:
    """Raises if no target language is set, since transformers would then use the source language's code."""
    if has_languages(tokenizer) and not tokenizer.tgt_lang:
        raise WorkloadError(
            f"the model translates, and its tokenizer does not say between which languages. Set {_KEYS} "
            f"to its codes, such as {tokenizer.src_lang}."
        )


def first_target_token(tokenizer: Any) -> int | None:
    """Returns the language code that generation must start with, if the tokenizer starts targets with one."""
    if not has_languages(tokenizer) or not tokenizer.tgt_lang:
        return None
    first: int = tokenizer(text_target="")["input_ids"][0]
    return None if first == tokenizer.eos_token_id else first


def _codes(tokenizer: Any) -> list[str]:
    named = tokenizer.special_tokens_map.values()
    others = (token for token in tokenizer.all_special_tokens if token not in named)
    return list(getattr(tokenizer, "lang_code_to_id", None) or others)
