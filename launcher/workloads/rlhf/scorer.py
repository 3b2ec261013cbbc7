"""Scores completions with a reward model. It reads text, so its tokenizer need not be the policy's."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from launcher.settings.model_source import ModelSource
from launcher.settings.rlhf import RewardModelSource
from launcher.settings.training_rules import position_limit
from launcher.workloads import models
from launcher.workloads.data.shapes import Dialogue, answered
from launcher.workloads.rlhf.dialogues import finished_ids
from launcher.workloads.stage_run import StageRun, WorkloadError
from launcher.workloads.training import input_model


def with_one_output(config: Any, tokenizer: Any) -> Any:
    """Makes the config a reward model's, which reads its score at the last token that is not the pad token."""
    config.num_labels = 1
    config.pad_token_id = config.get_text_config().pad_token_id = tokenizer.pad_token_id
    return config


def padded(rows: Sequence[Sequence[int]], pad: int) -> dict[str, torch.Tensor]:
    ids = [torch.as_tensor(row, dtype=torch.long) for row in rows]
    return {
        "input_ids": pad_sequence(ids, batch_first=True, padding_value=pad),
        "attention_mask": pad_sequence([torch.ones_like(row) for row in ids], batch_first=True),
    }


def load_reward_model(
    run: StageRun[Any], settings: RewardModelSource, dtype: torch.dtype | str
) -> models.Loaded:
    """Loads a reward model into host memory, with any adapter merged in."""
    source = settings.hf_model_name_or_path or str(run.input("reward_model"))
    own = ModelSource(revision=settings.revision, trust_remote_code=settings.trust_remote_code)
    base = run.input("reward_base_model")
    loaded = input_model.load(source, input_model.pinned_settings(run, source, own), base)
    model = loaded.model
    if not (
        models.is_classifier(model.config)
        and model.config.num_labels == 1
        and loaded.kind is models.Kind.CAUSAL
    ):
        raise WorkloadError(
            f"{source} is not a reward model: that is a causal model with one output, such as the stage "
            "rlhf_rm makes. Check reward_model.hf_model_name_or_path."
        )
    with_one_output(model.config, loaded.tokenizer)
    if hasattr(model, "peft_config"):
        # Merged in 16 bits, a small update would be rounded away.
        models.set_dtype(model, "float32")
        model = model.merge_and_unload()
    else:
        models.set_dtype(model, str(dtype).removeprefix("torch."))
    return models.Loaded(model.eval(), loaded.tokenizer, loaded.kind)


@dataclass(frozen=True)
class Scorer:
    model: Any
    tokenizer: Any
    device: torch.device
    batch_size: int

    @torch.no_grad()
    def __call__(self, prompts: Sequence[Dialogue], completions: Sequence[Dialogue]) -> list[float]:
        """Returns each dialogue's score. One that is too long for the reward model loses its start."""
        limit = position_limit(self.model.config.get_text_config().to_dict()) or 0
        rows = [finished_ids(self.tokenizer, d)[-limit:] for d in map(answered, prompts, completions)]
        scores: list[float] = []
        for first in range(0, len(rows), self.batch_size):
            batch = padded(rows[first : first + self.batch_size], self.tokenizer.pad_token_id)
            inputs = {name: value.to(self.device) for name, value in batch.items()}
            scores += self.model(**inputs, use_cache=False).logits[:, 0].float().tolist()
        return scores
