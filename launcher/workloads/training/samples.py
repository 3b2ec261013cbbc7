"""Keeps a few of the model's answers in the stage's samples.jsonl, for the report."""

import json
from collections.abc import Iterable, Mapping
from itertools import islice, takewhile
from typing import Any

from launcher.agent.records import SAMPLES_FILE, warn
from launcher.workloads import models
from launcher.workloads.generation import generate, text_of
from launcher.workloads.tokens.examples import IGNORED, Example
from launcher.workloads.training.session import Session

AT_A_STEP = 4
_STEPS = 10
_MOST_CHARACTERS = 2000
_MOST_TOKENS = 96


def is_due(step: int, total_steps: int) -> bool:
    return step in (1, total_steps) or step % -(-total_steps // _STEPS) == 0


def write(session: Session, step: int, samples: Iterable[Mapping[str, Any]]) -> None:
    """Adds lines with `prompt` and `answer`, and any of `reference`, `reward` and `stopped`."""
    if session.world.rank:
        return
    session.run.require_newest_attempt()
    with (session.run.folder / SAMPLES_FILE).open("a", encoding="utf-8") as file:
        for sample in islice(samples, AT_A_STEP):
            short = {
                "prompt": sample["prompt"][-_MOST_CHARACTERS:],
                "answer": sample["answer"][:_MOST_CHARACTERS],
            }
            file.write(json.dumps({"step": step, "attempt": session.run.attempt, **sample, **short}) + "\n")


def answer_held_out(
    session: Session, step: int, model: Any, tokenizer: Any, examples: Iterable[Example]
) -> None:
    """Has a causal model that this process holds whole answer the first prompts of these examples."""
    samples, ends = (
        [],
        models.end_token_ids(model, tokenizer) if hasattr(model, "generation_config") else set(),
    )
    for example in (example for example in examples if example.get("labels", [0, 0])[1] == IGNORED):
        prompt = example["input_ids"][: len(list(takewhile(IGNORED.__eq__, example["labels"])))]
        reference = list(takewhile(IGNORED.__ne__, example["labels"][len(prompt) :]))
        room = min(_MOST_TOKENS, len(reference) + len(reference) // 2)
        try:
            with session.strategy.autocast():
                (answer,) = generate(model, [prompt], ends, in_step=False, max_new_tokens=room)
        except Exception as error:  # Training is done, and must not be lost for the sake of an illustration.
            warn(f"the report will have no sample answers, since generating failed: {error}")
            return
        session.run.heartbeat()
        shown, meant = (text_of(tokenizer, prompt, ids, ends) for ids in (answer.ids, reference))
        asked = tokenizer.decode(prompt, skip_special_tokens=True)
        samples.append({"prompt": asked, "answer": shown, "reference": meant, "stopped": answer.stopped})
    if samples:
        write(session, step, samples)
