"""Runs a model on a few fixed, made-up rows, and decides whether two such runs came from the same model."""

import copy
import itertools
import os
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from launcher.workloads.models import scratch
from launcher.workloads.models.structure import blocks, unwrap_peft

Rows = list[list[int]]
Outputs = list[float]

_TEXT = (
    "The ferry to Orm Island leaves at 7:45, and a ticket costs 12 coins. Ada asked the keeper why the lamp "
    "was green. He said that it had always been so, because the first keeper could not find any red glass. "
    "What is 17 times 23? It is 391. To make the soup, boil two onions in water, add salt, and wait for an "
    "hour. def area(width, height): return width * height. Dear Sam, thank you for the kind letter; I am "
    "sorry that my answer is late. No, that is wrong, and here is a better way to do it. The river rises in "
    "the hills, runs north through three small towns, and meets the sea in spring. Please list the steps in "
    "order, and explain each of them in one short sentence."
)
_ROWS, _LENGTH = 8, 16
_TOKENS_A_POSITION = 4

ROUNDING = {"fp32": 2.0**-17, "tf32": 2.0**-11, "fp16": 2.0**-11, "bf16": 2.0**-8, "int8": 2.0**-5}
"""Gives the relative error of one layer's output. For fp32 it is that of a sum of 16,384 terms in another order."""
_MARGIN = 8
"""A true repeat differs by less than this many times what rounding errors of that size do to the outputs."""
_NARROW = (torch.bfloat16, torch.float16)


def probe_rows(tokenizer: Any) -> Rows:
    """Returns token ids in rows of equal length, so that no padding is needed."""
    first = tokenizer("a")["input_ids"][:1]
    start = first if first[0] in (tokenizer.bos_token_id, tokenizer.cls_token_id) else []
    ids = itertools.cycle(tokenizer(_TEXT, add_special_tokens=False, verbose=False)["input_ids"])
    return [start + list(itertools.islice(ids, _LENGTH - len(start))) for _ in range(_ROWS)]


def outputs(model: Any, rows: Rows, device: torch.device | str = "cpu") -> Outputs:
    """Returns a classifier's logits, or a language model's log-probabilities of the next few tokens of each row.

    The model computes as it is set up to, so this is collective if it is sharded.
    """
    ids = torch.tensor(rows, device=device)
    is_classifier = hasattr(model, "num_labels")
    # Without a pad token, transformers' classifiers take one row at a time.
    is_single = is_classifier and model.config.get_text_config().pad_token_id is None
    with torch.no_grad(), _in_eval_mode(model):
        logits = torch.cat([_logits(model, part) for part in ids.split(1 if is_single else len(ids))]).float()
    if logits.dim() == 3:
        following = torch.stack([ids.roll(-1 - n, 1) for n in range(_TOKENS_A_POSITION)], dim=2)
        # A learned prompt puts positions of its own in front.
        logits = logits[:, -ids.shape[1] :].log_softmax(2).gather(2, following)
    return list(logits.flatten().tolist())


def own_outputs(model: Any, rows: Rows) -> Outputs:
    """Returns the outputs of a model on the CPU, computed in the dtype of its weights."""
    with _on_all_cores(), _without_rescaling(model.config):
        return outputs(model, rows)


def exact_outputs(model: Any, rows: Rows) -> Outputs:
    """Returns the outputs of a model on the CPU, computed in fp32 whatever the dtype of its weights."""
    with _in_float32(model):
        return own_outputs(model, rows)


def distance(first: Sequence[float], second: Sequence[float]) -> float:
    """Returns the root mean square of the differences."""
    return float((torch.tensor(first, dtype=torch.float64) - torch.tensor(second)).square().mean().sqrt())


def mismatch(
    expected: Outputs,
    found: Outputs,
    precision: str,
    model: Any,
    repeat: Callable[[], Outputs],
    on_any_rank: Callable[[bool], bool] = bool,
) -> str | None:
    """Returns how far `found` is from `expected`, if rounding in `precision` cannot explain it.

    How much a model amplifies rounding differs by orders of magnitude, so it is measured: `repeat` runs the
    model again while each layer's output is disturbed by one rounding error.
    """
    if len(found) != len(expected):
        return f"it gives {len(found)} outputs on the test rows, not {len(expected)}"
    error, rounding = _typical_difference(expected, found), ROUNDING[precision]
    allowed = rounding * statistics.pstdev(expected)
    if on_any_rank(not error <= allowed):
        with _perturbed(model, rounding):
            allowed += _MARGIN * _typical_difference(found, repeat())
    if not on_any_rank(not error <= allowed):
        return None
    return (
        f"its outputs on the test rows are off by {error:.2g}, and {precision} explains at most {allowed:.2g}"
    )


