"""Defines the settings of `quality_filtering`."""

import re
from typing import Annotated

from pydantic import Field

from launcher.settings.data_source import DataSource
from launcher.settings.sharded import ShardedSettings
from validations.types import Line, Settings

Share = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=0)]
PhraseLimits = tuple[tuple[Annotated[int, Field(ge=1)], Share], ...]
# Languages that part words by spaces, and whose tokenizer and stop words come with spaCy.
_CODES = (
    "af afr, ar ara arb, az aze azj, bg bul, ca cat, cs ces, da dan, de deu, el ell, en eng, es spa, et est ekk, "
    "eu eus, fa fas, fi fin, fr fra, ga gle, he heb, hi hin, hr hrv, hu hun, hy hye, id ind, is isl, it ita, "
    "ky kir, la lat, lb ltz, lg lug, lt lit, lv lav lvs, mk mkd, ms msa zsm, nb nob no, nl nld, pl pol, pt por, "
    "ro ron, ru rus, sk slk, sl slv, sq sqi als, sr srp, sv swe, tn tsn, tr tur, tt tat, uk ukr"
)
LANGUAGES = {codes[0]: codes for codes in map(str.split, _CODES.split(", "))}
OWN_FULL_STOP = ("hi", "hy")
WITH_SCRIPT = re.compile(r"[a-z]{2,3}_[A-Z][a-z]{3}")


def known_language(language: str) -> str | None:
    """Returns the two-letter code of a language, if the filters have rules for it."""
    return next((code for code, codes in LANGUAGES.items() if language.lower() in codes), None)


class GopherRepetition(Settings):
    enabled: bool = True
    """Drop documents that repeat their own lines, paragraphs or phrases."""
    dup_line_frac: Share | None = 0.3
    """The largest share of repeated lines."""
    dup_para_frac: Share | None = 0.3
    """The largest share of repeated paragraphs."""
    dup_line_char_frac: Share | None = 0.2
    """The largest share of characters in repeated lines."""
    dup_para_char_frac: Share | None = 0.2
    """The largest share of characters in repeated paragraphs."""
    top_n_grams: PhraseLimits = ((2, 0.2), (3, 0.18), (4, 0.16))
    """Pairs of a phrase length, and the largest share of characters in the most frequent such phrase."""
    dup_n_grams: PhraseLimits = ((5, 0.15), (6, 0.14), (7, 0.13), (8, 0.12), (9, 0.11), (10, 0.1))
    """Pairs of a phrase length, and the largest share of characters in all repeated such phrases."""


class GopherQuality(Settings):
    enabled: bool = True
    """Drop documents that do not read as prose. A null threshold is not checked."""
    min_doc_words: Count | None = 50
    """The fewest words."""
    max_doc_words: Count | None = 100_000
    """The most words."""
    min_avg_word_length: Count | None = 3
    """The shortest mean word."""
    max_avg_word_length: Count | None = 10
    """The longest mean word."""
    max_symbol_word_ratio: Share | None = 0.1
    """The most hashes, or ellipses, to a word."""
    max_bullet_lines_ratio: Share | None = 0.9
    """The largest share of lines that start with a bullet."""
    max_ellipsis_lines_ratio: Share | None = 0.3
    """The largest share of lines that end in an ellipsis."""
    max_non_alpha_words_ratio: Share | None = 0.8
    """Despite its name, the smallest share of words that hold a letter."""
    min_stop_words: Count | None = 2
    """The fewest stop words."""
    stop_words: tuple[Line, ...] | None = None
    """Very frequent words of the language. By default Gopher's eight for English, and else spaCy's."""


class C4Quality(Settings):
    enabled: bool = False
    """Remove lines that are no sentences, and drop pages of code or boilerplate. This edits the text."""
    filter_no_terminal_punct: bool = True
    """Remove lines that end without punctuation."""
    min_words_per_line: Count = 3
    """Remove shorter lines."""
    min_num_sentences: Count = 5
    """Drop documents that keep fewer sentences."""
    filter_curly_bracket: bool = True
    """Drop documents that hold a `{`."""


class FineWebQuality(Settings):
    enabled: bool = False
    """Drop documents that look like lists or menus."""
    line_punct_thr: Share = 0.12
    """The smallest share of lines that end in punctuation."""
    short_line_thr: Share = 0.67
    """The largest share of short lines."""
    short_line_length: Count = 30
    """The most characters in a short line."""
    char_duplicates_ratio: Share = 0.01
    """The largest share of characters in repeated lines."""
    new_line_ratio: Share = 0.3
    """The most line breaks to a word."""


class Filters(Settings):
    """The filters apply in this order."""

    gopher_repetition: GopherRepetition = GopherRepetition()
    gopher_quality: GopherQuality = GopherQuality()
    c4_quality: C4Quality = C4Quality()
    fineweb_quality: FineWebQuality = FineWebQuality()

    @property
    def wanted(self) -> bool:
        return any(rules.enabled for _, rules in self)


class Deduplication(Settings):
    exact: bool = True
    """Keep only the first of equal documents."""
    minhash: bool = True
    """Keep only the first of similar documents. The defaults catch about 72% of shared phrases and more."""
    n_grams: int = Field(5, ge=1)
    """Words in a phrase."""
    num_buckets: int = Field(14, ge=1)
    """More buckets catch less similar documents."""
    hashes_per_bucket: int = Field(8, ge=1)
    """More hashes ask for more similarity."""

    @property
    def wanted(self) -> bool:
        return self.exact or self.minhash


class UndividedSource(DataSource):
    val_share: float = Field(0, ge=0, lt=1)
    """The share of documents held out. By default the stage that reads the output holds some out."""


class QualityFilteringSettings(ShardedSettings):
    data: UndividedSource = UndividedSource()
    language: Line = "en"
    """The ISO 639 code that decides the filters' words and stop words. De-duplication suits any language."""
    filters: Filters = Filters()
    deduplication: Deduplication = Deduplication()
    min_kept_share: Share = 0.1
    """The stage fails if it keeps a smaller share of the documents."""
    examples: Count = 3
    """Dropped documents to show in the report for each reason."""
