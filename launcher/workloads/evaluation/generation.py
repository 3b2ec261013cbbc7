"""Generates greedy answers to held-out prompts, and scores them by exact match and ROUGE, beside the loss."""

import itertools
import json
import math
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import regex  # type: ignore[import-untyped, unused-ignore]
from rouge_score.rouge_scorer import RougeScorer

from launcher.agent.files import atomic_file
from launcher.agent.records import warn
from launcher.settings.evaluation import GenerationSettings
from launcher.workloads.data.account import Account
from launcher.workloads.data.languages import first_target_token
from launcher.workloads.data.shapes import flaw_of
from launcher.workloads.evaluation.answer_limits import token_limit
from launcher.workloads.evaluation.held_out import ANY_WIDTH, HeldOut, batches
from launcher.workloads.evaluation.loss import by_the_data
from launcher.workloads.evaluation.results import Metrics, measure_and_report, take_gpus
from launcher.workloads.evaluation.subjects import context_width
from launcher.workloads.generation import generate
from launcher.workloads.models import Kind, Loaded, is_classifier
from launcher.workloads.stage_run import StageRun, WorkloadError, run_workload
from launcher.workloads.tokens.examples import Encoder
from launcher.workloads.tokens.prompting import Prompting
from launcher.workloads.tokens.template import UnwritableError

_PROGRESS_LINES = 20
_BATCHES_A_CALL = 8
"""Under continuous batching, the later prompts of a call take the places of answers that have ended."""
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
    is_chat: bool


def _asked(encoder: Encoder, data: HeldOut) -> Iterator[tuple[_Question, int]]:
    """Yields each record's question, not yet limited, and the length of its reference with any reasoning."""
    for record in (entry.record for entry in data.entries(Account())):
        if "text" in record or flaw_of(record, "example"):
            continue
        with suppress(UnwritableError):  # The stage's account has the record as dropped.
            prompt, answer = encoder.question(record)
            whole, is_chat = encoder.answer_text(prompt, answer), not isinstance(prompt, str)
            shown = prompt if isinstance(prompt, str) else prompt.messages[-1]["content"]
            reference = encoder.prompting.final_text(whole) if is_chat else whole
            length = len(encoder.tokenizer(whole, verbose=False)["input_ids"])
            yield _Question(shown, reference, encoder.source_ids(prompt), 0, is_chat), length


def _questions(loaded: Loaded, encoder: Encoder, data: HeldOut, asked: int | None) -> list[_Question]:
    """Tokenizes the held-out prompts. A prompt loses its start only if the reference would not fit behind it."""
    width, found = (
        context_width(loaded.model, data.settings.max_context_width, ANY_WIDTH),
        list(_asked(encoder, data)),
    )
    limit, questions = token_limit([length for _, length in found], asked, "max_new_tokens"), []
    for question, length in found:
        if loaded.kind is Kind.CAUSAL:
            ids = (question.ids or [loaded.tokenizer.pad_token_id])[-max(1, width - min(limit, length + 1)) :]
            room = width - len(ids)
        else:
            ids, room = question.ids[:width], width - 1
        questions.append(replace(question, ids=ids, new_tokens=min(limit, room)))
    return questions


def _answers(
    loaded: Loaded, prompting: Prompting, questions: Sequence[_Question], batch_size: int
) -> Iterator[tuple[str, bool]]:
    """Yields each answer, and whether the model ended it."""
    tokenizer, ends = loaded.tokenizer, prompting.end_ids(loaded.model)
    language = first_target_token(tokenizer)
    for new_tokens, alike in itertools.groupby(questions, lambda question: question.new_tokens):
        for batch in batches(alike, batch_size * _BATCHES_A_CALL):
            prompts = [question.ids for question in batch]
            written = generate(
                loaded.model,
                prompts,
                ends,
                at_once=batch_size,
                max_new_tokens=new_tokens,
                forced_bos_token_id=language,
            )
            for question, completion in zip(batch, written, strict=True):
                words = completion.ids[:-1] if completion.stopped else completion.ids
                text = tokenizer.decode(words, skip_special_tokens=not question.is_chat)
                yield prompting.final_text(text) if question.is_chat else text, completion.stopped


def evaluate(run: StageRun[GenerationSettings]) -> None:
    take_gpus(run)
    data, settings = HeldOut.open(run), run.settings

    def measure(loaded: Loaded, prefix: str) -> Metrics:
        is_about_answers = not (data.has_pairs or is_classifier(loaded.model.config))
        if loaded.kind is Kind.MASKED and is_about_answers:
            raise WorkloadError("a masked model generates nothing. Use evaluation=generic/loss.")
        loss = by_the_data(run, loaded, data, prefix)
        if not is_about_answers or not math.isfinite(loss["loss"]):
            return loss
        encoder = data.encoder(loaded)
        questions = _questions(loaded, encoder, data, settings.max_new_tokens)
        sums, empty, count = Counter[str](), 0, len(questions)
        answers = _answers(loaded, encoder.prompting, questions, settings.batch_size)
        with atomic_file(run.output_dir / f"{prefix}predictions.jsonl", parents=True) as file:
            for number, (question, (text, stopped)) in enumerate(zip(questions, answers, strict=True), 1):
                if number % max(settings.batch_size, count // _PROGRESS_LINES) == 0:
                    print(f"answered {number} of {count} prompts", flush=True)
                empty += not text.strip()
                scores = {**score(text, question.reference), "stopped": float(stopped)}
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
