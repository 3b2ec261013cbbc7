"""Runs a causal model on prompts padded on the left and completions padded on the right."""

import inspect
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import TopKLogitsWarper, TopPLogitsWarper

from launcher.settings.rlhf import Sampling
from launcher.workloads.models.structure import unwrap_peft


def table(rows: Sequence[Sequence[float]], device: torch.device, side: str = "right") -> Tensor:
    """Pads the rows with 0. Only masks tell padding from content, so a model may well sample its own pad token."""
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_side=side).to(device)


def mask_of(rows: Sequence[Sequence[float]], device: torch.device, side: str = "right") -> Tensor:
    return table([[True] * len(row) for row in rows], device, side)


@dataclass(frozen=True)
class Batch:
    ids: Tensor
    attended: Tensor
    completions: Tensor

    @classmethod
    def of(
        cls, prompts: Sequence[list[int]], completions: Sequence[list[int]], device: torch.device
    ) -> "Batch":
        answers = table(completions, device)
        ids = torch.cat([table(prompts, device, "left"), answers], 1)
        attended = torch.cat([mask_of(prompts, device, "left"), mask_of(completions, device)], 1)
        # Nothing is predicted from the last token.
        return cls(ids[:, :-1], attended[:, :-1], answers)

    @property
    def length(self) -> int:
        return int(self.completions.shape[1])


def model_inputs(model: Any, ids: Tensor, attended: Tensor, last: int) -> dict[str, Any]:
    """Returns the model's arguments for the uncached tokens `ids`, asking only for the `last` positions' outputs."""
    model = model.module if isinstance(model, torch.nn.parallel.DistributedDataParallel) else model
    inner = unwrap_peft(model)
    positions = (attended.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
    # Bloom takes its positions from the mask.
    optional, known = {"position_ids": positions, "logits_to_keep": last}, inspect.signature(inner.forward)
    extras = {name: value for name, value in optional.items() if name in known.parameters}
    return {"input_ids": ids, "attention_mask": attended.long(), **extras}


def log_probs(model: Any, batch: Batch, temperature: float) -> Tensor:
    """Returns the log-probability of each token of the completions."""
    inputs = model_inputs(model, batch.ids, batch.attended, batch.length)
    logits = model(**inputs, use_cache=False).logits[:, -batch.length :].float() / temperature
    return logits.gather(2, batch.completions[..., None])[..., 0] - logits.logsumexp(2)


@torch.no_grad()
def sample(
    model: Any,
    prompts: Sequence[list[int]],
    options: Sampling,
    end_ids: Collection[int],
    generator: torch.Generator,
    should_continue: Callable[[bool], bool] = bool,
) -> list[tuple[list[int], list[float]]]:
    """Samples a completion for each prompt, with its tokens' log-probabilities before top-k and top-p.

    `generate` would mix in the model's own settings, such as a repetition penalty, and so sample from another
    distribution than the one that is trained. Sharded ranks use `should_continue` to stop together.
    """
    device = generator.device
    ids, attended = table(prompts, device, "left"), mask_of(prompts, device, "left")
    ends = torch.tensor(list(end_ids), dtype=torch.long, device=device)
    filters = [TopKLogitsWarper(options.top_k)] if options.top_k else []
    filters += [TopPLogitsWarper(options.top_p)] if options.top_p < 1 else []
    is_open, cache, tokens, sampled_log_probs = torch.ones_like(attended[:, :1]), None, [], []
    lengths = torch.zeros_like(ids[:, :1])
    for _ in range(options.max_new_tokens):
        output = model(**model_inputs(model, ids, attended, 1), cache=cache, use_cache=True)
        scores = whole = (output.logits[:, -1].float() / options.temperature).log_softmax(1)
        for narrow in filters:
            scores = narrow(ids, scores)
        ids, cache = torch.multinomial(scores.softmax(1), 1, generator=generator), output.cache
        tokens.append(ids)
        sampled_log_probs.append(whole.gather(1, ids))
        lengths += is_open
        attended, is_open = torch.cat([attended, is_open], 1), is_open & ~torch.isin(ids, ends)
        if not should_continue(bool(is_open.any())):
            break
    rows = zip(
        torch.cat(tokens, 1).tolist(),
        torch.cat(sampled_log_probs, 1).tolist(),
        lengths[:, 0].tolist(),
        strict=True,
    )
    return [(row[:length], log_prob[:length]) for row, log_prob, length in rows]
