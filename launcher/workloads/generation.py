"""Generates answers. `chat`, evaluation and the rollouts of reinforcement learning all call `generate`."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from launcher.workloads.models.structure import unwrap_peft
from launcher.workloads.widths import without_cudnn_attention

_IGNORE_THE_MASK = ("rwkv", "xlstm", "recurrent_gemma")
_STARTING_TOKENS = ("bos_token_id", "decoder_start_token_id", "forced_bos_token_id")


@dataclass(frozen=True)
class Completion:
    ids: list[int]
    """They include the stop token, if there was one."""
    stopped: bool
    """The model ended the answer itself."""
    log_probs: list[float]
    """If asked for, there is one for each token, at the temperature but before top-k and top-p."""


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


def generate(
    model: Any,
    prompts: Sequence[list[int]],
    end_ids: Collection[int],
    *,
    with_log_probs: bool = False,
    in_step: bool | None = None,
    streamer: Any = None,
    **decoding: Any,
) -> list[Completion]:
    """Answers each prompt. `decoding` holds fields of `GenerationConfig`; with only `max_new_tokens` it is greedy.

    The model's own settings, such as a repetition penalty, do not apply: they would make evaluation and training
    draw from another distribution than the one that is trained. Sharded ranks generate `in_step`.
    """
    is_causal = not model.config.is_encoder_decoder
    device = model.get_input_embeddings().weight.device
    device = torch.device("cpu") if device.type == "meta" else device
    ids, attended = (
        pad_sequence(list(map(torch.tensor, rows)), True, 0, "left" if is_causal else "right").to(device)
        for rows in (prompts, [[1] * len(prompt) for prompt in prompts])
    )
    sampling = {"top_k": 0} if decoding.get("do_sample") else {}
    ends = {"eos_token_id": sorted(end_ids) or None, "pad_token_id": min(end_ids, default=0)}
    noted = _LogProbs(decoding.get("temperature", 1.0))
    with torch.no_grad(), _without_own_settings(model), without_cudnn_attention():
        written = model.generate(
            input_ids=ids,
            attention_mask=attended,
            generation_config=GenerationConfig(**{"use_cache": True, **sampling, **decoding, **ends}),
            logits_processor=LogitsProcessorList([noted.before_drawing] if with_log_probs else []),
            stopping_criteria=StoppingCriteriaList([noted.after_drawing] if with_log_probs else []),
            synced_gpus=in_step,
            streamer=streamer,
        )
    rows = written[:, ids.shape[1] if is_causal else 1 :].tolist()
    log_probs = torch.cat(noted.columns, 1).tolist() if with_log_probs else [[] for _ in rows]
    completions = []
    for row, own in zip(rows, log_probs, strict=True):
        end = next((place + 1 for place, token in enumerate(row) if token in end_ids), None)
        completions.append(Completion(row[:end], end is not None, own[:end]))
    return completions


def text_of(tokenizer: Any, prompt: list[int], completion: list[int], end_ids: Collection[int]) -> str:
    """Decodes a completion behind the end of its prompt. By itself it could lose the space that it starts with."""
    words, lead = [token for token in completion if token not in end_ids], prompt[-8:]
    before, whole = tokenizer.batch_decode([lead, lead + words], skip_special_tokens=True)
    return str(whole[len(before) :])


def generates_in_batches(model: Any) -> bool:
    """Returns False for a model whose answer would change with padding on the left.

    Some recurrent models ignore the attention mask, and after a learned prompt the pads count as positions.
    """
    has_prompt = hasattr(model, "prompt_encoder") and not model.config.is_encoder_decoder
    return not (model.config.model_type in _IGNORE_THE_MASK or has_prompt)


@contextmanager
def _without_own_settings(model: Any) -> Iterator[None]:
    """Hides the model's generation config, from which transformers would fill in all that is not given."""
    inner = unwrap_peft(model)
    own = inner.generation_config
    inner.generation_config = GenerationConfig(
        **{name: getattr(own, name, None) for name in _STARTING_TOKENS}
    )
    try:
        yield
    finally:
        inner.generation_config = own
