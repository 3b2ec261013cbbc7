"""Judges documents with datatrove: the filters' verdicts, and the keys by which duplicates are found."""

import array
import hashlib
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from launcher.stages.quality_filtering import Deduplication, QualityFilteringSettings
from launcher.workloads.stage_run import WorkloadError

DUPLICATE_REASONS = {1: "duplicate/exact", 2: "duplicate/minhash"}
"""By a document's verdict. 0 keeps it."""

_FILTERS = {
    "gopher_repetition": "GopherRepetitionFilter",
    "gopher_quality": "GopherQualityFilter",
    "c4_quality": "C4QualityFilter",
    "fineweb_quality": "FineWebQualityFilter",
}
_KEY_BYTES = 8
# A signature takes a kilobyte for each phrase in hand.
_PHRASES_AT_ONCE = 8192


def _key(content: bytes) -> bytes:
    return hashlib.blake2b(content, digest_size=_KEY_BYTES).digest()


class Judge:
    def __init__(self, settings: QualityFilteringSettings, scratch: Path) -> None:
        from datatrove.data import Document
        from datatrove.pipeline import filters
        from datatrove.pipeline.dedup.minhash import MinhashConfig, MinhashDedupSignature
        from datatrove.utils.word_tokenizers import load_word_tokenizer

        language = settings.language
        try:
            load_word_tokenizer(language)
        except (ValueError, ImportError) as error:
            raise WorkloadError(
                f"language {language!r} cannot be cut into words ({error}). Choose another."
            ) from None
        self._document = Document
        self._filters: dict[str, Any] = {}
        for name, chosen in settings.filters:
            if chosen.enabled:
                options = chosen.model_dump(exclude={"enabled"})
                self._filters[name] = getattr(filters, _FILTERS[name])(language=language, **options)
        self._wanted = settings.deduplication
        config = MinhashConfig(self._wanted.n_grams, self._wanted.num_buckets, self._wanted.hashes_per_bucket)
        self._signer = MinhashDedupSignature(str(scratch), config, language)

    def filter(self, text: str) -> tuple[str, str | None]:
        """The text as the filters leave it, and the reason to drop it, if any."""
        if not text.strip():
            return text, "empty"
        document = self._document(text, "")
        for name, rules in self._filters.items():
            verdict = rules.filter(document)
            kept, reason = verdict if isinstance(verdict, tuple) else (verdict, "")
            if not kept:
                return text, f"{name}/{reason}"
        return document.text, None

    def keys(self, text: str) -> bytes:
        """A key for the whole text, then one for each MinHash bucket. Duplicates share at least one."""
        whole = _key(text.encode())
        if not self._wanted.minhash:
            return whole
        phrases = self._signer.get_shingles(text)
        if not len(phrases):
            return whole * (1 + self._wanted.num_buckets)
        starts = range(0, len(phrases), _PHRASES_AT_ONCE)
        parts = [self._signer.get_signature(phrases[start : start + _PHRASES_AT_ONCE]) for start in starts]
        buckets = (map(min, zip(*bucket, strict=True)) for bucket in zip(*parts, strict=True))
        return whole + b"".join(_key(array.array("Q", bucket).tobytes()) for bucket in buckets)


class DuplicateSearch:
    """Marks each document that shares a key with an earlier one. Holds one column of keys at a time."""

    def __init__(self, key_files: Sequence[Path], wanted: Deduplication) -> None:
        import numpy

        self._files = key_files
        self._width = 1 + wanted.num_buckets * wanted.minhash
        self._counts = [file.stat().st_size // (_KEY_BYTES * self._width) for file in key_files]
        self._verdicts = numpy.zeros(sum(self._counts), numpy.uint8)
        self.columns = range(0 if wanted.exact else 1, self._width)

    def search(self, column: int) -> None:
        import numpy

        keys = numpy.concatenate(
            [numpy.fromfile(file, "<u8")[column :: self._width].copy() for file in self._files]
        )
        repeated = self._verdicts == 0
        repeated[numpy.unique(keys, return_index=True)[1]] = False
        self._verdicts[repeated] = 2 if column else 1

    def verdicts(self) -> list[bytes]:
        """For each file, a byte a document."""
        ends = list(itertools.accumulate(self._counts))
        return [
            self._verdicts[end - count : end].tobytes() for end, count in zip(ends, self._counts, strict=True)
        ]
