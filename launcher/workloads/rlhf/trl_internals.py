"""Holds every use of TRL's private and undocumented names, for the needs that have no public way.

tests/workloads/test_internals.py fails when a release drops one of them.
"""

from typing import Any

import torch
from trl import DPOTrainer, GRPOTrainer
from trl.trainer.utils import add_fused_lm_head, get_callable_name, is_async_callable

__all__ = ["DpoBase", "GrpoBase", "get_callable_name", "is_async_callable"]


class DpoBase(DPOTrainer):
    """Takes data sets that are tokenized already."""

    def _prepare_dataset(self, dataset: Any, *args: Any) -> Any:
        return dataset


class GrpoBase(GRPOTrainer):
    """Takes a reference model from outside, and shows the rewards and log-probabilities that it trains on."""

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

    def on_rewards(self, rewards: torch.Tensor) -> None:
        """Receives all ranks' rewards: a row for each completion, a column for each function, NaN for None."""

    def _calculate_rewards(self, *args: Any, **kwargs: Any) -> Any:
        rewards = super()._calculate_rewards(*args, **kwargs)
        self.on_rewards(rewards)
        return rewards
