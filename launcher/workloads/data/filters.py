"""Applies datatrove's quality filters, set up for the documents' language."""

from typing import Any

from launcher.settings.quality_filtering import QualityFilteringSettings, known_language
from launcher.workloads.stage_run import WorkloadError

_FILTERS = {
    "gopher_repetition": "GopherRepetitionFilter",
    "gopher_quality": "GopherQualityFilter",
    "c4_quality": "C4QualityFilter",
    "fineweb_quality": "FineWebQualityFilter",
}


class DocumentFilter:
    def __init__(self, settings: QualityFilteringSettings) -> None:
        from datatrove.data import Document
        from datatrove.pipeline import filters

        self._document = Document
        self._filters: dict[str, Any] = {}
        if not settings.filters.wanted:
            return
        words = _word_tokenizer(settings.language)
        for name, chosen in settings.filters:
            if chosen.enabled:
                options = chosen.model_dump(exclude={"enabled"})
                if name == "gopher_quality" and options["stop_words"] is None:
                    options["stop_words"] = _stop_words(settings.language)
                self._filters[name] = getattr(filters, _FILTERS[name])(language=words, **options)

    def filter(self, text: str) -> tuple[str, str | None]:
        """Returns the text as the filters leave it, and the reason to drop it, if any."""
        if not text.strip():
            return text, "empty"
        document = self._document(text, "")
        for name, rules in self._filters.items():
            verdict = rules.filter(document)
            kept, reason = verdict if isinstance(verdict, tuple) else (verdict, "")
            if not kept:
                return text, f"{name}/{reason}"
        return document.text, None


def _word_tokenizer(language: str) -> Any:
    """Returns spaCy's tokenizer if it is known, since datatrove may take a bare code for another language."""
    from datatrove.utils.word_tokenizers import SpaCyTokenizer, load_word_tokenizer

    try:
        code = known_language(language)
        tokenizer = SpaCyTokenizer(code) if code else load_word_tokenizer(language)
        # Some import their own packages only when first used.
        tokenizer.word_tokenize("a")
    except (ValueError, ImportError) as error:
        raise WorkloadError(
            f"language {language!r} cannot be cut into words ({error}). Install what it needs, or choose another."
        ) from None
    return tokenizer


def _stop_words(language: str) -> list[str] | None:
    """Returns the language's stop words, or None for Gopher's own, which are English."""
    from spacy.util import get_lang_class

    code = known_language(language)
    return None if code in (None, "en") else sorted(get_lang_class(str(code)).Defaults.stop_words)
