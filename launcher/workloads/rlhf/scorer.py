"""Scores completions with a reward model. It reads text, so its tokenizer need not be the policy's."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from launcher.settings.model_source import ModelSource
from launcher.settings.rlhf import RewardModelSource, Sampling
from launcher.settings.training_rules import position_limit
from launcher.workloads import models
from launcher.workloads.data.records import Record
from launcher.workloads.stage_run import StageRun, WorkloadError
from launcher.workloads.tokens.feedback import with_answer
from launcher.workloads.tokens.prompting import Prompting
from launcher.workloads.tokens.template import UnwritableError
from launcher.workloads.training import input_model
from launcher.workloads.training.batches import padded_table
from launcher.workloads.training.starting_model import StartingModel
from launcher.workloads.widths import Widths


def with_one_output(config: Any, tokenizer: Any) -> Any:
    """Makes the config a reward model's, which reads its score at the last token that is not the pad token."""
    config.num_labels = 1
    config.pad_token_id = config.get_text_config().pad_token_id = tokenizer.pad_token_id
    return config


def padded(rows: Sequence[Sequence[int]], pad: int, widths: Widths) -> dict[str, torch.Tensor]:
    return {
        "input_ids": padded_table(rows, pad, widths),
        "attention_mask": padded_table([[1] * len(row) for row in rows], 0, widths),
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
    prompting: Prompting
    device: torch.device
    batch_size: int

    @classmethod
    def of(cls, loaded: models.Loaded, start: StartingModel, options: Sampling, batch_size: int) -> "Scorer":
        """Speaks to the reward model as it was trained. Without a system prompt of its own, it sees the policy's."""
        prompting = Prompting.of(loaded.tokenizer, as_chat=options.apply_chat_template)
        policy = Prompting.of(start.tokenizer, start.settings.data)
        prompting.system_prompt = prompting.system_prompt or policy.system_prompt
        return cls(loaded.model, prompting, start.session.world.device, batch_size)

    @torch.no_grad()
    def __call__(self, records: Sequence[Record], completions: Sequence[str]) -> list[float]:
        """Returns the score of each answer to a record's prompt. A dialogue that is too long loses its start."""
        limit, prompting = position_limit(self.model.config.get_text_config().to_dict()) or 0, self.prompting
        try:
            prompts = [prompting.write(record["prompt"], record) for record in records]
            rows = [
                prompting.finished_ids(whole)[-limit:] for whole in map(with_answer, prompts, completions)
            ]
        except UnwritableError as error:
            raise WorkloadError(f"the reward model cannot read a completion: {error}") from None
        scores: list[float] = []
        widths = Widths.on(self.device, limit)
        for first in range(0, len(rows), self.batch_size):
            batch = padded(rows[first : first + self.batch_size], prompting.tokenizer.pad_token_id, widths)
            inputs = {name: value.to(self.device) for name, value in batch.items()}
            scores += self.model(**inputs, use_cache=False).logits[:, 0].float().tolist()
        return scores
