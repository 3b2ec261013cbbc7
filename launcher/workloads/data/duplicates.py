"""Finds repeated documents: equal ones by a hash, and similar ones by datatrove's MinHash signatures."""

import hashlib
import itertools
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from launcher.settings.quality_filtering import Deduplication

REASONS = {1: "duplicate/exact", 2: "duplicate/minhash"}
"""Maps a document's verdict to the reason for dropping it. Verdict 0 keeps it."""

_KEY_BYTES = 8
# A signature takes a kilobyte for each phrase in hand.
_PHRASES_AT_ONCE = 8192
_PAIRS_AT_ONCE = 1 << 16
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
# Numbers, accents and operators carry meaning, and the punctuation of prose does not.
_WORD = rf"[{_UNSPACED}]|\d+(?:[.,:]\d+)*|[^\W\d{_UNSPACED}]+|[\p{{Sm}}\p{{Sc}}*/%^]|-(?=\s*\d)"


def _key(content: bytes) -> bytes:
    return hashlib.blake2b(content, digest_size=_KEY_BYTES).digest()


def _layout(wanted: Deduplication) -> Any:
    """Returns a signature's dtype: a key for the text, one for each bucket, and a byte of each MinHash value."""
    import numpy

    buckets = wanted.num_buckets if wanted.minhash else 0
    return numpy.dtype(
        [("keys", "<u8", (1 + buckets,)), ("sketch", "u1", (buckets * wanted.hashes_per_bucket,))]
    )


class Signer:
    """Computes signatures in any language. In a script without spaces, each character counts as a word."""

    def __init__(self, wanted: Deduplication, scratch: Path) -> None:
        import regex
        from datatrove.pipeline.dedup.minhash import MinhashConfig, MinhashDedupSignature
        from datatrove.utils.hashing import create_hash_func

        config = MinhashConfig(wanted.n_grams, wanted.num_buckets, wanted.hashes_per_bucket)
        self._wanted = wanted
        self._minhash = MinhashDedupSignature(str(scratch), config)
        self._hash = create_hash_func(config.hash_config)
        self._word = regex.compile(_WORD)

    def sign(self, text: str) -> bytes:
        """Returns the text's signature, as `_layout` describes it. Duplicates share at least one key."""
        import numpy

        whole, size = _key(text.encode()), self._wanted.n_grams
        if not self._wanted.minhash:
            return whole
        # datatrove's own phrases read every number as 0, which makes all sums of one form the same.
        words = self._word.findall(unicodedata.normalize("NFKC", text).casefold())
        phrases = [" ".join(words[at : at + size]) for at in range(len(words) - size + 1)] or [text]
        hashes = numpy.fromiter(map(self._hash, phrases), numpy.uint64).reshape(-1, 1)
        starts = range(0, len(hashes), _PHRASES_AT_ONCE)
        parts = [self._minhash.get_signature(hashes[start : start + _PHRASES_AT_ONCE]) for start in starts]
        buckets = numpy.array(parts, "<u8").min(axis=0)
        keys = b"".join(_key(bucket.tobytes()) for bucket in buckets)
        return whole + keys + bytes(buckets.astype("u1").tobytes())


class DuplicateSearch:
    """Marks each document that is like an earlier one. It holds one column of keys in memory at a time."""

    def __init__(self, files: Sequence[Path], wanted: Deduplication) -> None:
        import numpy

        self._files, self._layout = files, _layout(wanted)
        counts = (file.stat().st_size // self._layout.itemsize for file in files)
        self._starts = [0, *itertools.accumulate(counts)]
        self._verdicts = numpy.zeros(self._starts[-1], numpy.uint8)
        self._least_similarity = (1 / wanted.num_buckets) ** (1 / wanted.hashes_per_bucket)
        self.columns = range(0 if wanted.exact else 1, self._layout["keys"].shape[0])

    def search(self, column: int) -> None:
        import numpy

        if not len(self._verdicts):
            return
        filled = (file for file in self._files if file.stat().st_size)
        keys = numpy.concatenate([self._mapped(file)["keys"][:, column].copy() for file in filled])
        _, firsts, groups = numpy.unique(keys, return_index=True, return_inverse=True)
        repeated = self._verdicts == 0
        repeated[firsts] = False
        if column == 0:
            self._verdicts[repeated] = 1
            return
        # Among many documents of one template, some share a bucket by chance. So each match is measured.
        candidates = numpy.flatnonzero(repeated)
        for start in range(0, len(candidates), _PAIRS_AT_ONCE):
            later = candidates[start : start + _PAIRS_AT_ONCE]
            similarity = (self._sketches(later) == self._sketches(firsts[groups[later]])).mean(axis=1)
            self._verdicts[later[similarity >= self._least_similarity]] = 2

    def verdicts(self) -> list[bytes]:
        """Returns the verdicts of each file, as one byte for each document."""
        return [self._verdicts[start:end].tobytes() for start, end in itertools.pairwise(self._starts)]

    def _mapped(self, file: Path) -> Any:
        import numpy

        return numpy.memmap(file, self._layout, "r")

    def _sketches(self, documents: Any) -> Any:
        import numpy

        found = numpy.empty((len(documents), *self._layout["sketch"].shape), numpy.uint8)
        owners = numpy.searchsorted(self._starts, documents, side="right") - 1
        for owner in numpy.unique(owners):
            its = owners == owner
            sketches = self._mapped(self._files[owner])["sketch"]
            found[its] = sketches[documents[its] - self._starts[owner]]
        return found
