"""Reads how a model is to be prompted from its tokenizer, for the formats and the card that must say so."""

import json
from contextlib import suppress
from typing import Any

from launcher.workloads import models
from launcher.workloads.tokens.prompting import PLAIN, Prompting
from launcher.workloads.tokens.template import ASKING, Chat, Template, UnwritableError


def system_prompt(tokenizer: Any) -> str | None:
    """Returns the system prompt that the model was tuned with."""
    prompt = tokenizer.init_kwargs.get("system_prompt")
    return prompt if isinstance(prompt, str) and prompt else None


def takes_chats(tokenizer: Any) -> bool:
    """Returns whether the model is spoken to through its template. One that was tuned on plain prompts is not."""
    return Prompting.of(tokenizer).prompt_format != PLAIN


def adds_bos(tokenizer: Any) -> bool:
    """Returns whether every prompt starts with the beginning-of-text token. In a chat, the template decides."""
    if takes_chats(tokenizer) and models.expects_bos(tokenizer):
        with suppress(UnwritableError):
            return Template(tokenizer).render(Chat([ASKING]), as_prompt=True).startswith(tokenizer.bos_token)
    return models.expects_bos(tokenizer)


def default_to_system_prompt(tokenizer: Any) -> None:
    """Has the template give a chat with no system turn the one of training, as servers send such chats."""
    if not (
        (system := system_prompt(tokenizer))
        and takes_chats(tokenizer)
        and isinstance(tokenizer.chat_template, str)
    ):
        return
    turn = {"role": "system", "content": system}
    changed = (
        "{%- if messages and messages[0]['role'] != 'system' %}"
        f"{{%- set messages = [{json.dumps(turn, ensure_ascii=False)}] + messages %}}{{%- endif %}}"
    ) + tokenizer.chat_template
    with suppress(UnwritableError):
        wanted = Template(tokenizer).render(Chat([turn, ASKING]), as_prompt=True)
        now, then = (
            Template(tokenizer, text).render(Chat([ASKING]), as_prompt=True) for text in (None, changed)
        )
        if now != wanted == then:
            tokenizer.chat_template = changed
