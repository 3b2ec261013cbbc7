"""Generates with transformers' continuous batching: a finished answer gives its place to the next prompt."""

import logging
import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from transformers import ContinuousBatchingConfig

from launcher.workloads import transformers_internals
from launcher.workloads.generation.completion import Completion
from launcher.workloads.generation.decoding import Decoding, config_of, is_plain, truncates
from launcher.workloads.models.structure import unwrap_peft
from launcher.workloads.stage_run import WorkloadError

_PAGED_LAYERS = {"full_attention", "sliding_attention"}
_PAGE = {"cpu": 16, "cuda": 256}
_TOKENS_A_PASS = {"cpu": 256, "cuda": 4096}
_CACHED_ON_CPU, _FEWEST_AT_ONCE = 4096, 8
"""Without flash attention each token is held against the whole cache, so a CPU keeps that small."""
_TRIAL_PROMPTS, _TRIAL_TOKENS = [[5, 9, 7, 11, 6], [8, 12, 10]], 3

_PASSED: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()


def suits(model: Any, decoding: Decoding, with_log_probs: bool) -> bool:
    """Returns whether the model can generate so, and gains by it. A short trial has the last word."""
    inner = unwrap_peft(model)
    if hasattr(model, "prompt_encoder") or inner.config.is_encoder_decoder or not is_plain(decoding):
        return False
    # Its log-probabilities are those after top-k and top-p.
    if with_log_probs and truncates(decoding):
        return False
    kind, attention = inner.device.type, transformers_internals.attention_implementation(inner)
    if len({value.device for value in inner.parameters()}) > 1 or kind not in _PAGE:
        return False
    # It runs in a thread of its own, which autocast does not reach.
    is_cast = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) is not inner.dtype
    layers = set(getattr(inner.config.get_text_config(), "layer_types", None) or ())
    if is_cast or not layers <= _PAGED_LAYERS or (kind == "cuda" and "flash" not in attention):
        return False
    if inner not in _PASSED:
        _PASSED[inner] = inner.is_backend_compatible() and _passes_trial(model)
    return _PASSED[inner]


def generate(
    model: Any,
    prompts: Sequence[list[int]],
    end_ids: Collection[int],
    decoding: Decoding,
    with_log_probs: bool,
    at_once: int,
) -> list[Completion]:
    inner = unwrap_peft(model)
    longest = max(map(len, prompts)) + decoding["max_new_tokens"]
    manager = inner.init_continuous_batching(
        config_of(decoding, end_ids or [-1]), _sizes(inner.device.type, longest, at_once, with_log_probs)
    )
    # They are all queued before the start, so that timing decides neither the batches nor the draws.
    names = manager.add_requests(list(prompts))
    finished: dict[str, Any] = {}
    manager.start()
    try:
        while len(finished) < len(names):
            is_running, result = manager.is_running(), manager.get_result(timeout=1)
            if result is None and is_running:
                continue
            if result is None or result.error:
                raise WorkloadError(
                    f"generating failed: {result.error if result else 'its thread has ended'}"
                )
            finished[result.request_id] = result
    finally:
        manager.stop(hard_stop=len(finished) < len(names))
        manager.destroy()
    results = (finished[name] for name in names)
    return [
        Completion.up_to_end(one.generated_tokens, one.logprobs if with_log_probs else [], end_ids)
        for one in results
    ]


def _sizes(device: str, longest: int, at_once: int, with_log_probs: bool) -> Any:
    """Sizes the cache for the prompts at hand. Left to itself, it would take most of the free memory."""
    if device == "cpu":
        at_once = min(at_once, max(_FEWEST_AT_ONCE, _CACHED_ON_CPU // longest))
    # transformers adds the rank to the seed.
    seed = int(torch.randint(2**30, 2**31, ())) - (dist.get_rank() if dist.is_initialized() else 0)
    return ContinuousBatchingConfig(
        page_size=_PAGE[device],
        num_blocks=at_once * (math.ceil(longest / _PAGE[device]) + 1),
        max_batch_tokens=max(at_once, _TOKENS_A_PASS[device]),
        max_requests_per_batch=at_once,
        safety_margin=0.0,
        return_logprobs=with_log_probs,
        seed=seed,
        use_cuda_graph=False,
        use_async_batching=False,
        auto_switch_to_flash=False,
    )


@torch.no_grad()
def _passes_trial(model: Any) -> bool:
    """Compares a few tokens with plain forward passes. A layer that keeps state would mix the prompts in silence."""
    try:
        with _silenced(), torch.random.fork_rng([model.device] if model.device.type == "cuda" else []):
            answers = generate(model, _TRIAL_PROMPTS, (), {"max_new_tokens": _TRIAL_TOKENS}, True, 2)
    except (WorkloadError, ValueError):
        return False
    for prompt, answer in zip(_TRIAL_PROMPTS, answers, strict=True):
        ids = torch.tensor([prompt + answer.ids], device=model.device)
        logits = model(input_ids=ids[:, :-1], use_cache=False).logits[0, len(prompt) - 1 :].float()
        expected = logits.log_softmax(1).gather(1, ids[0, len(prompt) :, None])[:, 0].cpu()
        allowed = max(torch.finfo(model.dtype).eps, 1e-4) * max(1.0, float(logits.abs().max()))
        if not (expected - torch.tensor(answer.log_probs)).abs().mean() <= allowed:
            return False
    return True


@contextmanager
def _silenced() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(before)
