"""Gives a classifier's batches, its loss and its scores. Training and evaluation share them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

from launcher.workloads.tokens.examples import Example
from launcher.workloads.tokens.labels import Labels
from launcher.workloads.training.batches import Batch, padded_table
from launcher.workloads.widths import EXACT, Widths

_INPUTS = ("input_ids", "attention_mask", "token_type_ids")


@dataclass(frozen=True)
class Classification:
    labels: Labels
    pad: int
    widths: Widths = EXACT

    def __call__(self, examples: Sequence[Example], seeds: Sequence[int] | None = None) -> Batch:
        ids = [example["input_ids"] for example in examples]
        wanted = torch.zeros(len(examples), len(self.labels.names))
        for row, example in zip(wanted, examples, strict=True):
            if self.labels.type == "number":
                row[0] = example["target"][0]
            else:
                row[list(map(int, example["target"]))] = 1
        batch = {
            "input_ids": padded_table(ids, self.pad, self.widths),
            "attention_mask": padded_table([[1] * len(r) for r in ids], 0, self.widths),
        }
        if any("token_type_ids" in example for example in examples):
            types = [example.get("token_type_ids", [0] * len(example["input_ids"])) for example in examples]
            batch["token_type_ids"] = padded_table(types, 0, self.widths)
        return {
            **batch,
            "labels": wanted,
            "tokens": torch.tensor(sum(map(len, ids))),
            "targets": torch.tensor(len(ids)),
        }

    def logits(self, model: Any, batch: Batch) -> torch.Tensor:
        return model(**{name: batch[name] for name in _INPUTS if name in batch}).logits.float()

    def summed_loss(self, logits: torch.Tensor, batch: Batch, label_smoothing: float = 0.0) -> torch.Tensor:
        wanted = batch["labels"]
        if self.labels.type == "single":
            return functional.cross_entropy(logits, wanted, reduction="sum", label_smoothing=label_smoothing)
        if self.labels.type == "multiple":
            return functional.binary_cross_entropy_with_logits(logits, wanted, reduction="none").mean(1).sum()
        return functional.mse_loss(logits, wanted, reduction="sum")

    def predicted(self, logits: torch.Tensor) -> torch.Tensor:
        """Returns the number, or 1 for each label that is given and 0 for the others."""
        if self.labels.type == "single":
            return functional.one_hot(logits.argmax(1), logits.shape[1]).float()
        return (logits > 0).float() if self.labels.type == "multiple" else logits

    def targets(self, logits: torch.Tensor) -> list[list[float]]:
        """Returns the predictions in the form of `Labels.target`."""
        rows = self.predicted(logits)
        return [(row if self.labels.type == "number" else row.nonzero()[:, 0]).tolist() for row in rows]

    def sums(self, logits: torch.Tensor, batch: Batch) -> torch.Tensor:
        """Returns what `scores` needs, in a form that adds up over batches and ranks."""
        ours, theirs = self.predicted(logits).double(), batch["labels"].double()
        totals = [len(ours), float(self.summed_loss(logits, batch)), int((ours == theirs).all(1).sum())]
        moments = [one.sum(0).cpu() for one in (ours, theirs, ours * ours, theirs * theirs, ours * theirs)]
        return torch.cat([torch.tensor(totals, dtype=torch.float64), *moments])

    def scores(self, sums: torch.Tensor) -> dict[str, float]:
        """Returns the loss, with accuracy and F1, or for a number with the squared error and the correlation."""
        count, loss, right = sums[:3].tolist()
        ours, theirs, ours_squared, theirs_squared, both = sums[3:].view(5, -1) / count
        if self.labels.type == "number":
            spread = math.sqrt(max(0.0, float((ours_squared - ours**2) * (theirs_squared - theirs**2))))
            pearson = float(both - ours * theirs) / spread if spread > 1e-12 else 0.0
            return {"loss": loss / count, "mse": loss / count, "pearson": pearson}
        # The mean is over the labels that occur or are predicted, as scikit-learn's macro average is.
        occurs = ours + theirs > 0
        f1 = float((2 * both / (ours + theirs))[occurs].mean()) if occurs.any() else 1.0
        return {"loss": loss / count, "accuracy": right / count, "f1": f1}
