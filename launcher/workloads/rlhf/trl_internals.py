"""Holds every use of TRL's private and undocumented names, for the needs that have no public way.

tests/workloads/test_internals.py fails when a release drops one of them.
"""

from typing import Any

import torch
from trl import DPOTrainer, GRPOTrainer
from trl.models import unwrap_model_for_generation
from trl.trainer.utils import add_fused_lm_head, get_callable_name, is_async_callable

from launcher.workloads.generation import generate

TOKENS = "__prompt_ids"
"""Each row that `GrpoBase` gets has its prompt's tokens under this key."""

__all__ = ["TOKENS", "DpoBase", "GrpoBase", "get_callable_name", "is_async_callable"]


class DpoBase(DPOTrainer):
    """Takes data sets that are tokenized already."""

    def _prepare_dataset(self, dataset: Any, *args: Any) -> Any:
        return dataset


class GrpoBase(GRPOTrainer):
    """Takes a reference model, tokenized prompts and our way of generating, and shows what it trains on."""

    def set_reference(self, reference: Any) -> None:
        add_fused_lm_head(reference, self.temperature, self.args.cast_lm_head_to_fp32)
        self.ref_model = reference

    def completion_log_probs(
        self, model: Any, ids: torch.Tensor, attention_mask: torch.Tensor, inputs: Any
    ) -> torch.Tensor:
        length, sampling_mask = inputs["completion_ids"].shape[1], inputs.get("sampling_mask")
        return self._get_per_token_logps_and_entropies(
            model, ids, attention_mask, length, sampling_mask=sampling_mask
        )[0]

    def on_rewards(
        self, rewards: torch.Tensor, prompts: list[list[int]], completions: list[list[int]]
    ) -> None:
        """Receives all ranks' rewards: a row for each completion, a column for each function, NaN for None.

        The tokens are this rank's.
        """

    def _calculate_rewards(
        self, inputs: Any, prompts: Any, completions: Any, completion_ids: Any, *args: Any, **kwargs: Any
    ) -> Any:
        rewards = super()._calculate_rewards(inputs, prompts, completions, completion_ids, *args, **kwargs)
        self.on_rewards(rewards, self.batch_prompts, completion_ids)
        return rewards

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> Any:
        self.batch_prompts = [row[TOKENS] for row in inputs]
        return super()._generate_and_score_completions(
            [{name: value for name, value in row.items() if name != TOKENS} for row in inputs]
        )

    def _tokenize_prompts(self, prompts: list[Any]) -> Any:
        return self.batch_prompts, None, {}

    def _generate_single_turn(self, prompt_ids: list[list[int]], *args: Any, **kwargs: Any) -> Any:
        decoding = {name: value for name, value in self.generation_kwargs.items() if value is not None}
        recomputing = self.args.gradient_checkpointing_kwargs
        with unwrap_model_for_generation(
            self.model_wrapped, self.accelerator, gradient_checkpointing_kwargs=recomputing
        ) as model:
            return (
                [one.ids for one in generate(model, prompt_ids, self.eos_token_ids, **decoding)],
                None,
                None,
            )
