"""Implements the reward `number`: finds the number that a text ends on, and compares two of them.

math-verify reads and compares LaTeX. Plain numbers are read here, exactly: it takes `1e-05` for 1, rounds to six
decimals, misses a number in brackets or beside Chinese, and would reward the question `3+4` as the answer 7.
"""

import re
import threading
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
from typing import Any

_UNSIGNED = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)(?:[eE][-+]?\d{1,3}(?!\d))?"
# A minus counts only where it cannot be a subtraction or a range.
_MINUS = r"(?:(?<![0-9A-Za-z_)])-)?"
_PLAIN = re.compile(rf"(?P<above>{_MINUS}{_UNSIGNED})(?: ?/ ?(?P<below>{_UNSIGNED}))?")
_GROUP = r"\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*\}"
_BOXED = re.compile(rf"\\boxed\s*({_GROUP})")
_SYMBOL = rf"\\[dt]?frac(?:{_GROUP}|\d){{2}}|\\sqrt(?:\[\d+\])?(?:{_GROUP}|\d)|\\pi\b"
_POWER = rf"(?:{_UNSIGNED} ?\\(?:times|cdot) ?)?\d+\^(?:{_GROUP}|-?\d+)"
_LATEX = rf"{_MINUS}(?:(?:{_UNSIGNED})?(?:{_SYMBOL})+(?:/\d+)?|{_POWER})"
_NUMBER = re.compile(rf"(?P<latex>{_LATEX})|{_PLAIN.pattern}")
_SECONDS = 5
"""The first parse builds the grammar, which takes seconds on a busy node. A right answer must not time out."""


def same_number(completion: str, answer: str) -> float:
    given, expected = final_number(completion), final_number(answer)
    if given is None or expected is None:
        return 0.0
    if isinstance(given, Fraction) and isinstance(expected, Fraction):
        return float(given == expected)
    from math_verify import verify
    from sympy import sympify

    return float(verify(sympify(expected), sympify(given), float_rounding=12, timeout_seconds=_time_limit()))


def final_number(text: str) -> Any | None:
    """Returns what the last `\\boxed{}` holds, else the last number: a Fraction, or a SymPy expression for LaTeX."""
    text = text.replace("\N{MINUS SIGN}", "-").replace("{,}", ",").replace(",\\!", ",")
    if boxes := _BOXED.findall(text):
        text = boxes[-1][1:-1].strip()
        if not _PLAIN.fullmatch(text) and (value := _from_latex(text)) is not None:
            return value
    if not (found := list(_NUMBER.finditer(text))):
        return None
    last = found[-1]
    if last["latex"]:
        return _from_latex(last["latex"])
    above, below = (
        Fraction(Decimal(part.replace(",", ""))) for part in (last["above"], last["below"] or "1")
    )
    return above / below if below else None


@lru_cache(maxsize=4096)
def _from_latex(latex: str) -> Any | None:
    """Parses LaTeX. The result is cached, since a reference is read again for each completion of its group."""
    from math_verify import LatexExtractionConfig, parse

    boxed = rf"\boxed{{{latex}}}"
    found = parse(boxed, [LatexExtractionConfig()], "no_fallback", parsing_timeout=_time_limit())
    return found[0] if found else None


def _time_limit() -> int | None:
    """Returns math-verify's time limit, for the likes of `9^{9^{9^9}}`. Its SIGALRM needs the main thread."""
    return _SECONDS if threading.current_thread() is threading.main_thread() else None
