"""Generates one padded batch, which runs until its longest answer ends. Every model can do that."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import LogitsProcessorList, StoppingCriteriaList

from launcher.workloads.generation.completion import Completion
from launcher.workloads.generation.decoding import Decoding, config_of


@dataclass
class _LogProbs:
    """Notes the log-probability of each token that is drawn, without keeping every step's logits."""

    temperature: float
    columns: list[torch.Tensor] = field(default_factory=list)
    _latest: Any = None

    def before_drawing(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        self._latest = (scores.float() / self.temperature).log_softmax(1)
        return scores

    def after_drawing(self, ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        self.columns.append(self._latest.gather(1, ids[:, -1:]))
        return torch.zeros_like(ids[:, 0], dtype=torch.bool)


def device_of(model: Any) -> torch.device:
    device: torch.device = model.get_input_embeddings().weight.device
    return torch.device("cpu") if device.type == "meta" else device


def generate(
    model: Any,
    prompts: Sequence[list[int]],
    end_ids: Collection[int],
    decoding: Decoding,
    with_log_probs: bool,
    **options: Any,
) -> list[Completion]:
    """`options` go to the model's own `generate`."""
    is_causal, device = not model.config.is_encoder_decoder, device_of(model)
    ids, attended = (
        pad_sequence(list(map(torch.tensor, rows)), True, 0, "left" if is_causal else "right").to(device)
        for rows in (prompts, [[1] * len(prompt) for prompt in prompts])
    )
    noted = _LogProbs(decoding.get("temperature", 1.0))
    written = model.generate(
        input_ids=ids,
        attention_mask=attended,
        generation_config=config_of(decoding, end_ids),
        logits_processor=LogitsProcessorList([noted.before_drawing] if with_log_probs else []),
        stopping_criteria=StoppingCriteriaList([noted.after_drawing] if with_log_probs else []),
        **options,
    )
    rows = written[:, ids.shape[1] if is_causal else 1 :].tolist()
    log_probs = torch.cat(noted.columns, 1).tolist() if with_log_probs else [[] for _ in rows]
    return [Completion.up_to_end(row, own, end_ids) for row, own in zip(rows, log_probs, strict=True)]
