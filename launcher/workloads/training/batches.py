"""Makes batches of examples, padded or packed."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from launcher.workloads.models import Kind
from launcher.workloads.stage_run import WorkloadError
from launcher.workloads.tokens.examples import IGNORED, Example
from launcher.workloads.widths import EXACT, Widths

Batch = dict[str, torch.Tensor]
"""Holds the model's inputs, `labels`, the counts `tokens` (padding aside) and `targets`, and if packed `is_token`."""

_NOISE = 0.15
_MEAN_SPAN = 3
_MOST_SENTINELS = 100
# At about this many positions, dense attention costs a row as much as everything else does.
_ATTENTION_BREAK_EVEN = 2048


@dataclass
class Collator:
    tokenizer: Any
    kind: Kind
    pack: bool = False
    """Puts several examples in a row, told apart by `position_ids`. Set it only if `packing.isolates` holds."""
    one_row: bool = False
    """Packs the whole batch into one row, for attention kernels that skip the masked blocks."""
    widths: Widths = EXACT

    def __call__(self, examples: Sequence[Example], seeds: Sequence[int] | None = None) -> Batch:
        """Makes a batch. `seeds`, one for each example, decide the masks of plain text; by default those are fixed."""
        seeds = seeds or [sum(example["input_ids"]) for example in examples]
        ready = [self._with_labels(example, seed) for example, seed in zip(examples, seeds, strict=True)]
        batch = self._packed(ready) if self.pack else self._padded(ready)
        targets = (batch["labels"] != IGNORED).sum()
        tokens = sum(len(example["input_ids"]) for example in ready)
        tokens += int(targets) if self.kind is Kind.SEQ2SEQ else 0
        return {**batch, "tokens": torch.tensor(tokens), "targets": targets}

    def _padded(self, examples: Sequence[Example]) -> Batch:
        inputs = [example["input_ids"] for example in examples]
        return {
            "input_ids": padded_table(inputs, self.tokenizer.pad_token_id, self.widths),
            "attention_mask": padded_table([[1] * len(ids) for ids in inputs], 0, self.widths),
            "labels": padded_table([example["labels"] for example in examples], IGNORED, self.widths),
        }

    def _packed(self, examples: Sequence[Example]) -> Batch:
        lengths = [len(example["input_ids"]) for example in examples]
        rows = [list(range(len(examples)))] if self.one_row else arrange(lengths)
        width = max(sum(lengths[number] for number in row) for row in rows)
        width = width if self.one_row else self.widths(width)
        ids, labels, positions = [], [], []
        for row in rows:
            spare = width - sum(lengths[number] for number in row)
            parts = [examples[number] for number in row]
            parts.append({"input_ids": [self.tokenizer.pad_token_id] * spare, "labels": [IGNORED] * spare})
            ids.append(np.concatenate([part["input_ids"] for part in parts]))
            labels.append(np.concatenate([part["labels"] for part in parts]))
            # The padding takes no position that no example has, which the model might lack.
            positions.append(
                np.concatenate([np.arange(len(part["input_ids"])) for part in parts]) % max(lengths)
            )
        return {
            "input_ids": padded_table(ids, 0),
            "position_ids": padded_table(positions, 0),
            "labels": padded_table(labels, 0),
            "is_token": torch.arange(width)
            < torch.tensor([[sum(lengths[number] for number in row)] for row in rows]),
        }

    def _with_labels(self, example: Example, seed: int) -> Example:
        if "labels" in example:
            return example
        ids = example["input_ids"]
        if self.kind is Kind.CAUSAL:
            return {"input_ids": ids, "labels": [IGNORED, *ids[1:]]}
        random = np.random.default_rng(seed)
        return self._mask(ids, random) if self.kind is Kind.MASKED else self._corrupt_spans(ids, random)

    def _mask(self, ids: list[int], random: Any) -> Example:
        """Applies BERT's objective: of the chosen tokens, 80% are masked, 10% replaced and 10% left."""
        tokenizer = self.tokenizer
        if tokenizer.mask_token_id is None:
            raise WorkloadError("a masked model needs a tokenizer with a mask token, and this one has none")
        # Prepared data brings its documents' own marks. A separator may stay between two documents.
        inputs = [token for token in ids if token != tokenizer.cls_token_id]
        while inputs and inputs[-1] == tokenizer.sep_token_id:
            inputs.pop()
        while inputs and inputs[0] == tokenizer.sep_token_id:
            del inputs[0]
        labels = [IGNORED] * len(inputs)
        words = [place for place, token in enumerate(inputs) if token not in self._special_ids]
        for place in random.permutation(words)[: max(1, round(_NOISE * len(words)))]:
            labels[place] = inputs[place]
            if (draw := random.random()) < 0.9:
                inputs[place] = tokenizer.mask_token_id if draw < 0.8 else int(random.choice(self._word_ids))
        first, last = _if_any(tokenizer.cls_token_id), _if_any(tokenizer.sep_token_id)
        return {
            "input_ids": first + inputs + last,
            "labels": [IGNORED] * len(first) + labels + [IGNORED] * len(last),
        }

    def _corrupt_spans(self, ids: list[int], random: Any) -> Example:
        """Applies T5's objective. A tokenizer with no sentinels gets one span, the text's end, to continue."""
        noise = max(1, round(_NOISE * len(ids)))
        spans = max(1, min(round(noise / _MEAN_SPAN), len(self._sentinels)))
        inputs: list[int] = []
        labels: list[int] = []
        start = 0
        shares = zip(_shares(len(ids) - noise, spans, random), _shares(noise, spans, random), strict=True)
        for number, (kept, hidden) in enumerate(shares):
            sentinel = self._sentinels[number : number + 1]
            inputs += ids[start : start + kept] + sentinel
            labels += sentinel + ids[start + kept : start + kept + hidden]
            start += kept + hidden
        end = _if_any(self.tokenizer.eos_token_id)
        return {"input_ids": inputs + end, "labels": labels + end}

    @cached_property
    def _special_ids(self) -> set[int]:
        added = self.tokenizer.added_tokens_decoder.items()
        return {*self.tokenizer.all_special_ids, *(number for number, token in added if token.special)}

    @cached_property
    def _word_ids(self) -> Any:
        return np.setdiff1d(np.arange(len(self.tokenizer)), list(self._special_ids))

    @cached_property
    def _sentinels(self) -> list[int]:
        vocabulary = self.tokenizer.get_vocab()
        # mT5 spells them with a leading word mark.
        names = (f"{mark}<extra_id_{n}>" for n in range(_MOST_SENTINELS) for mark in ("", "▁"))
        return [vocabulary[name] for name in names if name in vocabulary]


