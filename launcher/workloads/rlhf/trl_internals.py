"""Holds every use of TRL's private and undocumented names, for the needs that have no public way.

tests/workloads/test_internals.py fails when a release drops one of them.
"""

from typing import Any

import torch
from torch.nn.functional import pad
from trl import DPOTrainer, GRPOTrainer
from trl.trainer.utils import add_fused_lm_head, get_callable_name, is_async_callable

TOKENS = "__prompt_ids"
"""Each row that `GrpoBase` gets has its prompt's tokens under this key."""
SAMPLED = "sampling_per_token_logps"
"""A batch has the sampler's log-probabilities under this key, if there are any."""

__all__ = ["SAMPLED", "TOKENS", "DpoBase", "GrpoBase", "get_callable_name", "is_async_callable"]


class DpoBase(DPOTrainer):
    """Takes data sets that are tokenized already."""

    def _prepare_dataset(self, dataset: Any, *args: Any) -> Any:
        return dataset


class GrpoBase(GRPOTrainer):
    """Takes a reference model and tokenized prompts, weights by the sampler, and shows what it trains on."""

    old_log_probs: list[list[float]] | None = None
    """A `rollout_func` sets these if other weights than the present ones have sampled its completions."""

    def set_reference(self, reference: Any) -> None:
        add_fused_lm_head(reference, self.temperature, self.args.cast_lm_head_to_fp32)
        self.ref_model = reference

    def completion_log_probs(
        self, model: Any, ids: torch.Tensor, attention_mask: torch.Tensor, length: int
    ) -> torch.Tensor:
        return self._get_per_token_logps_and_entropies(model, ids, attention_mask, length)[0]

    def _get_per_token_logps_and_entropies(
        self, model: Any, ids: Any, attended: Any, length: int, *args: Any, **kwargs: Any
    ) -> Any:
        """Moves the padding to the right. TRL gives no positions, so on the left it would shift learned ones, and
        a recurrent layer would read it."""
        pads, width = attended.argmax(1, keepdim=True), ids.shape[1]
        columns = torch.arange(width, device=ids.device)
        ids, attended = (table.gather(1, (columns + pads) % width) for table in (ids, attended))
        first, multiple = width - length - int(pads.max()), self.pad_to_multiple_of or 1
        end = max(first + 1, int((attended * (columns + 1)).max()))
        end = min(width, end + -end % multiple)
        *tables, aux_loss = super()._get_per_token_logps_and_entropies(
            model, ids[:, :end], attended[:, :end], end - first, *args, **kwargs
        )
        own = columns[:length] + pads.max() - pads
        return *(
            None if table is None else pad(table, (0, width)).gather(1, own) for table in tables
        ), aux_loss

    def _compute_loss(self, model: Any, inputs: Any) -> Any:
        """Has TRL weight the tokens as it would for its own vLLM, and keeps one of the figures that it then logs."""
        self.use_vllm = SAMPLED in inputs
        try:
            loss = super()._compute_loss(model, inputs)
        finally:
            self.use_vllm = False
        figures = self._metrics["train" if self.model.training else "eval"]
        extra = {name: figures.pop(name) for name in list(figures) if name.startswith("sampling/")}
        if gap := extra.get("sampling/sampling_logp_difference/mean"):
            figures["sampler_gap"] += gap
        return loss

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
        batch = super()._generate_and_score_completions(
            [{name: value for name, value in row.items() if name != TOKENS} for row in inputs]
        )
        if self.old_log_probs:
            ids = batch["completion_ids"]
            rows = [row + [0.0] * (ids.shape[1] - len(row)) for row in self.old_log_probs]
            batch["old_per_token_logps"] = torch.tensor(rows, device=ids.device)
        return batch
