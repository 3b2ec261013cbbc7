"""Finds the fastest form of a pass of rows that a model computes rightly, and puts batches in that form."""

from enum import Enum
from typing import Any

from launcher.workloads.tokens.examples import IGNORED
from launcher.workloads.training import attention_trial, document_attention
from launcher.workloads.training.batches import Batch, Collator
from launcher.workloads.training.document_attention import STARTS, DocumentAttention
from launcher.workloads.training.row_batches import as_one_row, unpacked
from launcher.workloads.training.session import Session

PARTS = "parts"
"""In the padded form, a pass holds under this key the batches that it is computed in."""


class Form(Enum):
    DOCUMENTS = "attention skips across documents"
    FLASH = "flash attention skips across documents"
    MASKED = "a mask keeps their examples apart"
    PADDED = "each example is computed in a padded row of its own"

    def of(self, rows: Batch, collator: Collator) -> dict[str, Any]:
        if self is Form.DOCUMENTS:
            return as_one_row(rows)
        if self is Form.PADDED:
            parts = [collator(group) for group in unpacked(rows)] or [empty_part(collator)]
            return {**parts[0], "tokens": rows["tokens"], "targets": rows["targets"], PARTS: parts}
        rest = {name: value for name, value in rows.items() if name != STARTS}
        return as_one_row(rest) if self is Form.FLASH else rest


def empty_part(collator: Collator) -> Batch:
    """Returns a batch with no target. Sharded ranks must all run the model equally often."""
    return collator([{"input_ids": [collator.tokenizer.pad_token_id] * 2, "labels": [IGNORED] * 2}])


def choose_form(session: Session, model: Any, collator: Collator, width: int) -> Form:
    """Turns document attention on if it passes its trial. `collator` says whether the model can be packed at all."""
    if not collator.pack:
        return Form.PADDED
    if collator.one_row:
        return Form.FLASH
    if named := session.run.settings.model.attn_implementation:
        problem = f"model.attn_implementation is {named}"
    else:
        problem = attention_trial.objection(model, len(collator.tokenizer), width, session.world)
    if problem:
        session.world.print(f"left off document attention: {problem}")
        return Form.MASKED
    document_attention.install(model, DocumentAttention(width))
    return Form.DOCUMENTS
