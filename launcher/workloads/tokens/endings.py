"""Finds how a chat template ends an answer, and so the tokens at which a model must stop."""

import re
from contextlib import suppress
from dataclasses import dataclass

from launcher.workloads.tokens.template import (
    ANSWER,
    ANSWERING,
    ASKING,
    CALLING,
    QUESTION,
    TOOLS,
    Chat,
    Template,
    UnwritableError,
    shared_length,
)


@dataclass(frozen=True)
class Ending:
    stop: str | None = None
    """The model ends its turn with this token."""
    trailing: str = ""
    """The template writes this after the stop token."""
    is_unwritten: bool = False
    """The template does not close the last answer, so the stop token has to be added."""


@dataclass(frozen=True)
class Endings:
    after_text: Ending
    after_calls: Ending

    @classmethod
    def of(cls, template: Template) -> "Endings":
        after_text = Ending()
        with suppress(UnwritableError):
            after_text = _after_text(template)
            return cls(after_text, _after_calls(template, after_text))
        return cls(after_text, after_text)

    @property
    def stops(self) -> list[str]:
        return list(dict.fromkeys(filter(None, (self.after_text.stop, self.after_calls.stop))))


def closing_of(template: Template) -> str:
    """Returns what the template writes after the text of the last answer."""
    return template.render(Chat([ASKING, ANSWERING])).rpartition(ANSWER)[2]


def _after_text(template: Template) -> Ending:
    closing, end = closing_of(template), template.tokenizer.eos_token
    going_on = template.render(Chat([ASKING, ANSWERING, ASKING]))
    between = going_on.rpartition(ANSWER)[2].partition(QUESTION)[0]
    if not (found := _tokens_in(template, closing)):
        if closing.rstrip().endswith((">", "]")):
            return Ending(trailing=closing[len(closing.rstrip()) :])  # The tokenizer spells this tag out.
        # Such a model stops by opening the next turn, if that is a token.
        opener = next((match[0] for match in _tokens_in(template, between) if not match.start()), None)
        return Ending(end if closing else opener or end, is_unwritten=bool(end or opener))
    # What closes every turn is the stop. What closes only the last one, such as Phi-3's end of text, follows it.
    shared = [match for match in found if match.end() <= shared_length(closing, between)]
    always_opens_an_answer = template.render(Chat([ASKING]), as_prompt=True).endswith(QUESTION + closing)
    stop = found[0] if always_opens_an_answer else (shared or found)[-1]
    return Ending(stop[0], closing[stop.end() :])


def _after_calls(template: Template, after_text: Ending) -> Ending:
    called = template.render(Chat([ASKING, CALLING], TOOLS))
    if after_text.is_unwritten:
        going_on = template.render(Chat([ASKING, CALLING, {"role": "tool", "content": ANSWER}], TOOLS))
        following = _tokens_in(template, going_on[len(called) :]) if going_on.startswith(called) else []
        return (
            Ending(following[0][0], is_unwritten=True)
            if following and not following[0].start()
            else after_text
        )
    if after_text.stop and called.endswith(after_text.stop + after_text.trailing):
        return after_text
    last = [match[0] for match in _tokens_in(template, called) if match.end() == len(called.rstrip())]
    return Ending(last[0] if last else None, called[len(called.rstrip()) :])


def _tokens_in(template: Template, text: str) -> list[re.Match[str]]:
    """Finds the tokenizer's added tokens in the text."""
    tokens = [token for token in template.tokenizer.get_added_vocab() if token.strip() and token in text]
    longest_first = sorted(tokens, key=len, reverse=True)
    return list(re.finditer("|".join(map(re.escape, longest_first)), text)) if tokens else []