def _typical_difference(first: Outputs, second: Outputs) -> float:
    """Returns the upper quartile of the differences, or NaN. Rounding can send a few tokens to another expert."""
    return float((torch.tensor(first, dtype=torch.float64) - torch.tensor(second)).abs().quantile(0.75))


def _logits(model: Any, ids: torch.Tensor) -> torch.Tensor:
    decoder = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    return model(input_ids=ids, attention_mask=torch.ones_like(ids), **decoder).logits


@contextmanager
def _in_eval_mode(model: Any) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


@contextmanager
def _perturbed(model: Any, rounding: float) -> Iterator[None]:
    def perturb(_module: Any, _inputs: Any, output: Any) -> Any:
        if not (torch.is_tensor(output) and output.is_floating_point()):
            return output
        # The noise comes from the values, so it needs no random state and is split over ranks as they are.
        wide = output.float()
        return (wide * (1 + rounding * torch.sin(wide * 12345.678))).to(output.dtype)

    with ExitStack() as hooks:
        for module in model.modules():
            if next(module.parameters(recurse=False), None) is not None:
                hooks.enter_context(module.register_forward_hook(perturb))
        yield


@contextmanager
def _in_float32(model: Any) -> Iterator[None]:
    """Makes the model compute in fp32. A block is widened only while it runs, so memory-mapped weights stay mapped."""
    stored = {weight: weight.data for weight in model.parameters() if weight.dtype in _NARROW}
    inside = {block: [w for w in block.parameters() if w in stored] for block in blocks(model)}

    def widen(weights: Any) -> None:
        for weight in weights:
            weight.data = stored[weight].float()

    def narrow(weights: Any) -> None:
        for weight in weights:
            weight.data = stored[weight]

    with ExitStack() as undo:
        undo.callback(narrow, stored)
        for buffer, exact in _unrounded_buffers(model):
            undo.callback(setattr, buffer, "data", buffer.data)
            buffer.data = exact
        widen(stored.keys() - set(itertools.chain(*inside.values())))
        for block in inside if stored else ():
            undo.enter_context(block.register_forward_pre_hook(lambda own, _: widen(inside[own])))
            undo.enter_context(block.register_forward_hook(lambda own, *_: narrow(inside[own])))
        for block in inside:
            undo.enter_context(
                block.register_forward_hook(lambda own, *_: scratch.done_with(own.parameters()))
            )
        yield


def _unrounded_buffers(model: Any) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Pairs buffers that no file holds, such as Gemma's embedding scale, with their values before any rounding."""
    inner = unwrap_peft(model)
    saved = inner.state_dict().keys()
    rounded = {n: value for n, value in inner.named_buffers() if value.dtype in _NARROW and n not in saved}
    if not rounded:
        return []
    from accelerate import init_empty_weights

    with init_empty_weights(include_buffers=False):
        exact = dict(type(inner)(copy.deepcopy(inner.config)).named_buffers())
    names = {name: name.replace(".base_layer", "") for name in rounded}
    return [(rounded[name], exact[plain]) for name, plain in names.items() if plain in exact]


@contextmanager
def _without_rescaling(config: Any) -> Iterator[None]:
    """Keeps RWKV from rescaling its weights in place."""
    with ExitStack() as undo:
        if every := getattr(config, "rescale_every", 0):
            config.rescale_every = 0
            undo.callback(setattr, config, "rescale_every", every)
        yield


@contextmanager
def _on_all_cores() -> Iterator[None]:
    """Uses more threads for a while. torchrun gives each rank one, and the other ranks only wait for this one."""
    threads = torch.get_num_threads()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else threads
    torch.set_num_threads(max(threads, cores // 2))
    try:
        yield
    finally:
        torch.set_num_threads(threads)
