"""Makes a pass's batch from its rows of examples, and takes one apart for a model that cannot have rows."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch

from launcher.workloads.tokens.examples import IGNORED, Example
from launcher.workloads.training.batches import Batch, Collator
from launcher.workloads.training.document_attention import STARTS


def batch_of(rows: Sequence[Sequence[Example]], width: int, most_in_a_row: int, pad_token: int) -> Batch:
    """Lays the examples of a causal model out in rows. The batch's shapes depend on the number of rows only."""
    ids, labels = (np.full((len(rows), width), fill, dtype=np.int64) for fill in (pad_token, IGNORED))
    positions, is_token = np.zeros_like(ids), np.zeros(ids.shape, dtype=bool)
    # The padding takes no position that no example has, since some models scale all of them by the largest.
    longest = max((len(example["input_ids"]) for row in rows for example in row), default=width)
    starts = []
    for number, row in enumerate(rows):
        used = 0
        for example in row:
            start, used = used, used + len(example["input_ids"])
            starts.append(number * width + start)
            ids[number, start:used] = example["input_ids"]
            labels[number, start + 1 : used] = example.get("labels", example["input_ids"])[1:]
            positions[number, start:used] = np.arange(used - start)
        is_token[number, :used] = True
        positions[number, used:] = np.arange(width - used) % longest
        if used < width:
            starts.append(number * width + used)
    starts += [ids.size] * (len(rows) * (most_in_a_row + 1) + 1 - len(starts))
    counts = {"tokens": is_token.sum(), "targets": (labels != IGNORED).sum()}
    # The routers' balancing loss is a mean over the tokens, so it needs one even where it counts for nothing.
    is_token[0, 0] = True
    tables = {"input_ids": ids, "position_ids": positions, "labels": labels, "is_token": is_token}
    return {
        **{name: torch.as_tensor(table) for name, table in (tables | counts).items()},
        STARTS: torch.tensor(starts, dtype=torch.int32),
    }


class OneRowCollator(Collator):
    """Lays a batch that is counted in examples out in one row, and lists where its documents begin."""

    def __call__(self, examples: Sequence[Example], seeds: Sequence[int] | None = None) -> Batch:
        width = sum(len(example["input_ids"]) for example in examples)
        return batch_of([examples], width, len(examples), self.tokenizer.pad_token_id)


def as_one_row(batch: Batch) -> Batch:
    return {name: value.reshape(1, -1) if value.dim() == 2 else value for name, value in batch.items()}


def unpacked(batch: Batch) -> list[list[Example]]:
    """Returns the examples in groups of similar length. Padded, no group is larger than the rows were."""
    ids, labels, is_token = (batch[name].flatten().tolist() for name in ("input_ids", "labels", "is_token"))
    starts = batch[STARTS].unique().tolist() if batch["tokens"] else []
    spans = [slice(start, end) for start, end in itertools.pairwise(starts) if is_token[start]]
    groups: list[list[Example]] = []
    for span in sorted(spans, key=lambda span: span.start - span.stop):
        if not groups or (len(groups[-1]) + 1) * len(groups[-1][0]["input_ids"]) > len(ids):
            groups.append([])
        groups[-1].append({"input_ids": ids[span], "labels": labels[span]})
    return groups
