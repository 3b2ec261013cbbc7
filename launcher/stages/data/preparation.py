"""This stage tokenizes and packs text: the user's own, the Pile, mC4 or the RedPajama sample."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

from launcher.plan import Artifact, Job
from launcher.settings.data_preparation import (
    DEFAULT_VOCAB_SIZE,
    PILE_SHARDS,
    SMALLEST_VOCABULARY,
    DataPreparationSettings,
    MC4Settings,
    PileSettings,
)
from launcher.stages.base import ByFamily, Need, Stage
from launcher.stages.data.sharded import corpus_need, reading_packages, reads_corpus, sharded_job
from validations.errors import Fault

P = TypeVar("P", bound=DataPreparationSettings)


class DataPreparation(Stage[P]):
    uses_hub_cache = True
    settings_model = DataPreparationSettings
    cpu_only = True

    def public_corpus(self) -> str | None:
        """Describes the corpus that this family reads when it is given no other data."""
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
        size, least = tokenizer.vocab_size or DEFAULT_VOCAB_SIZE, SMALLEST_VOCABULARY + tokenizer.sentinels
        if size < least:
            problem = (
                f"leaves no room for {tokenizer.sentinels} sentinels beside {SMALLEST_VOCABULARY} tokens"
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
                packages += ["huggingface_hub", "xopen"]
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
