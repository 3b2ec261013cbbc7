"""Scores a classifier on held-out texts and labels, as its training does."""

import json
from collections.abc import Iterable
from typing import Any

import torch

from launcher.agent.files import atomic_file
from launcher.workloads.data.account import Entry
from launcher.workloads.evaluation.held_out import HeldOut, batches
from launcher.workloads.evaluation.results import Metrics
from launcher.workloads.models import Loaded
from launcher.workloads.stage_run import StageRun, WorkloadError
from launcher.workloads.tokens.examples import Example
from launcher.workloads.tokens.labels import Labels
from launcher.workloads.training.classification import Classification


def classifier_scores(
    run: StageRun[Any],
    loaded: Loaded,
    data: HeldOut,
    labels: Labels,
    examples: Iterable[tuple[Entry, Example]],
    prefix: str,
) -> Metrics:
    task, sums = Classification(labels, loaded.tokenizer.pad_token_id), list[torch.Tensor]()
    # A causal classifier reads its result at the last token that is no pad token.
    size = data.settings.batch_size if loaded.model.config.pad_token_id == task.pad else 1
    with torch.no_grad(), atomic_file(run.output_dir / f"{prefix}predictions.jsonl", parents=True) as file:
        for found in batches(examples, size):
            batch = {
                name: one.to(loaded.model.device) for name, one in task([one for _, one in found]).items()
            }
            logits = task.logits(loaded.model, batch)
            sums = [sum(sums, task.sums(logits, batch))]
            for (entry, example), given in zip(found, task.targets(logits), strict=True):
                reference, prediction = map(task.labels.shown, (example["target"], given))
                line = {"prompt": entry.record["text"], "reference": reference, "prediction": prediction}
                line |= {name: entry.record[name] for name in ("text_pair",) if name in entry.record}
                file.write(json.dumps(line, ensure_ascii=False).encode() + b"\n")
    if not sums:
        raise WorkloadError(f"{data.location} has no text with one of the model's labels. Name other data.")
    return {**task.scores(sums[0]), "texts": int(sums[0][0])}
