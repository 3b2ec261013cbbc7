"""The tokens of prompts and whole dialogues, as plain text or as chats."""

from typing import Any

from launcher.workloads.data.shapes import Dialogue
from launcher.workloads.models import encode
from launcher.workloads.training.examples import render_chat


def prompt_ids(tokenizer: Any, prompt: Dialogue) -> list[int]:
    text = prompt if isinstance(prompt, str) else render_chat(tokenizer, prompt, add_generation_prompt=True)
    return encode(tokenizer, [text])[0]


def finished_ids(tokenizer: Any, dialogue: Dialogue) -> list[int]:
    """Plain text gets the end token. A chat ends as its template says."""
    if isinstance(dialogue, list):
        return encode(tokenizer, [render_chat(tokenizer, dialogue)])[0]
    ids, end = encode(tokenizer, [dialogue])[0], tokenizer.eos_token_id
    return ids if end is None or ids[-1:] == [end] else [*ids, end]
