"""Filters a corpus in three steps: judge each shard, find duplicates across shards, write what is left."""

import gzip
import hashlib
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from launcher.stages.quality_filtering import QualityFilteringSettings
from launcher.workloads.data import corpus
from launcher.workloads.data.atomic import atomic_file
from launcher.workloads.data.judging import DUPLICATE_REASONS, DuplicateSearch, Judge
from launcher.workloads.data.records import Records, as_text
from launcher.workloads.data.shards import SPLITS, Split, name_shards
from launcher.workloads.data.sharing import Node, Result, Task, beating, on_this_node
from launcher.workloads.stage_run import StageRun, WorkloadError, run_workload

Run = StageRun[QualityFilteringSettings]

_EXAMPLE_CHARACTERS = 400


@dataclass
class Tally:
    most_examples: int
    counts: Counter[str] = field(default_factory=Counter)
    dropped: Counter[str] = field(default_factory=Counter)
    examples: dict[str, list[dict[str, str]]] = field(default_factory=dict)

    def drop(self, reason: str, text: str, source: str) -> None:
        self.dropped[reason] += 1
        self._show(reason, [{"source": source, "text": text[:_EXAMPLE_CHARACTERS]}])

    def add(self, figures: dict[str, Any]) -> None:
        self.counts.update(figures["counts"])
        self.dropped.update(figures["dropped"])
        for reason, examples in figures["examples"].items():
            self._show(reason, examples)

    def figures(self) -> dict[str, Any]:
        return {"counts": self.counts, "dropped": self.dropped, "examples": self.examples}

    def _show(self, reason: str, examples: list[dict[str, str]]) -> None:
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
    tasks = [
        Task(
            f"filter-{name}",
            partial(_judge, run, records.only(shard), name),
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
            Task(f"write-{name}", partial(_write, run, name, str(shard)), [found[name], judged.depends_on])
            for (name, shard), judged in zip(shards.items(), tasks, strict=True)
        ]
        node.share(writing)
        tasks += writing
    if node.reports:
        total = Tally(settings.examples)
        for figures in node.collect(tasks):
            total.add(figures)
        corpus.remove_other_shards(run.output_dir, shards)
        _report(node, total)


def _scratch(run: Run, name: str, suffix: str) -> Path:
    return run.checkpoint_dir / "judged" / f"{name}.{suffix}"


def _judge(run: Run, records: Records, name: str) -> Result:
    judge, shard = Judge(run.settings, run.checkpoint_dir), records.shards[0]
    tally = Tally(run.settings.examples)

    def passing() -> Iterator[tuple[Split, str, bytes]]:
        for side, record in beating(run, records.divide(shard)):
            tally.counts["read"] += 1
            text, reason = judge.filter(record["text"])
            if reason:
                tally.drop(reason, text, str(shard))
            else:
                yield side, text, corpus.json_line({**record, "text": text})
        tally.counts["broken_lines"] = records.skipped.total()
        run.require_newest_attempt()

    if not run.settings.deduplication.wanted:
        files = corpus.write_shard(run.output_dir, name, ((side, line) for side, _, line in passing()))
        return Result(files, tally.figures())
    files = [_scratch(run, name, "gz"), _scratch(run, name, "keys")]
    checksum = hashlib.sha256()
    with atomic_file(files[0]) as raw, gzip.open(raw, "wb", 1) as lines, atomic_file(files[1]) as key_file:
        for side, text, line in passing():
            # Each line starts with the number of its side.
            lines.write(b"%d%b" % (SPLITS.index(side), line))
            key_file.write(keys := judge.keys(text))
            checksum.update(keys)
    return Result(files, {**tally.figures(), "keys": checksum.hexdigest()})


def _find_duplicates(run: Run, names: list[str]) -> Result:
    search = DuplicateSearch([_scratch(run, name, "keys") for name in names], run.settings.deduplication)
    for column in beating(run, search.columns):
        search.search(column)
    checksums = {}
    for name, verdicts in zip(names, search.verdicts(), strict=True):
        with atomic_file(_scratch(run, name, "verdicts")) as file:
            file.write(verdicts)
        checksums[name] = hashlib.sha256(verdicts).hexdigest()
    return Result([_scratch(run, name, "verdicts") for name in names], checksums)


def _write(run: Run, name: str, source: str) -> Result:
    tally = Tally(run.settings.examples)

    def unique() -> Iterator[tuple[Split, bytes]]:
        with gzip.open(_scratch(run, name, "gz")) as lines:
            verdicts = _scratch(run, name, "verdicts").read_bytes()
            for line, verdict in beating(run, zip(lines, verdicts, strict=True)):
                if verdict:
                    tally.drop(DUPLICATE_REASONS[verdict], json.loads(line[1:])["text"], source)
                else:
                    yield SPLITS[int(line[:1])], line[1:]
        run.require_newest_attempt()

    return Result(corpus.write_shard(run.output_dir, name, unique()), tally.figures())


def _report(node: Node, total: Tally) -> None:
    read = total.counts["read"]
    kept = read - total.dropped.total()
    path = node.write_report(
        {
            "read": read,
            "kept": kept,
            "broken_lines": total.counts["broken_lines"],
            "dropped": dict(total.dropped.most_common()),
            "examples": total.examples,
        }
    )
    print(f"kept {kept} of {read} documents; examples of the others are in {path}")
    for reason, count in total.dropped.most_common():
        print(f"{count:>12}  {reason}")
    if node.sees_all and not any(node.run.output_dir.glob("train/*.jsonl.gz")):
        raise WorkloadError(
            f"no training document is left. Loosen the filters that {path} names; "
            "for text files, see data.text_unit, which makes each line a document."
        )


def main() -> None:
    run_workload(QualityFilteringSettings, partial(on_this_node, filter_corpus))


if __name__ == "__main__":
    main()
