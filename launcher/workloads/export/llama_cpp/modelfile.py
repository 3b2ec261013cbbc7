"""Writes Ollama's Modelfile for a GGUF file.

Before release 0.30 Ollama cannot run the Jinja template in the file, and every release takes a Go template of its
own in its place if one looks alike. So the Modelfile has a Go template, derived from what the Jinja one prints.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jinja2

from launcher.agent.records import warn
from launcher.workloads.export import prompting
from launcher.workloads.export.llama_cpp.vocabulary import stop_tokens
from launcher.workloads.models import Loaded

_SAMPLING = {"temperature": 1.0, "top_p": 1.0, "top_k": 50, "min_p": 0.0}
"""These are transformers' defaults, which differ from Ollama's."""


@dataclass(frozen=True)
class _Layout:
    """Holds the text that a chat template puts around the messages."""

    start: str
    """This comes before the first question of a chat with no system message."""
    before_system: str
    after_system: str
    before_answer: str
    after_answer: str
    prompt: str
    """This follows the last question."""


def compose(loaded: Loaded, file_name: str) -> str:
    tokenizer = loaded.tokenizer
    system, takes_chats = prompting.system_prompt(tokenizer), prompting.takes_chats(tokenizer)
    layout = _layout_of(tokenizer) if takes_chats else None
    lines = [f"FROM ./{file_name}"]
    quoted_system = _quoted(system) if system else None
    if layout:
        # A Go string can hold any text, so a prompt that SYSTEM cannot hold becomes the template's default.
        lines.append(f'TEMPLATE """{_go_template(layout, None if quoted_system else system)}"""')
    elif takes_chats:
        warn("the chat template has no Go equivalent here, so Ollama needs release 0.30 or newer to run it")
        lines.append("# Ollama 0.30 and newer run the chat template in the GGUF file.")
    else:
        lines.append('TEMPLATE """{{ if .System }}{{ .System }}\n\n{{ end }}{{ .Prompt }}"""')
    if quoted_system:
        lines.append(f"SYSTEM {quoted_system}")
    elif system and not layout:
        warn("a Modelfile cannot hold the characters of this system prompt, so send it with each chat")
    stops = (_quoted(tokenizer.decode([token])) for token in stop_tokens(loaded))
    lines += [f"PARAMETER stop {stop}" for stop in stops if stop]
    lines += [f"PARAMETER {name} {value}" for name, value in _sampling(loaded.model.generation_config)]
    return "\n".join(lines) + "\n"


def _sampling(config: Any) -> Iterator[tuple[str, float]]:
    yield "repeat_penalty", config.repetition_penalty or 1.0
    if not config.do_sample:
        yield "temperature", 0
        return
    for name, usual in _SAMPLING.items():
        yield name, usual if getattr(config, name) is None else getattr(config, name)


def _quoted(text: str) -> str | None:
    """Returns the text as a Modelfile's value, or None if Ollama would not read it back as it is.

    There are no escapes: three quotes at a line's end close the value, and unprintable characters are dropped.
    """
    is_plain = re.sub(r"[\n\t]", "", text).isprintable() and '"""' not in text
    return f'"""{text}"""' if text and is_plain else None


def _around(tokenizer: Any, *roles: str) -> list[str] | None:
    """Returns the text before, between and after messages of these roles, if the template shows each in turn."""
    chat = [{"role": role, "content": f"Message{number}Text"} for number, role in enumerate(roles)]
    try:
        text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    except (jinja2.TemplateError, TypeError, ValueError):  # It may refuse a role, or insist on tools.
        return None
    if prompting.adds_bos(tokenizer):
        # Ollama adds this token itself.
        text = text.removeprefix(tokenizer.bos_token)
    parts = re.split(r"(Message\d+Text)", text)
    return parts[::2] if parts[1::2] == [message["content"] for message in chat] else None


def _layout_of(tokenizer: Any) -> _Layout | None:
    """Learns the layout from two short chats, and returns it only if it also predicts others."""
    turn = ("user", "assistant")
    plain, instructed = _around(tokenizer, *turn, "user"), _around(tokenizer, "system", "user")
    if not (plain and instructed):
        return None
    start, *between, prompt = plain
    for opening, roles in (([start], ()), (instructed[:2], ("system",))):
        for turns in range(4):
            if _around(tokenizer, *roles, *turn * turns, "user") != [*opening, *between * turns, prompt]:
                return None
    return _Layout(start, instructed[0], instructed[1], between[0], between[1], prompt)


def _go_template(layout: _Layout, default_system: str | None) -> str:
    start = layout.before_system + default_system + layout.after_system if default_system else layout.start
    return "\n".join(
        [
            "{{- if .System }}"
            + f"{_go_text(layout.before_system)}{{{{ .System }}}}{_go_text(layout.after_system)}",
            "{{- else }}" + _go_text(start) + "{{ end }}",
            '{{- $last := "" }}',
            '{{- range .Messages }}{{ if ne .Role "system" }}',
            '{{- if eq .Role "assistant" }}' + _go_text(layout.before_answer),
            "{{- else if $last }}" + _go_text(layout.after_answer) + "{{ end }}",
            "{{- .Content }}{{ $last = .Role }}",
            "{{- end }}{{ end }}",
            '{{- if ne $last "assistant" }}' + _go_text(layout.prompt) + "{{ end }}",
        ]
    )


def _go_text(text: str) -> str:
    """Returns an action that prints the text, so that none of it is read as Go or as the Modelfile's syntax."""

    def escaped(character: str) -> str:
        if character.isprintable() and character not in '"\\':
            return character
        return {"\n": r"\n", '"': r"\"", "\\": r"\\"}.get(character, f"\\U{ord(character):08x}")

    return '{{ "' + "".join(map(escaped, text)) + '" }}' if text else ""
