"""Filters a corpus in three steps: filter each shard, find duplicates across shards, write what is left."""

import gzip
import hashlib
import json
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from launcher.agent.files import atomic_file, write_atomically
from launcher.settings.quality_filtering import QualityFilteringSettings
from launcher.workloads.data import corpus, duplicates
from launcher.workloads.data.account import BROKEN, Account, Entry, LossLimit, Reason
from launcher.workloads.data.filters import DocumentFilter
from launcher.workloads.data.records import Records, as_text
from launcher.workloads.data.shards import SPLITS, Split, name_shards
from launcher.workloads.data.tasks import Node, Result, Task, run_on_node, with_heartbeat
from launcher.workloads.stage_run import StageRun, WorkloadError, run_workload

Run = StageRun[QualityFilteringSettings]

_EXAMPLE_CHARACTERS = 400
_METHOD = 2
"""Increase this when the same settings give other results, so that a resumed stage does not mix both."""


@dataclass
class DropStats:
    most_examples: int
    dropped: Counter[str] = field(default_factory=Counter)
    examples: dict[str, list[dict[str, str]]] = field(default_factory=dict)

    def drop(self, reason: str, text: str, source: str) -> None:
        self.dropped[reason] += 1
        self._add_examples(reason, [{"source": source, "text": text[:_EXAMPLE_CHARACTERS]}])

    def add(self, figures: dict[str, Any]) -> None:
        self.dropped.update(figures["dropped"])
        for reason, examples in figures["examples"].items():
            self._add_examples(reason, examples)

    def figures(self) -> dict[str, Any]:
        return {"dropped": self.dropped, "examples": self.examples}

    def _add_examples(self, reason: str, examples: list[dict[str, str]]) -> None:
        self.examples[reason] = [*self.examples.get(reason, []), *examples][: self.most_examples]


def filter_corpus(run: Run, node: Node) -> None:
    settings = run.settings
    if settings.deduplication.wanted:
        node.require_shared_storage(
            "de-duplication", "switch off deduplication.exact and deduplication.minhash"
        )
    records = Records.open(settings.data, run.input("corpus"), shape=as_text)
    # Validation comes first, so that a document in both is dropped from training.
    shards = name_shards(sorted(records.shards, key=lambda shard: shard.split == "train"))
    rules = settings.model_dump(include={"language", "filters", "deduplication", "examples"})
    rules["method"] = _METHOD
    tasks = [
        Task(
            f"filter-{name}",
            partial(_filter_shard, run, records.only(shard), name),
            [rules, records.identity(shard)],
        )
        for name, shard in shards.items()
    ]
    node.share(tasks)
    if settings.deduplication.wanted:
        search = Task(
            "duplicates", partial(_find_duplicates, run, list(shards)), [rules, node.collect(tasks)]
        )
        found = node.once(search)
        writing = [
            Task(f"write-{name}", partial(_write, run, name, str(shard)), [found[name], filtered.depends_on])
            for (name, shard), filtered in zip(shards.items(), tasks, strict=True)
        ]
        node.share(writing)
        tasks += writing
    if node.writes_report:
        total, collected = DropStats(settings.examples), node.collect(tasks)
        for figures in collected:
            total.add(figures)
        corpus.remove_other_shards(run.output_dir, shards)
        account = _account(collected)
        _report(node, total, account)
        _check_losses(node, total, account, records.max_lost_share)


def _scratch(run: Run, name: str, suffix: str) -> Path:
    return run.checkpoint_dir / "judged" / f"{name}.{suffix}"


def _filter_shard(run: Run, records: Records, name: str) -> Result:
    document_filter, shard = DocumentFilter(run.settings), records.shards[0]
    stats, account = DropStats(run.settings.examples), Account()

    def passing() -> Iterator[tuple[Entry, str, bytes]]:
        for entry in with_heartbeat(run, records.entries_of(shard, account)):
            text, reason = document_filter.filter(entry.record["text"])
            if reason:
                stats.drop(reason, text, entry.file)
                account.drop(entry, reason)
            else:
                account.keep(entry)
                yield entry, text, corpus.json_line({**entry.record, "text": text})
        run.require_newest_attempt()

    if not run.settings.deduplication.wanted:
        files = corpus.write_shard(run.output_dir, name, ((entry.side, line) for entry, _, line in passing()))
        return Result(files, {**stats.figures(), "account": account.saved()})
    files = [_scratch(run, name, "gz"), _scratch(run, name, "keys")]
    signer, checksum = duplicates.Signer(run.settings.deduplication, run.checkpoint_dir), hashlib.sha256()
    with (
        atomic_file(files[0], parents=True) as raw,
        gzip.open(raw, "wb", 1) as lines,
        atomic_file(files[1], parents=True) as key_file,
    ):
        for entry, text, line in passing():
            # Each line starts with the number of its side, and its line in the source.
            lines.write(b"%d %d %b" % (SPLITS.index(entry.side), entry.line, line))
            key_file.write(keys := signer.sign(text))
            checksum.update(keys)
    return Result(files, {**stats.figures(), "account": account.saved(), "keys": checksum.hexdigest()})


