"""Defines the settings of `data_preparation`."""

import re
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field

from launcher.settings.data_source import DataLocation, DataSource
from launcher.settings.sharded import ShardedSettings
from validations.errors import suggest
from validations.types import Items, Line, Location, Settings, spell

PILE_SHARDS = 30
DEFAULT_VOCAB_SIZE = 32_000
# Every byte, and the special tokens.
SMALLEST_VOCABULARY = 260


MC4_LANGUAGES = re.findall(
    r"\S+",
    """af am ar az be bg bg-Latn bn ca ceb co cs cy da de el el-Latn en eo es et eu fa fi fil fr fy ga gd gl
    gu ha haw hi hi-Latn hmn ht hu hy id ig is it iw ja ja-Latn jv ka kk km kn ko ku ky la lb lo lt lv mg mi
    mk ml mn mr ms mt my ne nl no ny pa pl ps pt ro ru ru-Latn sd si sk sl sm sn so sq sr st su sv sw ta te tg
    th tr uk und ur uz vi xh yi yo zh zh-Latn zu""",
)


def _shard_numbers(value: object) -> list[int]:
    numbers = set[int]()
    for item in value if isinstance(value, list | tuple) else [value]:
        for part in spell(item).split(","):
            match = re.fullmatch(r"\s*(\d+)\s*(?:-\s*(\d+)\s*)?", part)
            if not match or not int(match[1]) <= int(match[2] or match[1]) < PILE_SHARDS:
                raise ValueError(f"the shards are 0 to {PILE_SHARDS - 1}. Write 3, 0-9 or [0-3,7]")
            numbers.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return sorted(numbers)


def _mc4_language(code: str) -> str:
    if code not in MC4_LANGUAGES:
        cure = (
            "It spells Hebrew iw" if code == "he" else suggest(code, MC4_LANGUAGES, most=len(MC4_LANGUAGES))
        )
        raise ValueError(f"mC4 has no such language. {cure}")
    return code


Language = Annotated[Line, AfterValidator(_mc4_language)]


class TokenizerSettings(Settings):
    name_or_path: Location | None = None
    """A tokenizer on the hub or in a folder. Else a new one, or that of an earlier stage's model."""
    revision: Line | None = None
    """Its branch, tag or commit on the hub."""
    trust_remote_code: bool = False
    """Let the tokenizer's repository run its own code."""
    vocab_size: int | None = Field(None, ge=SMALLEST_VOCABULARY, le=2**24)
    """Train a byte-level BPE tokenizer of this size. With no other tokenizer in sight, the size is 32000."""
    sentinels: int = Field(0, ge=0)
    """How many of a new tokenizer's tokens are `<extra_id_N>`, which T5's pre-training needs."""
    sample_characters: int = Field(200_000_000, ge=1)
    """The most text that a new tokenizer learns from, taken evenly from the starts of the shards."""


class DataPreparationSettings(ShardedSettings):
    data: DataSource = DataSource()
    tokenizer: TokenizerSettings = TokenizerSettings()
    sequence_length: int = Field(2048, ge=2)
    """Tokens in a packed sequence."""


class Pile(Settings):
    source: DataLocation = "monology/pile-uncopyrighted"
    """A hub data set, URL or folder that holds `train/00.jsonl.zst` and so on, and `val.jsonl.zst`."""
    revision: Line = "main"
    """Its branch, tag or commit on the hub."""
    shards: Annotated[tuple[int, ...], BeforeValidator(_shard_numbers)] = Field((0,), min_length=1)
    """Which of the 30 training files to take, such as `0-29` or `[0-3,7]`."""
    validation: bool = True
    """Validate on the Pile's own file. Otherwise `data.val_share` is held out."""


class PileSettings(DataPreparationSettings):
    pile: Pile = Pile()


class MC4(Settings):
    source: Location = "allenai/c4"
    """A hub data set or folder that holds `multilingual/c4-<language>.tfrecord-*.json.gz`."""
    revision: Line = "main"
    """Its branch, tag or commit on the hub."""
    languages: Items[Language] = Field(("en",), min_length=1)
    """mC4's language codes."""
    shards_per_language: int | None = Field(1, ge=1)
    """The most training files to take of each language; null takes all."""
    sampling_exponent: float = Field(0.3, ge=0, le=1)
    """A language's share in training is its token count to this power: 1 is as found, 0 is equal shares."""
    weights: dict[Language, Annotated[float, Field(gt=0)]] = Field(default_factory=dict)
    """Each language's share in training, in place of the exponent. They need not add up to 1."""
    validation: bool = True
    """Validate on each language's first validation file. Otherwise `data.val_share` is held out."""


class MC4Settings(DataPreparationSettings):
    mc4: MC4 = MC4()
