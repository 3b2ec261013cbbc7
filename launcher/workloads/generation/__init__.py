"""Generates answers. `chat`, evaluation and the rollouts of reinforcement learning all call `generate`."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from transformers import GenerationConfig

from launcher.workloads.generation import continuous, padded
from launcher.workloads.generation.completion import Completion
from launcher.workloads.generation.decoding import Decoding
from launcher.workloads.models.structure import unwrap_peft
from launcher.workloads.widths import without_cudnn_attention

__all__ = ["Completion", "Engine", "generate", "generates_in_batches", "text_of"]

_IGNORE_THE_MASK = ("rwkv", "xlstm", "recurrent_gemma")
_STARTING_TOKENS = ("bos_token_id", "decoder_start_token_id", "forced_bos_token_id")


class Engine(ABC):
    """Generates in other processes, which hold a copy of the model."""

    @abstractmethod
    def answer(
        self, prompts: Sequence[list[int]], end_ids: Collection[int], decoding: Decoding, seed: int
    ) -> list[Completion]:
        """Takes only plain decoding. The completions have log-probabilities if the engine can give them."""


def generate(
    model: Any,
    prompts: Sequence[list[int]],
    end_ids: Collection[int],
    *,
    with_log_probs: bool = False,
    at_once: int | None = None,
    seed: int = 0,
    in_step: bool = False,
    streamer: Any = None,
    **decoding: Any,
) -> list[Completion]:
    """Answers each prompt with a model or an `Engine`. A model works on at most `at_once` prompts at a time.

    `decoding` holds fields of `GenerationConfig`; with only `max_new_tokens` it is greedy. The seed alone decides
    the draws, and other draws are not disturbed. Ranks whose weights are still sharded generate `in_step`.

    The model's own settings, such as a repetition penalty, do not apply: they would make evaluation and training
    draw from another distribution than the one that is trained.
    """
    decoding = {name: value for name, value in decoding.items() if value is not None}
    if isinstance(model, Engine):
        return model.answer(prompts, end_ids, decoding, seed)
    size = min(at_once or len(prompts), len(prompts)) if generates_in_batches(model) else 1
    with torch.no_grad(), _seeded(model, seed), _without_own_settings(model), without_cudnn_attention():
        if size > 1 and not in_step and continuous.suits(model, decoding, with_log_probs):
            return continuous.generate(model, prompts, end_ids, decoding, with_log_probs, size)
        options = {"synced_gpus": in_step, "streamer": streamer}
        return [
            completion
            for first in range(0, len(prompts), size)
            for completion in padded.generate(
                model, prompts[first : first + size], end_ids, decoding, with_log_probs, **options
            )
        ]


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


@contextmanager
def _seeded(model: Any, seed: int) -> Iterator[None]:
    device = padded.device_of(model)
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        yield
