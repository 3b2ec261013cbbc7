"""Scores completions by the rules that verl picks from a record's `data_source`, for a recipe with no function.

The rules compare spellings, and not values, as verl's do. The reward `number` is the one that compares values.
"""

import re
import string
from collections.abc import Callable
from typing import Any

from launcher.workloads.data.cells import unpacked
from launcher.workloads.stage_run import WorkloadError

Rule = Callable[[str, Any], float]

_TAIL = 300
"""The rules for GSM8K and DAPO read only this many characters at the end."""
_MOST_TAGS = 10

_MATH_SPELLINGS = {
    **dict.fromkeys(("\n", r"\!"), ""),
    "\\\\": "\\",
    "tfrac": "frac",
    "dfrac": "frac",
    **dict.fromkeys((r"\left", r"\right", r"^{\circ}", r"^\circ", r"\$"), ""),
}
_MINERVA_WORDS = (
    r"square ways integers dollars mph inches hours km units \ldots sue points feet minutes digits cents degrees "
    "cm gm pounds meters meals edges students childrentickets multiples"
)
_MINERVA_SPELLINGS = {
    "an ": "",
    "a ": "",
    ".$": "$",
    r"\$": "",
    "\\ ": "",
    " ": "",
    "mbox": "text",
    r",\text{and}": ",",
    r"\text{and}": ",",
    r"\text{m}": r"\text{}",
    **dict.fromkeys(_MINERVA_WORDS.split(), ""),
    **dict.fromkeys((r"\text{s}", r"\text{.}", "\\text{\ns}", r"\text{}^2", r"\text{}^3", "\\text{\n}"), ""),
    **dict.fromkeys(
        (r"\text{}", r"\mathrm{th}", r"^\circ", r"^{\circ}", r"\;", r",\!", "{,}", '"', r"\dots"), ""
    ),
}
_MINERVA_PATTERNS = {
    r".*?(\$.*?\$).*": r"\1",
    **{rf"\\{command}\{{(.*?)\}}": r"\1" for command in ("text", "textbf", "overline")},
    r"\\boxed\{(.*)\}": r"\1",
    r"frac([^{])(.)": r"frac{\1}{\2}",
    r"sqrt([^{])": r"sqrt{\1}",
    r"\$": "",
}


def gsm8k(solution_str: str, ground_truth: object) -> float:
    """Returns 1 if the last number behind `#### ` near the end is spelled as the answer is, but for commas."""
    numbers = re.findall(r"#### (-?[0-9.,]+)", solution_str[-_TAIL:])
    return float(bool(numbers) and numbers[-1].replace(",", "") == str(ground_truth))


def _math(completion: str, truth: object) -> float:
    """Returns 1 if the last box holds the answer, in the MATH data set's normal spelling."""
    boxed, answer = _last_box(completion), str(truth)
    normal = boxed is not None and _math_spelling(boxed)
    return float(boxed == answer or (isinstance(normal, str) and normal == _math_spelling(answer)))


def _last_box(text: str) -> str | None:
    if r"\boxed " in text:
        return text.rpartition(r"\boxed ")[2].partition("$")[0]
    _, found, rest = text.rpartition(r"\boxed")
    depth = 0
    for brace in re.finditer("[{}]", rest) if found and rest.startswith("{") else ():
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return rest[1 : brace.start()]
    return None


def _respelled(text: str, spellings: dict[str, str]) -> str:
    for old, new in spellings.items():
        text = text.replace(old, new)
    return text


def _math_spelling(text: str) -> str | None:
    """Returns None for a text that has no normal spelling, and so equals only itself."""
    text, *units = _respelled(text, _MATH_SPELLINGS).split(r"\text{ ")
    text = re.sub(r"(^|[ {])\.", r"\g<1>0.", _respelled(text, {r"\\%": "", r"\%": ""}))
    text = re.sub(r"^[^=]{0,2}=([^=]*)$", r"\1", text)
    if len(units) > 1 or re.search(r"\\sqrt($|\\sqrt)", text):
        return None
    text = re.sub(r"\\sqrt([^{])", r"\\sqrt{\1}", text).replace(" ", "")
    start, *fractions = text.split(r"\frac")
    too_short = next((rest for rest in fractions if len(rest) < 2 and rest != "{"), None)
    if too_short == "":
        return None
    if too_short is None:
        text = r"\frac".join((start, *map(_with_braces, fractions)))
    whole = "(0|-?[1-9][0-9]*)"
    return re.sub(f"^{whole}/{whole}$", r"\\frac{\1}{\2}", "1/2" if text == "0.5" else text)


def _with_braces(arguments: str) -> str:
    """Turns the `12` behind a fraction's command into `{1}{2}`."""
    if arguments[0] == "{":
        return arguments
    below = arguments[1] if arguments[1] == "{" else f"{{{arguments[1]}}}"
    return f"{{{arguments[0]}}}{below}{arguments[2:]}"


def _dapo(completion: str, truth: object) -> float:
    """Returns 1 if the last line with `Answer:` has the answer, in Minerva's normal spelling, and else -1."""
    given = re.findall(r"(?i)answer\s*:\s*(.+)", completion[-_TAIL:])
    return 1.0 if given and _minerva_spelling(given[-1]) == _minerva_spelling(str(truth)) else -1.0


def _minerva_spelling(text: str) -> str:
    text = _respelled(text.rpartition("=")[2], _MINERVA_SPELLINGS)
    for pattern, replacement in _MINERVA_PATTERNS.items():
        text = re.sub(pattern, replacement, text)
    digits = text.replace(",", "")
    return (digits if digits.isdigit() else text).strip()


def _search(completion: str, truth: object) -> float:
    """Returns 1 if the last `<answer>` has the words of a target, or a quarter of that after too many such tags."""
    truth = unpacked(truth)
    if not isinstance(truth, dict) or "target" not in truth:
        raise WorkloadError(
            f"the rule for searchR1 needs a ground_truth with `target`, and got {truth!r:.80}."
        )
    targets = [truth["target"]] if isinstance(truth["target"], str) else truth["target"]
    given = re.findall("(?s)<answer>(.*?)</answer>", completion)
    if not given or _words(given[-1]) not in map(_words, targets):
        return 0.0
    return 0.25 if max(map(completion.count, ("<answer>", "</answer>"))) > _MOST_TAGS else 1.0


def _words(text: str) -> list[str]:
    bare = text.lower().translate(str.maketrans("", "", string.punctuation))
    return re.sub(r"\b(an?|the)\b", " ", bare).split()


_RULES: dict[str, Rule] = {
    "openai/gsm8k": gsm8k,
    "lighteval/MATH|DigitalLearningGmbH/MATH-lighteval|HuggingFaceH4/MATH-500": _math,
    "math|math_dapo|math_dapo_reasoning|aime.*": _dapo,
    "searchR1_.*": _search,
}


def rule_for(data_source: object) -> Rule:
    for pattern, rule in _RULES.items():
        if re.fullmatch(pattern, str(data_source)):
            return rule
    found = "no data_source" if data_source is None else f"the data_source {data_source!r}"
    raise WorkloadError(
        f"the recipe names no reward function, and a record has {found}. verl's rules are here only for "
        "openai/gsm8k, the MATH data sets, math_dapo, aime* and searchR1_*. Add "
        "recipes.grpo.function=FILE.py:NAME, or compare with reward_model.ground_truth by "
        "recipes.grpo.rewards=[number] or [exact_match]."
    )


def by_data_source(data_source: object, solution_str: str, ground_truth: object) -> float:
    return rule_for(data_source)(solution_str, ground_truth)
