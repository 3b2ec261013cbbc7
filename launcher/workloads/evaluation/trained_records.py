"""Finds the records of an evaluation's data that the model was trained on, so that they are not scored."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from launcher.agent.records import warn
from launcher.settings.example_data import ExampleSource
from launcher.settings.trained_on import TrainedOn, may_share_records
from launcher.workloads import history
from launcher.workloads.data.account import Account, Entry
from launcher.workloads.data.prepared import is_prepared
from launcher.workloads.data.records import Record, Records
from launcher.workloads.data.shapes import is_pair, shape_named, with_input
from launcher.workloads.stage_run import StageRun, WorkloadError


@dataclass(frozen=True)
class TrainedRecords:
    digests: frozenset[bytes] = frozenset()
    """Only records that the evaluation has are hashed here, so memory does not grow with the training data."""

    @classmethod
    def among(
        cls, run: StageRun[Any], location: str, records: Callable[[], Iterable[Record]]
    ) -> "TrainedRecords":
        """Finds those of `records` that the model was trained on."""
        sources = run.settings.trained_on
        sources = list(_from_history(run, location)) if sources is None else sources
        if not sources:
            return cls()
        own = [_digests(record) for record in records()]
        wanted = set[bytes]().union(*own)
        found = frozenset(
            digest for source in sources for digest in _trained(run, source) if digest in wanted
        )
        count = sum(not found.isdisjoint(digests) for digests in own)
        if 0 < count < len(own):
            warn(f"{count} of {len(own)} records of {location} were trained on, and are not scored.")
        elif count:
            raise WorkloadError(
                f"the model was trained on every record that would be scored of {location}. Name other data, "
                "or set trained_on=[] to score trained records."
            )
        return cls(found)

    def __contains__(self, record: Record) -> bool:
        return bool(self.digests) and not self.digests.isdisjoint(_digests(record))

    def left_out_of(self, entries: Iterable[Entry], account: Account) -> Iterator[Entry]:
        """Yields the entries that were not trained on. `account` counts the others as trained on."""
        for entry in entries:
            if entry.record in self:
                account.keep(replace(entry, side="train"))
            else:
                yield entry


def _from_history(run: StageRun[Any], location: str) -> Iterator[TrainedOn]:
    """Yields the training data of a model of another run, as that run's stage folders record it."""
    for stage in history.lineage(run.settings.model.hf_model_name_or_path or ""):
        data = stage.setting("model.data") or {}
        paths = [data.get("train_dir") or "", *(part["path"] for part in data.get("mixture", {}).values())]
        is_supervised = not any(map(stage.setting, ("dpo", "grpo", "ppo", "rm")))
        is_gone = any(path.startswith("/") and not os.path.exists(path) for path in paths)
        if is_supervised and any(may_share_records(location, path) for path in paths) and not is_gone:
            fields = {name: data[name] for name in ExampleSource.model_fields if name in data}
            # A validation file means that no share was held out. The file itself may be gone.
            yield TrainedOn.model_validate(
                fields | ({"val_dir": None, "val_share": 0} if data.get("val_dir") else {})
            )


def _trained(run: StageRun[Any], source: TrainedOn) -> Iterator[bytes]:
    corpus = run.input(f"trained_{source.stage}") if source.stage else None
    if source.train_dir and is_prepared(source.train_dir):
        return
    shape = shape_named(source.shape, as_chat=source.apply_chat_template)
    for record in Records.open(source, corpus, shape=shape).train():
        if source.shape in ("pair", "prompt"):
            yield _digest(with_input(record["prompt"] or "", record))
        else:
            yield _digest(record["text"]) if "text" in record else _digest(*_question_and_answer(record))


def _digests(record: Record) -> set[bytes]:
    """Hashes the whole record, and its prompt alone, which is all that preference and reinforcement training see."""
    if "text" in record:
        return {_digest(record["text"])}
    if is_pair(record):
        return {_digest(record["prompt"] or record["chosen"])}
    question, answer = _question_and_answer(record)
    return {_digest(question, answer), _digest(question)}


def _question_and_answer(record: Record) -> tuple[Any, Any]:
    if "messages" in record:
        return record["messages"][:-1], record["messages"][-1:]
    answer = record["completion"] if "completion" in record else record["choices"][record["answer"]]
    return with_input(record["prompt"], record), answer


def _text_of(turn: Record) -> str:
    calls = [call["function"] for call in turn.get("tool_calls", ())]
    return str(turn["content"]) + (repr(calls) if calls else "")


def _digest(*dialogues: Any) -> bytes:
    """Hashes the words, so that a chat and plain text with the same words get the same digest."""
    texts = (
        text.strip()
        for dialogue in dialogues
        for text in ([dialogue] if isinstance(dialogue, str) else map(_text_of, dialogue))
    )
    return hashlib.blake2b("\0".join(texts).encode(), digest_size=16).digest()
