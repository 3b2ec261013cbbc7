"""Generates greedy answers to held-out prompts, and scores them by exact match and ROUGE, beside the loss."""

import itertools
import json
import math
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import regex  # type: ignore[import-untyped, unused-ignore]
import torch
from rouge_score.rouge_scorer import RougeScorer

from launcher.agent.files import atomic_file
from launcher.agent.records import warn
from launcher.settings.evaluation import GenerationSettings
from launcher.workloads.data.account import Account
from launcher.workloads.data.languages import first_target_token
from launcher.workloads.evaluation.answer_limits import token_limit
from launcher.workloads.evaluation.held_out import ANY_WIDTH, HeldOut
from launcher.workloads.evaluation.loss import batches, held_out_loss
from launcher.workloads.evaluation.results import Metrics, measure_and_report
from launcher.workloads.evaluation.subjects import context_width, generates_in_batches
from launcher.workloads.models import Kind, Loaded, encode, end_token_ids
from launcher.workloads.stage_run import StageRun, WorkloadError, run_workload

# A model's own generation config may ask for any of these.
_GREEDY = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "no_repeat_ngram_size": 0}
_PROGRESS_LINES = 20
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_WORD = regex.compile(rf"{_UNSPACED}|(?:(?!{_UNSPACED})[\p{{L}}\p{{M}}\p{{N}}])+")
_SYMBOL = regex.compile(rf"{_WORD.pattern}|\S")
# Quotes, marks that end a word, and hyphens within one. In `3.14`, `a != b` and `x-y` the marks carry the meaning.
_PROSE_MARKS = regex.compile(
    r"""["\p{Pi}\p{Pf}\u201e\u00bf\u00a1\u3001\u3002\uff01\uff0c\uff1a\uff1b\uff1f\u0964]"""
    r"""|[.,;:!?'\u2026\u060c\u061f]+(?=[\s"\p{Pf}]|$)|(?<!\w)'|'(?=\p{L})|(?<=\p{L}{2})-(?=\p{L}{2})"""
)


class _Words:
    """Splits text into words of any script. rouge_score keeps only ASCII, so most languages would score 0."""

    def tokenize(self, text: str) -> list[str]:
        return list(_WORD.findall(text.casefold()))


_ROUGE = RougeScorer(["rouge1", "rouge2", "rougeL"], tokenizer=_Words())


def score(prediction: str, reference: str) -> Metrics:
    ours, theirs = (_symbols(text) or text.split() for text in (prediction, reference))
    rouge = {name: found.fmeasure for name, found in _ROUGE.score(reference, prediction).items()}
    return {"exact_match": float(ours == theirs), **rouge}


def _symbols(text: str) -> list[str]:
    """Returns the words and signs of a text, without its case, its spacing and the punctuation of prose."""
    return list(_SYMBOL.findall(_PROSE_MARKS.sub(" ", unicodedata.normalize("NFC", text.casefold()))))


@dataclass(frozen=True)
class _Question:
    prompt: str
    reference: str
    ids: list[int]
    new_tokens: int


def _questions(loaded: Loaded, data: HeldOut, asked: int | None) -> list[_Question]:
    """Tokenizes the held-out prompts. A prompt loses its start only if the reference would not fit behind it."""
    tokenizer, encoder, is_causal = loaded.tokenizer, data.encoder(loaded), loaded.kind is Kind.CAUSAL
    width = context_width(loaded.model, data.settings.max_context_width, ANY_WIDTH)
    records = (entry.record for entry in data.entries(Account()))
    pairs = [encoder.prompt_and_answer(record) for record in records if "text" not in record]
    lengths = [len(tokenizer(reference, verbose=False)["input_ids"]) for _, reference in pairs]
    limit, questions = token_limit(lengths, asked, "max_new_tokens"), []
    for (prompt, reference), length in zip(pairs, lengths, strict=True):
        if is_causal:
            whole = encode(tokenizer, [prompt])[0] or [tokenizer.pad_token_id]
            ids = whole[-max(1, width - min(limit, length + 1)) :]
        else:
            whole, end = tokenizer(prompt, verbose=False)["input_ids"], tokenizer.eos_token_id
            whole = whole if end is None or end in whole[-2:] else [*whole, end]
            ids = whole[:width]
        room = width - len(ids) if is_causal else width - 1
        questions.append(_Question(prompt, reference, ids, min(limit, room)))
    return questions


@torch.no_grad()
def _answers(loaded: Loaded, questions: Sequence[_Question], batch_size: int) -> Iterator[str]:
    tokenizer, is_causal = loaded.tokenizer, loaded.kind is Kind.CAUSAL
    ends = end_token_ids(loaded.model, tokenizer)
    language = first_target_token(tokenizer)
    for new_tokens, alike in itertools.groupby(questions, lambda question: question.new_tokens):
        for batch in batches(alike, batch_size if generates_in_batches(loaded.model) else 1):
            inputs = tokenizer.pad(
                {"input_ids": [question.ids for question in batch]},
                padding_side="left" if is_causal else "right",
                return_attention_mask=True,
                return_tensors="pt",
            ).to(loaded.model.device)
            written = loaded.model.generate(
                **inputs,
                max_new_tokens=new_tokens,
                **_GREEDY,
                pad_token_id=tokenizer.pad_token_id,
                eos_token_id=sorted(ends) or None,
                **({} if language is None else {"forced_bos_token_id": language}),
            )
            new = written[:, inputs["input_ids"].shape[1] :] if is_causal else written
            yield from tokenizer.batch_decode(new, skip_special_tokens=True)


def evaluate(run: StageRun[GenerationSettings]) -> None:
    data, settings = HeldOut.open(run), run.settings

    def measure(loaded: Loaded, prefix: str) -> Metrics:
        if loaded.kind is Kind.MASKED:
            raise WorkloadError("a masked model generates nothing. Use evaluation=generic/loss.")
        if not prefix:
            data.settle(run, loaded)
        loss: Metrics = held_out_loss(loaded, data)
        if not math.isfinite(loss["loss"]):
            return loss
        questions = _questions(loaded, data, settings.max_new_tokens)
        sums, empty, count = Counter[str](), 0, len(questions)
        answers = _answers(loaded, questions, settings.batch_size)
        with atomic_file(run.output_dir / f"{prefix}predictions.jsonl", parents=True) as file:
            for number, (question, text) in enumerate(zip(questions, answers, strict=True), 1):
                if number % max(settings.batch_size, count // _PROGRESS_LINES) == 0:
                    print(f"answered {number} of {count} prompts", flush=True)
                empty += not text.strip()
                scores = score(text, question.reference)
                line = {"prompt": question.prompt, "reference": question.reference, "prediction": text}
                file.write(json.dumps(line | scores, ensure_ascii=False).encode() + b"\n")
                sums.update(scores)
        if empty and not prefix:
            warn(f"{empty} of {count} answers are empty, and score 0. See predictions.jsonl.")
        if not count and not prefix:
            warn(f"{data.location} has no prompts, so only the loss is measured.")
        return {**loss, **{name: total / count for name, total in sums.items()}, "answers": count}

    measure_and_report(run, [data.location], measure)


if __name__ == "__main__":
    run_workload(GenerationSettings, evaluate)
