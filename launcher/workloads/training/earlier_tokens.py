"""Resumes a run whose checkpoint has no digest of its tokens. The release that began it tokenized otherwise."""

import json
from pathlib import Path

from launcher.workloads import models
from launcher.workloads.data.records import Record
from launcher.workloads.data.shapes import CONTEXT, flaw_of
from launcher.workloads.tokens.prompting import CHAT, PLAIN, Prompting
from launcher.workloads.tokens.template import ANSWERING, ASKING, QUESTION, Chat, UnwritableError
from launcher.workloads.training.example_file import ExampleFile

_EXAMPLES_LOOKED_AT = 64


def stored_folder(stage: Path, width: int) -> Path | None:
    """Returns the newest folder of tokens that such a release left whole in the stage, if they fit the width."""
    notes = [*stage.glob("tokens/*/train.json"), *stage.glob("tokens/*/notes.json")]
    earlier = [file for file in notes if "tokens" not in json.loads(file.read_bytes())]
    if not earlier:
        return None
    folder = max(earlier, key=lambda file: file.stat().st_mtime).parent
    train = folder / "train.arrow"
    return folder if train.exists() and 0 < ExampleFile(train).longest <= width else None


def formats_in(examples: ExampleFile, prompting: Prompting) -> set[str]:
    """Tells from stored examples whether their prompts were plain or went through the template."""
    first = (examples[index] for index in range(min(len(examples), _EXAMPLES_LOOKED_AT)))
    texts = [prompting.tokenizer.decode(example["input_ids"]) for example in first if "labels" in example]
    if not texts:
        return set()
    template = prompting.turns.template
    after_question = template.render(Chat([ASKING, ANSWERING])).partition(QUESTION)[2]
    opening = "".join(after_question.partition(ANSWERING["content"])[0].split())[:10]
    return {CHAT if opening in "".join(text.split()) else PLAIN for text in texts}


def would_differ(record: Record, shape: str, prompting: Prompting) -> bool:
    """Says whether the record's tokens would be other than those of that release.

    It joined prompts and completions as they stood, and gave the template a chat's turns and nothing else.
    """
    if "text" in record and shape == "example":
        return False
    if any(record.get(key) for key in CONTEXT):
        return True
    names = {"example": ("messages",), "pair": ("chosen", "rejected"), "prompt": ("prompt",)}[shape]
    dialogues = [record.get(name) for name in names]
    if not all(isinstance(dialogue, list) for dialogue in dialogues):
        return prompting.prompt_format != PLAIN and record["prompt"] is not None
    if flaw_of(record, shape):
        return False
    try:
        return any(_chat_differs(Chat(turns or []), shape, prompting) for turns in dialogues)
    except UnwritableError:
        return True


def _chat_differs(chat: Chat, shape: str, prompting: Prompting) -> bool:
    if any(turn.keys() & {"weight", "tool_calls", "reasoning_content"} for turn in chat.messages):
        return True
    tokenizer, is_prompt = prompting.tokenizer, shape == "prompt"
    text = tokenizer.apply_chat_template(
        chat.messages,
        chat_template=prompting.turns.template.text,
        tokenize=False,
        add_generation_prompt=is_prompt,
    )
    if shape == "example":
        now = [prompting.ids(passage.text) for passage in prompting.turns.passages(chat)]
    else:
        now = [prompting.prompt_ids(chat) if is_prompt else prompting.finished_ids(chat)]
    return now != models.encode(tokenizer, [text])
