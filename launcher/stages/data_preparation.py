"""The stage that tokenizes and packs text: the user's own, the Pile, mC4 or the RedPajama sample."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Annotated, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field

from launcher.plan import Artifact, Job
from launcher.stages.base import ByFamily, Need, Stage
from launcher.stages.data_source import DataLocation, DataSource
from launcher.stages.sharded import ShardedSettings, corpus_need, reading_packages, reads_corpus, sharded_job
from validations.errors import Fault, suggest
from validations.types import Items, Line, Location, Settings, spell

PILE_SHARDS = 30
DEFAULT_VOCAB_SIZE = 32_000
# Every byte, and the special tokens.
_SMALLEST_VOCABULARY = 260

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
    vocab_size: int | None = Field(None, ge=_SMALLEST_VOCABULARY, le=2**24)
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


P = TypeVar("P", bound=DataPreparationSettings)


class DataPreparation(Stage[P]):
    settings_model = DataPreparationSettings
    cpu_only = True

    def public_corpus(self) -> str | None:
        """In words, what this family reads when it is given no other data."""
        return None

    def takes(self) -> Sequence[Need]:
        needs = list(corpus_need(self.settings.data, has_own_data=self.public_corpus() is not None))
        if not self.settings.tokenizer.name_or_path and not self.settings.tokenizer.vocab_size:
            needs.append(Need("model", (Artifact.MODEL,), "tokenizer.name_or_path", optional=True))
        return needs

    def makes(self) -> Sequence[Artifact]:
        return (Artifact.DATASET,)

    @property
    def trains_a_tokenizer(self) -> bool:
        tokenizer = self.settings.tokenizer
        return not tokenizer.name_or_path and bool(
            tokenizer.vocab_size or not self.context.maker_of(Artifact.MODEL)
        )

    def check(self) -> Iterable[Fault]:
        tokenizer = self.settings.tokenizer
        size, least = tokenizer.vocab_size or DEFAULT_VOCAB_SIZE, _SMALLEST_VOCABULARY + tokenizer.sentinels
        if size < least:
            problem = (
                f"leaves no room for {tokenizer.sentinels} sentinels beside {_SMALLEST_VOCABULARY} tokens"
            )
            yield self.fault("tokenizer.vocab_size", problem, f"Use at least {least}", size)

    def job(self, base: Job) -> Job:
        settings = self.settings
        packages = ["tokenizers", *reading_packages(base, settings.data)]
        if settings.tokenizer.name_or_path or any(given.name == "model" for given in base.inputs):
            packages += ["transformers", "sentencepiece", "protobuf"]
        notes = list(base.notes)
        if corpus := self.public_corpus():
            if settings.data.train_dir or reads_corpus(base):
                notes.append(f"Reads {settings.data.train_dir or 'the earlier corpus'} in place of {corpus}.")
            else:
                notes.append(f"Streams {corpus}.")
                packages += ["huggingface_hub", "zstandard"]
        if (settings.tokenizer.name_or_path or "").startswith("meta-llama/") and not settings.hf_access_token:
            notes.append("The tokenizer is gated: accept its licence on the hub, and export HF_TOKEN.")
        job = sharded_job(base, settings, "data_preparation", packages)
        records = settings.data.to_check(f"{self.context.key}.data", "text")
        counted = {key: {**details, "drops_empty_text": True} for key, details in records.items()}
        return replace(job, notes=tuple(notes), records=counted)


class PileDataPreparation(DataPreparation[PileSettings]):
    settings_model = PileSettings

    def public_corpus(self) -> str:
        pile = self.settings.pile
        return f"{len(pile.shards)} of the Pile's {PILE_SHARDS} shards from {pile.source}"


class MC4DataPreparation(DataPreparation[MC4Settings]):
    settings_model = MC4Settings

    def public_corpus(self) -> str:
        return f"mC4 ({', '.join(self.settings.mc4.languages)}) from {self.settings.mc4.source}"

    def check(self) -> Iterable[Fault]:
        yield from super().check()
        mc4 = self.settings.mc4
        if mc4.weights and set(mc4.weights) != set(mc4.languages):
            cure = f"Give one to each of {', '.join(mc4.languages)}, and to no other"
            yield self.fault("mc4.weights", "does not match mc4.languages", cure, mc4.weights)
        if "://" in mc4.source:
            cure = "Give a hub data set or a folder; for a mirror of the hub, set env_vars.HF_ENDPOINT"
            yield self.fault("mc4.source", "the files under a URL cannot be listed", cure, mc4.source)


DATA_PREPARATION = ByFamily(
    {
        **dict.fromkeys(("generic", "redpajama"), DataPreparation),
        **dict.fromkeys(("gpt3", "t5", "bert", "llama"), PileDataPreparation),
        "mt5": MC4DataPreparation,
    }
)
