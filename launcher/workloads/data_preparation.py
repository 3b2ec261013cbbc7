"""Tokenizes documents into the DATASET artifact, shard by shard, in memory that does not grow with them."""

import array
import hashlib
import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from launcher.agent import contract
from launcher.agent.files import atomic_file, write_json
from launcher.agent.records import warn
from launcher.settings.data_preparation import (
    DEFAULT_VOCAB_SIZE,
    DataPreparationSettings,
    MC4Settings,
    PileSettings,
)
from launcher.settings.data_source import is_hub_name
from launcher.workloads.cores import usable_cores
from launcher.workloads.data import corpora, hub
from launcher.workloads.data.account import EMPTY, Account, Entry, LossLimit
from launcher.workloads.data.prepared import (
    ACCOUNT,
    DESCRIPTION,
    TOKENIZER,
    TYPE_CODES,
    PreparedDataset,
    account_of_figures,
)
from launcher.workloads.data.records import Records, as_text
from launcher.workloads.data.shards import SPLITS, Shard, name_shards
from launcher.workloads.data.tasks import Node, Result, Task, run_on_node, with_heartbeat
from launcher.workloads.data.tokenizer import END_OF_TEXT_ID, copy_tokenizer, train_tokenizer
from launcher.workloads.stage_run import StageRun, WorkloadError, run_workload

Run = StageRun[DataPreparationSettings]

# Enough to keep the tokenizer's threads busy; its encodings take about a hundred times the text's memory.
_BATCH_CHARACTERS = 1 << 19
_MOST_SAMPLED_SHARDS = 256
_LEAST_BYTES_A_WORKER = 1 << 20


@dataclass(frozen=True)
class Encoder:
    file: Path
    end_id: int
    dtype: str


def prepare(run: Run, node: Node) -> None:
    settings = run.settings
    existing = settings.tokenizer.name_or_path or str(run.input("model") or "")
    if not existing:
        node.require_shared_storage("training a tokenizer", "give tokenizer.name_or_path")
    records, public = _open_records(run)
    records = _pinned(records, node)
    shards = name_shards(records.shards)
    # Outputs of nodes with no shared disk are merged, so only the first may hold the tokenizer.
    home = (
        run.output_dir if node.sees_all_shards or node.rank == 0 else run.checkpoint_dir / f"node{node.rank}"
    )
    folder = home / TOKENIZER
    trained_on = None if existing else [records.identity(shard) for shard in shards.values()]
    make = partial(_make_tokenizer, run, records, list(shards.values()), existing, folder)
    found = node.once(
        Task(f"tokenizer-{home.name}", make, [settings.tokenizer.model_dump(), existing, trained_on])
    )
    dtype = "uint16" if found["vocab_size"] <= 1 << 16 else "uint32"
    encoder = Encoder(folder / "tokenizer.json", found["eos_token_id"], dtype)
    tasks = [
        Task(
            name,
            partial(_tokenize, run, records.only(shard), name, encoder),
            [found, records.identity(shard)],
        )
        for name, shard in shards.items()
    ]
    node.share(tasks, workers=useful_workers(list(shards.values())[node.rank :: node.count], usable_cores()))
    if not node.writes_report:
        return
    totals, parts = Counter[str](), []
    for figures in node.collect(tasks):
        saved = figures.pop(ACCOUNT, None)
        parts.append(
            Account.load(saved) if saved else account_of_figures(figures, "a shard finished earlier")
        )
        totals.update(figures)
    _save_and_check_account(run, node, Account.total(parts), records.max_lost_share)
    description: dict[str, object] = {
        "sequence_length": settings.sequence_length,
        "dtype": dtype,
        "vocab_size": found["vocab_size"],
        "eos_token_id": encoder.end_id,
        "shards": list(shards),
    }
    if public and isinstance(settings, MC4Settings):
        description["mixture"] = _mixture(settings, shards)
    if node.sees_all_shards:
        _check_size(totals, settings.sequence_length)
    if node.rank == 0:
        run.require_newest_attempt()
        write_json(run.output_dir / DESCRIPTION, description)
    report: dict[str, object] = dict(totals)
    if node.sees_all_shards and (weights := PreparedDataset.load(run.output_dir).weights()):
        report["weights"] = weights
    node.write_report(report)
    for name, figure in report.items():
        print(f"{name.replace('_', ' ')}: {figure}")


def useful_workers(shards: Sequence[Shard], cores: int) -> int:
    """Returns how many of these shards to tokenize at once. The cores are divided among their tokenizers' threads.

    So a file that outweighs the others gets all cores, and small data starts no process.
    """
    if not all(os.path.isfile(shard.location) for shard in shards):
        return cores
    sizes = [os.path.getsize(shard.location) for shard in shards]
    return max(1, min(cores, round(sum(sizes) / max([*sizes, _LEAST_BYTES_A_WORKER]))))


def _open_records(run: Run) -> tuple[Records, bool]:
    """Returns the records, and whether they are the family's public corpus."""
    settings, corpus = run.settings, run.input("corpus")
    public = None
    if not settings.data.train_dir and not corpus:
        if isinstance(settings, PileSettings):
            public = corpora.pile_shards(settings.pile, settings.data)
        elif isinstance(settings, MC4Settings):
            public = corpora.mc4_shards(settings.mc4, settings.data)
    records = Records.open(settings.data, corpus, shape=as_text, default=public)
    # Shards are prepared apart from each other, so their records cannot be compared as in training.
    training = {str(shard) for shard in records.shards if shard.split == "train"}
    for shard in records.shards:
        if shard.split == "validation" and str(shard) in training and not is_hub_name(shard.location):
            raise WorkloadError(
                f"{shard} is both training and validation data. Leave it out of data.train_dir, "
                "or remove data.val_dir to hold out a share."
            )
    return records, public is not None