def arrange(lengths: Sequence[int]) -> list[list[int]]:
    """Packs the examples into the number of rows that is cheapest to compute, and never dearer than padding."""
    longest_first = sorted(range(len(lengths)), key=lambda number: -lengths[number])

    def fill(count: int) -> tuple[float, list[list[int]]]:
        rows: list[tuple[int, list[int]]] = [(0, []) for _ in range(count)]
        for number in longest_first:
            used, members = rows[0]
            heapq.heapreplace(rows, (used + lengths[number], [*members, number]))
        width = max(used for used, _ in rows)
        return count * width * (1 + width / _ATTENTION_BREAK_EVEN), [members for _, members in rows]

    full_rows = sum(lengths) // max(lengths)
    counts = {1, max(1, full_rows // 2), max(1, full_rows - 1), full_rows, full_rows + 1, len(lengths)}
    return min(fill(count) for count in counts if count <= len(lengths))[1]


def padded_table(rows: Sequence[Any], fill: int, widths: Widths = EXACT) -> torch.Tensor:
    table = np.full((len(rows), widths(max(map(len, rows)))), fill, dtype=np.int64)
    for number, row in enumerate(rows):
        table[number, : len(row)] = row
    return torch.from_numpy(table)


def _shares(total: int, parts: int, random: Any) -> list[int]:
    """Cuts `total` at random into `parts` positive numbers."""
    cuts = sorted(random.choice(total - 1, parts - 1, replace=False) + 1) if parts > 1 else []
    return [int(share) for share in np.diff([0, *cuts, total])]


def _if_any(token: int | None) -> list[int]:
    return [] if token is None else [token]
