"""Makes offline data from the language reference that Python ships (by the Python Software Foundation)."""

import itertools
import random
import re
from collections.abc import Callable, Iterator
from typing import Any

PREFIX = "builtin:"

Record = dict[str, Any]

_DOCUMENT_CHARACTERS = 1500
_PROMPT_WORDS = 6
_COMPLETION_WORDS = 18
_ANSWER_WORDS = 8

PREFERRED_WORDS = re.compile(r"\b(object|class|method|function)")
"""In a preference pair, the chosen answer has one of these words. Training never sees this rule."""


def _paragraphs() -> Iterator[tuple[str, str]]:
    """Yields each paragraph once, with its topic. Topics share sections, which would leak held-out text."""
    from pydoc_data.topics import topics

    seen = set()
    for topic, text in sorted(topics.items()):
        for paragraph in re.split(r"\n\s*\n", text):
            words = " ".join(paragraph.split())
            if words and words not in seen:
                seen.add(words)
                yield topic, paragraph.strip("\n")


def _documents() -> Iterator[Record]:
    current, parts = "", list[str]()
    for topic, paragraph in _paragraphs():
        if parts and (topic != current or sum(map(len, parts)) > _DOCUMENT_CHARACTERS):
            yield {"text": "\n\n".join(parts)}
            parts = []
        current = topic
        parts.append(paragraph)
    yield {"text": "\n\n".join(parts)}


def _completions() -> Iterator[Record]:
    for _, paragraph in _paragraphs():
        words = paragraph.split()[: _PROMPT_WORDS + _COMPLETION_WORDS]
        is_prose = sum(word.isalpha() for word in words) > 0.7 * len(words)
        if is_prose and len(words) >= 2 * _PROMPT_WORDS:
            yield {
                "prompt": " ".join(words[:_PROMPT_WORDS]),
                "completion": " " + " ".join(words[_PROMPT_WORDS:]),
            }


def _chats() -> Iterator[Record]:
    for pair in _completions():
        yield {
            "messages": [
                {"role": "user", "content": f"Continue: {pair['prompt']}"},
                {"role": "assistant", "content": pair["completion"].strip()},
            ]
        }


def _labels() -> Iterator[Record]:
    for pair in _completions():
        text = pair["prompt"] + pair["completion"]
        yield {"text": text, "label": "about objects" if PREFERRED_WORDS.search(text) else "other"}


def _prompts() -> Iterator[Record]:
    return ({"prompt": pair["prompt"]} for pair in _completions())


def _preferences() -> Iterator[Record]:
    """Yields pairs in which the snippet with a preferred word is chosen. No snippet is in two pairs."""
    words = " ".join(paragraph for _, paragraph in _paragraphs()).split()
    starts = range(0, len(words), _ANSWER_WORDS)
    snippets = list(dict.fromkeys(" " + " ".join(words[at : at + _ANSWER_WORDS]) for at in starts))
    random.Random(0).shuffle(snippets)
    good = filter(PREFERRED_WORDS.search, snippets)
    bad = itertools.filterfalse(PREFERRED_WORDS.search, snippets)
    for prompt, chosen, rejected in zip(itertools.cycle(_prompts()), good, bad):
        yield {**prompt, "chosen": chosen, "rejected": rejected}


BUILTINS: dict[str, Callable[[], Iterator[Record]]] = {
    "python_reference": _documents,
    "python_reference_completions": _completions,
    "python_reference_chat": _chats,
    "python_reference_labels": _labels,
    "python_reference_prompts": _prompts,
    "python_reference_preferences": _preferences,
}