def _find_duplicates(run: Run, names: list[str]) -> Result:
    search = duplicates.DuplicateSearch(
        [_scratch(run, name, "keys") for name in names], run.settings.deduplication
    )
    for column in with_heartbeat(run, search.columns):
        search.search(column)
    checksums = {}
    for name, verdicts in zip(names, search.verdicts(), strict=True):
        write_atomically(_scratch(run, name, "verdicts"), verdicts, parents=True)
        checksums[name] = hashlib.sha256(verdicts).hexdigest()
    return Result([_scratch(run, name, "verdicts") for name in names], checksums)


def _write(run: Run, name: str, source: str) -> Result:
    stats, repeats, sides = DropStats(run.settings.examples), Account(), Counter[Split]()

    def unique() -> Iterator[tuple[Split, bytes]]:
        with gzip.open(_scratch(run, name, "gz")) as lines:
            verdicts = _scratch(run, name, "verdicts").read_bytes()
            for line, verdict in with_heartbeat(run, zip(lines, verdicts, strict=True)):
                side, number, record = line.split(b" ", 2)
                if verdict:
                    stats.drop(duplicates.REASONS[verdict], json.loads(record)["text"], source)
                    repeats.add_reason(Reason("dropped", duplicates.REASONS[verdict], 1, source, int(number)))
                    sides[SPLITS[int(side)]] += 1
                else:
                    yield SPLITS[int(side)], record
        run.require_newest_attempt()

    files = corpus.write_shard(run.output_dir, name, unique())
    reasons = [asdict(reason) for reason in repeats.reasons.values()]
    return Result(files, {**stats.figures(), "repeats": {"sides": sides, "reasons": reasons}})


def _account(collected: list[dict[str, Any]]) -> Account:
    """Returns the account of what the filters kept, less the duplicates that were found later."""
    account = Account.total(Account.load(figures["account"]) for figures in collected if "account" in figures)
    for repeats in (figures["repeats"] for figures in collected if "repeats" in figures):
        account.trained -= repeats["sides"].get("train", 0)
        account.held_out -= repeats["sides"].get("validation", 0)
        for reason in repeats["reasons"]:
            account.add_reason(Reason(**reason))
    return account


def _report(node: Node, total: DropStats, account: Account) -> None:
    broken = account.count("dropped") - total.dropped.total()
    read = account.records - broken
    kept = read - total.dropped.total()
    path = node.write_report(
        {
            "read": read,
            "kept": kept,
            "broken_lines": broken,
            "dropped": dict(total.dropped.most_common()),
            "examples": total.examples,
        }
    )
    print(f"kept {kept} of {read} documents; examples of the others are in {path}")
    for reason, count in total.dropped.most_common():
        print(f"{count:>12}  {reason}")
    account.write(node.run.folder)


def _check_losses(node: Node, total: DropStats, account: Account, most_broken: float) -> None:
    """Raises if too much was dropped. The output stays, so a resume with a looser limit repeats no work."""
    if broken := account.reasons.get(("dropped", BROKEN)):
        unread = Account(account.records, reasons={("dropped", BROKEN): broken})
        unread.check(LossLimit(most_broken, node.run.key("data.max_lost_share")))
    cure = (
        "Loosen the filters that output/report.json names, and check `language`; "
        "for text files, see data.text_unit, which makes each line a document"
    )
    if node.sees_all_shards and not account.trained:
        raise WorkloadError(f"no training document is left. {cure}.")
    kept, least = account.trained + account.held_out, node.run.settings.min_kept_share
    read = kept + total.dropped.total()
    if read and kept / read < least:
        ((reason, count),) = total.dropped.most_common(1)
        raise WorkloadError(
            f"only {kept} of {read} documents are kept, and min_kept_share asks for {least:g} of them; "
            f"{reason} dropped {count}. {cure}. To accept it, resume with "
            f"{node.run.key('min_kept_share')}={math.floor(10_000 * kept / read) / 10_000:g}."
        )


def main() -> None:
    run_workload(QualityFilteringSettings, partial(run_on_node, filter_corpus))


if __name__ == "__main__":
    main()