def _pinned(records: Records, node: Node) -> Records:
    """Pins each data set on the hub to one commit, which every node and attempt then reads."""
    named = [[str(shard), shard.reading.revision] for shard in records.shards if is_hub_name(shard.location)]
    if not named:
        return records
    found = node.once(Task("commits", lambda: Result([], hub.resolve_commits(records.shards, {})), named))
    return replace(records, shards=hub.pinned(records.shards, found))


def _save_and_check_account(run: Run, node: Node, account: Account, share: float) -> None:
    """Saves the account and checks its losses. A node with no shared disk does so for its own shards."""
    run.require_newest_attempt()
    account.write_and_check(run.folder, LossLimit(share, run.key("data.max_lost_share")))
    name = ACCOUNT if node.sees_all_shards else f"{ACCOUNT}-node{node.rank}"
    write_json(run.output_dir / f"{name}.json", account.saved())


def _make_tokenizer(run: Run, records: Records, shards: list[Shard], existing: str, folder: Path) -> Result:
    from tokenizers import Tokenizer

    wanted = run.settings.tokenizer
    if existing:
        end_id = copy_tokenizer(existing, folder, wanted.revision, trust_remote_code=wanted.trust_remote_code)
    else:
        texts = with_heartbeat(run, _sample(records, shards, wanted.sample_characters))
        train_tokenizer(texts, wanted.vocab_size or DEFAULT_VOCAB_SIZE, folder, sentinels=wanted.sentinels)
        end_id = END_OF_TEXT_ID
    content = (folder / "tokenizer.json").read_bytes()
    size = max(Tokenizer.from_buffer(content).get_vocab().values()) + 1
    figures = {"vocab_size": size, "eos_token_id": end_id, "sha256": hashlib.sha256(content).hexdigest()}
    return Result([folder / "tokenizer.json", folder / "tokenizer_config.json"], figures)


def _sample(records: Records, shards: list[Shard], characters: int) -> Iterator[str]:
    """Yields training text from all over the corpus. Later shards make up for one that is too short."""
    shards = [shard for shard in shards if shard.split == "train"]
    shards = shards[:: len(shards) // _MOST_SAMPLED_SHARDS + 1]
    for index, shard in enumerate(shards):
        enough = characters - characters // (len(shards) - index)
        for side, record in records.divide(shard):
            if side == "train":
                yield record["text"]
                characters -= len(record["text"])
                if characters <= enough:
                    break


def _batches(documents: Iterable[Entry]) -> Iterator[list[Entry]]:
    batch, size = [], 0
    for entry in documents:
        batch.append(entry)
        # An encoding has a cost of its own, however short its text.
        size += len(entry.record["text"]) + 16
        if size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    yield batch


def _tokenize(run: Run, records: Records, name: str, encoder: Encoder) -> Result:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(encoder.file))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    # A document that mentions `</s>` does not end there.
    tokenizer.encode_special_tokens = True
    paths = {side: run.output_dir / side / f"{name}.bin" for side in SPLITS}
    counts = Counter({f"{side}_{unit}": 0 for side in SPLITS for unit in ("documents", "tokens")})
    account = Account()
    with ExitStack() as stack:
        files = {side: stack.enter_context(atomic_file(path, parents=True)) for side, path in paths.items()}
        for batch in _batches(with_heartbeat(run, records.entries_of(records.shards[0], account))):
            filled = []
            for entry in batch:
                if entry.record["text"].strip():
                    account.keep(entry)
                    filled.append((entry.side, entry.record["text"]))
                else:
                    account.drop(entry, EMPTY)
            counts["empty_documents"] += len(batch) - len(filled)
            encodings = tokenizer.encode_batch_fast([text for _, text in filled])
            for (side, _), encoding in zip(filled, encodings, strict=True):
                ids = array.array(TYPE_CODES[encoder.dtype], encoding.ids)
                if not ids or ids[-1] != encoder.end_id:
                    ids.append(encoder.end_id)
                if sys.byteorder == "big":
                    ids.byteswap()
                files[side].write(ids)
                counts[f"{side}_documents"] += 1
                counts[f"{side}_tokens"] += len(ids)
        run.require_newest_attempt()
    figures = {**counts, "broken_lines": records.skipped.total(), ACCOUNT: account.saved()}
    return Result(list(paths.values()), figures)


def _mixture(settings: MC4Settings, shards: dict[str, Shard]) -> dict[str, Any]:
    groups: dict[str, list[str]] = {language: [] for language in settings.mc4.languages}
    for name, shard in shards.items():
        if shard.split == "train" and (language := corpora.mc4_language(shard)):
            groups[language].append(name)
    return {"groups": groups, "exponent": settings.mc4.sampling_exponent, "weights": settings.mc4.weights}


def _check_size(totals: Counter[str], length: int) -> None:
    if totals["train_tokens"] < length:
        raise WorkloadError(
            f"the training data has {totals['train_tokens']} tokens, too few for one sequence of {length}. "
            "Give more data, or lower sequence_length."
        )
    if 0 < totals["validation_tokens"] < length:
        warn(f"the validation data does not fill a sequence of {length}. Raise data.val_share.")


def _settings_model() -> type[DataPreparationSettings]:
    """Returns the settings class of the stage's family, which has its own section in the saved config."""
    saved = yaml.safe_load(Path(os.environ[contract.STAGE_DIR], "config.yaml").read_bytes())
    return PileSettings if "pile" in saved else MC4Settings if "mc4" in saved else DataPreparationSettings


def main() -> None:
    run_workload(_settings_model(), partial(run_on_node, prepare))


if __name__ == "__main__":
    main()
