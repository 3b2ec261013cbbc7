"""Holds the rules of a batch that is counted in tokens. The faults' keys are relative to the stage."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from launcher.settings.example_data import LabelFormat
from launcher.settings.training import PROMPT_METHODS, ModelSettings, TrainingSettings
from validations.errors import Fault
from validations.parallelism import Layout, counted
from validations.rows import Rows

TOKENS_KEY = "model.tokens_per_step"
EXAMPLE_KEYS = ("model.train_batch_size", "model.global_batch_size", "trainer.accumulate_grad_batches")
COUNT_EXAMPLES = "Count the batch in examples, with model.train_batch_size"
FEWEST_STEPS = 50
"""A recipe's own `tokens_per_step` is lowered where an epoch would have fewer steps than this."""

_NOT_CAUSAL = ("bert", "distilbert", "roberta", "xlm-roberta", "modernbert", "t5", "mt5")


def obstacle_to_rows(model: ModelSettings, config: Mapping[str, Any]) -> str:
    """Returns why examples cannot share a row, as far as that is known at launch."""
    if model.peft.peft_type in PROMPT_METHODS:
        return f"{model.peft.peft_type} puts a prompt before each row, and not before each example"
    if any(getattr(model.data, name) for name in LabelFormat.model_fields):
        return "a classifier takes one example a row"
    if config.get("is_encoder_decoder") or (
        config.get("model_type") in _NOT_CAUSAL and not config.get("is_decoder")
    ):
        return f"it is for causal models, which {config.get('model_type')} is not"
    return ""


def check_rows(settings: TrainingSettings, layout: Layout, rows: Rows) -> Iterator[Fault]:
    model = settings.model
    tokens = model.tokens_per_step or 0
    for key, value in zip(
        EXAMPLE_KEYS[1:], (model.global_batch_size, settings.trainer.accumulate_grad_batches), strict=True
    ):
        if value:
            yield Fault(key, f"cannot apply together with {TOKENS_KEY}", "Set only one", value)
    if not model.fit_tokens_per_step and tokens < rows.ranks * rows.width:
        problem = (
            f"gives {counted(tokens // rows.width, 'row')} of {rows.width} tokens, "
            f"and {layout.data_parallel_sum} need {rows.ranks}"
        )
        cure = f"Use at least {rows.even_tokens}, or a lower model.max_context_width"
        yield Fault(TOKENS_KEY, problem, cure, tokens)


def recipe_rows_for(rows: Rows, data_tokens: int, longest: int) -> Rows:
    """Shrinks a recipe's step for data that it would pass through in too few updates to learn from."""
    tokens = data_tokens // FEWEST_STEPS
    if tokens >= rows.tokens:
        return rows
    width = min(rows.width, max(longest, tokens))
    return replace(rows, width=width, count=max(1, tokens // width))
