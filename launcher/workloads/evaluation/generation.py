"""Greedy answers to held-out prompts, scored by exact match and ROUGE, beside the loss."""

import json
import sys
from collections import Counter
from collections.abc import Iterator

import regex  # type: ignore[import-untyped, unused-ignore]
import torch
from rouge_score.rouge_scorer import RougeScorer

from launcher.stages.evaluation import GenerationSettings
from launcher.workloads.data.atomic import atomic_file
from launcher.workloads.evaluation.held_out import HeldOut
from launcher.workloads.evaluation.loss import batches, held_out_loss
from launcher.workloads.evaluation.results import Metrics, measure_and_report
from launcher.workloads.evaluation.subjects import generates_in_batches
from launcher.workloads.models import Kind, Loaded, encode
from launcher.workloads.stage_run import StageRun, WorkloadError, run_workload

_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_WORD = regex.compile(rf"{_UNSPACED}|(?:(?!{_UNSPACED})[\p{{L}}\p{{M}}\p{{N}}])+")


class _Words:
    """As rouge_score's own on ASCII. That one drops all other letters, so most languages would score 0."""

    def tokenize(self, text: str) -> list[str]:
        return list(_WORD.findall(text.casefold()))


_ROUGE = RougeScorer(["rouge1", "rouge2", "rougeL"], tokenizer=_Words())


def score(prediction: str, reference: str) -> Metrics:
    ours, theirs = (_Words().tokenize(text) or text.split() for text in (prediction, reference))
    rouge = {name: found.fmeasure for name, found in _ROUGE.score(reference, prediction).items()}
    return {"exact_match": float(ours == theirs), **rouge}


@torch.no_grad()
def _answers(loaded: Loaded, data: HeldOut, max_new_tokens: int) -> Iterator[dict[str, str]]:
    tokenizer, encoder = loaded.tokenizer, data.encoder(loaded)
    is_causal = loaded.kind is Kind.CAUSAL
    room = encoder.max_length - max_new_tokens if is_causal else encoder.max_length
    if room < 1:
        raise WorkloadError(
            f"max_new_tokens={max_new_tokens} leaves no room for a prompt in {encoder.max_length} tokens. "
            "Lower it."
        )
    ends = loaded.model.generation_config.eos_token_id
    ends = {*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id} - {None}
    pairs = (encoder.prompt_and_answer(record) for record in data.records() if "text" not in record)
    for batch in batches(pairs, data.settings.batch_size if generates_in_batches(loaded.model) else 1):
        prompts = [prompt for prompt, _ in batch]
        if is_causal:
            ids = [row[-room:] or [tokenizer.pad_token_id] for row in encode(tokenizer, prompts)]
        else:
            ids = tokenizer(prompts, verbose=False)["input_ids"]
            end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
            ids = [(row if row[-1:] == end else row + end)[:room] for row in ids]
        inputs = tokenizer.pad(
            {"input_ids": ids},
            padding_side="left" if is_causal else "right",
            return_attention_mask=True,
            return_tensors="pt",
        ).to(loaded.model.device)
        written = loaded.model.generate(
            **inputs,
            max_new_tokens=max_new_tokens,
            do_sample=False,
            pad_token_id=tokenizer.pad_token_id,
            eos_token_id=sorted(ends) or None,
        )
        new = written[:, inputs["input_ids"].shape[1] :] if is_causal else written
        texts = tokenizer.batch_decode(new, skip_special_tokens=True)
        for (prompt, reference), text in zip(batch, texts, strict=True):
            yield {"prompt": prompt, "reference": reference, "prediction": text}


def evaluate(run: StageRun[GenerationSettings]) -> None:
    data = HeldOut.open(run)

    def measure(loaded: Loaded, prefix: str) -> Metrics:
        if loaded.kind is Kind.MASKED:
            raise WorkloadError("a masked model generates nothing. Use evaluation=generic/loss.")
        loss = held_out_loss(loaded, data)
        sums: Counter[str] = Counter()
        count = 0
        with atomic_file(run.output_dir / f"{prefix}predictions.jsonl") as file:
            for answer in _answers(loaded, data, run.settings.max_new_tokens):
                scores = score(answer["prediction"], answer["reference"])
                file.write(json.dumps(answer | scores, ensure_ascii=False).encode() + b"\n")
                sums.update(scores)
                count += 1
        if not count:
            print(f"warning: {data.location} has no prompts, so only the loss is measured", file=sys.stderr)
        return {**loss, **{name: total / count for name, total in sums.items()}, "answers": count}

    measure_and_report(run, [data.location], measure)


if __name__ == "__main__":
    run_workload(GenerationSettings, evaluate)
