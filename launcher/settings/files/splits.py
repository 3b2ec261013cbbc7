"""Decides, by their paths alone, which files are trained on, held out and left out."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from launcher.settings.files import formats

TEST_DATA = "test data"
TRAINING_DATA = "training data"
DESCRIPTION = "describes the data"
UNKNOWN_FORMAT = "not a format that is read"

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval", "evaluation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_WORD = "|".join(SPLIT_WORDS)
_WHOLE_NAME = re.compile(rf"({_WORD})[-_. \d]*(of[-_.]\d+(-[0-9a-f]+)?)?")
_NUMBERED_SHARD = re.compile(rf".+[-_.]({_WORD})[-_.](tfrecord-)?\d+(-of-\d+)?")
_FILLER_WORDS = frozenset({"data", "dataset", "set", "split", "file", "examples", "samples", "part", "of"})
_ALWAYS_DESCRIBES = re.compile(r"readme(\.\w+)?|dataset_(infos?|dict)\.json", re.IGNORECASE)
_MAY_DESCRIBE = re.compile(r"(licen[sc]e|copying|notice|changelog)(\.\w+)?", re.IGNORECASE)


class AmbiguousSplitError(Exception):
    """The names suggest splits, but follow no convention. The caller adds how to fix that."""


@dataclass
class FileSplits:
    train: list[str] = field(default_factory=list)
    validation: list[str] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)
    """Maps each file that is left out to the reason."""

    def add(self, path: str, split: str) -> None:
        if split == "test":
            self.left_out[path] = TEST_DATA
        else:
            (self.validation if split == "validation" else self.train).append(path)


@dataclass(frozen=True)
class _PartialMatch:
    """Describes a split's name, such as `train`, that is only a part of a file's or folder's name."""

    word: str
    rest: tuple[str, ...]
    is_numbered_shard: bool


def select_data_files(
    paths: Iterable[str], is_text: Callable[[str], bool]
) -> tuple[list[str], dict[str, str]]:
    """Returns the data files, and why each other file is left out. `is_text` checks a file with no extension."""
    names = {path: path.rpartition("/")[2] for path in paths}
    left_out = {path: DESCRIPTION for path, name in names.items() if _ALWAYS_DESCRIBES.fullmatch(name)}
    # Among documents, any text is one more. Beside records or `train.txt`, a licence is not.
    only_documents = not any(
        formats.holds_records(name) or (formats.format_of(name) and _whole_name(_stem(name)) == "train")
        for path, name in names.items()
        if path not in left_out
    )
    for path, name in names.items():
        if path in left_out:
            continue
        if not only_documents and _MAY_DESCRIBE.fullmatch(name):
            left_out[path] = DESCRIPTION
        elif not (formats.format_of(name) or (only_documents and "." not in name and is_text(path))):
            left_out[path] = UNKNOWN_FORMAT
    return [path for path in names if path not in left_out], left_out


def named_splits(paths: Sequence[str]) -> dict[str, str]:
    """Returns the split of each path that names one: `test/a.txt`, `test.jsonl`, `test-00000-of-00002.parquet`."""
    splits: dict[str, str] = {}
    hints: dict[str, _PartialMatch] = {}
    for path in paths:
        *folders, name = path.lower().split("/")
        parts = [*folders, _stem(name)]
        if split := next(filter(None, map(_whole_name, parts)), None):
            splits[path] = split
        if hint := next(filter(None, map(_partial_match, parts)), None):
            hints[path] = hint

    # Of `c4-train.00000-of-01024` and `c4-validation.00000-of-00008`, neither name alone would be enough.
    shards = {path: hint for path, hint in hints.items() if hint.is_numbered_shard and path not in splits}
    sides = defaultdict(set)
    for hint in shards.values():
        sides[hint.rest].add(SPLIT_WORDS[hint.word])
    for path, hint in shards.items():
        if "train" in sides[hint.rest] and len(sides[hint.rest]) > 1:
            splits[path] = SPLIT_WORDS[hint.word]
    _require_unambiguous(splits, hints)
    return splits


def split_folder(path: str) -> str | None:
    """Returns the split that the first part of a path names, if any."""
    first, slash, _ = path.lower().partition("/")
    return _whole_name(first if slash else _stem(first))


def _require_unambiguous(splits: dict[str, str], hints: dict[str, _PartialMatch]) -> None:
    """Raises for `squad_test.jsonl` beside `squad_train.jsonl`, but not for a document like `blood_test.txt`."""
    training = {path: hint for path, hint in hints.items() if SPLIT_WORDS[hint.word] == "train"}
    twins = {hint.rest: path for path, hint in training.items()}
    plain = next((path for path in training if _is_clearly_training(path, hints[path], splits)), None)
    for path, hint in hints.items():
        if path not in splits and path not in training and (other := twins.get(hint.rest, plain)):
            raise AmbiguousSplitError(
                f"{path}, beside {other}, may be {SPLIT_WORDS[hint.word]} data, but only a whole name says so"
            )


def _is_clearly_training(path: str, hint: _PartialMatch, splits: dict[str, str]) -> bool:
    """Accepts `train.txt`, `training.csv` and `my_train.csv`, but not `training.md` or `train_times.txt`."""
    is_whole = splits.get(path) == "train"
    if formats.holds_records(path):
        return is_whole or hint.word == "train"
    return is_whole and hint.word == "train"


def _stem(name: str) -> str:
    return formats.without_extension(name).lower()


def _whole_name(part: str) -> str | None:
    match = _WHOLE_NAME.fullmatch(part)
    return SPLIT_WORDS[match[1]] if match else None


def _partial_match(part: str) -> _PartialMatch | None:
    words = re.findall(r"[^\W\d_]+", part)
    word = next((word for word in words if word in SPLIT_WORDS), None)
    if word is None:
        return None
    rest = tuple(other for other in words if other != word and other not in _FILLER_WORDS)
    return _PartialMatch(word, rest, bool(_NUMBERED_SHARD.fullmatch(part)))
