"""Every chat template that TRL ships, with every kind of conversation: which words are learned, and which seen."""

import json
import re

import pytest

from launcher.workloads.data.account import Account, Entry
from launcher.workloads.data.shapes import as_example
from launcher.workloads.models import Kind
from launcher.workloads.tokens.examples import IGNORED, Encoder
from launcher.workloads.tokens.prompting import Prompting
from tests.support.templates import FOLDER, NAMES, byte_tokenizer


def says(role, content, **more):
    return {"role": role, "content": content, **more}


def parts(turn):
    return {**turn, "content": [{"type": "text", "text": turn["content"]}]}


def call(city, as_text=False):
    arguments = json.dumps({"city": city}) if as_text else {"city": city}
    return {"type": "function", "function": {"name": "weather", "arguments": arguments}}


CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "a town"}}}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "SeenSchema", "parameters": CITY}}
]
ASK, ASK_AGAIN = says("user", "SeenOne"), says("user", "SeenTwo")
PLAIN = [ASK, says("assistant", "LearnOne"), ASK_AGAIN, says("assistant", "LearnTwo")]
EMPTY_THOUGHT = "<|channel>thought\n<channel|>"
"""The larger Gemma 4 models answer after this, which their templates write only into a prompt."""
AFTER_CALL = [says("tool", "SeenResult"), says("assistant", "LearnOne")]
CONVERSATIONS = {
    "one answer": PLAIN[:2],
    "two answers": PLAIN,
    "parts": list(map(parts, PLAIN)),
    "system": [says("system", "SeenSystem"), *PLAIN],
    "not to be learned": [ASK, says("assistant", "SeenAnswer", weight=0), *PLAIN[2:]],
    "inline reasoning": [
        *(ASK, says("assistant", "<think>\nLearnWhy\n</think>\n\nLearnOne")),
        *(ASK_AGAIN, says("assistant", "<think>\nLearnHow\n</think>\n\nLearnTwo")),
    ],
    "reasoning as a field": [
        *(ASK, says("assistant", "LearnOne", reasoning_content="LearnWhy")),
        *(ASK_AGAIN, says("assistant", "LearnTwo", thinking="LearnHow")),
    ],
    "call": [ASK, says("assistant", None, tool_calls=[call("LearnCity")]), *AFTER_CALL, *PLAIN[2:]],
    "call as text": [ASK, says("assistant", "", tool_calls=[call("LearnCity", as_text=True)]), *AFTER_CALL],
    "call with reasoning": [
        *(ASK, says("assistant", None, reasoning="LearnWhy", tool_calls=[call("LearnCity")])),
        *AFTER_CALL,
    ],
    "call in parallel": [
        *(ASK, says("assistant", None, tool_calls=[call("LearnCity"), call("LearnTown")])),
        *(says("tool", "SeenOther"), *AFTER_CALL),
    ],
}


def record_of(kind):
    return {"messages": CONVERSATIONS[kind], **({"tools": TOOLS} if kind.startswith("call") else {})}


def words(value, start):
    return sorted(re.findall(rf"{start}[A-Z][a-z]+", value if isinstance(value, str) else json.dumps(value)))


def encoded(tokenizer, record):
    account, entry = Account(), Entry(as_example(record), "train", "chats.jsonl", 1)
    found = Encoder(Prompting.of(tokenizer), Kind.CAUSAL, 10**5).accounted([entry], account)
    return [example for _, example in found], [reason for _, reason in account.reasons]


def answers_in(tokenizer, example):
    """Returns each run of trained tokens as text, with the text before it."""
    ids, runs = (
        example["input_ids"],
        re.finditer("y+", "".join("ny"[one != IGNORED] for one in example["labels"])),
    )
    return [
        (tokenizer.decode(ids[: run.start()]), tokenizer.decode(ids[run.start() : run.end()])) for run in runs
    ]


def rendered(tokenizer, messages, **options):
    """Renders with transformers alone, in whichever form of content the template shows."""
    for form in (messages, list(map(parts, messages))):
        try:
            text = tokenizer.apply_chat_template(form, tokenize=False, **options)
        except Exception:
            continue
        if "SeenOne" in text:
            return text
    return ""


def can_write(tokenizer, kind):
    """Asks the template itself whether the part that is special to this kind shows in what it writes."""
    if kind == "system":
        return "SeenSystem" in rendered(tokenizer, CONVERSATIONS[kind][:2], add_generation_prompt=True)
    if not kind.startswith("call"):
        return True
    cities = ["LearnCity", "LearnTown"] if kind == "call in parallel" else ["LearnCity"]
    for as_text in (False, True):
        calls = [{**call(city, as_text), "id": f"abcdefgh{n}"} for n, city in enumerate(cities)]
        results = [says("tool", "SeenResult", name="weather", tool_call_id=one["id"]) for one in calls]
        text = rendered(tokenizer, [ASK, says("assistant", "", tool_calls=calls), *results], tools=TOOLS)
        if all(word in text for word in (*cities, "SeenSchema", "SeenResult")):
            return True
    return False


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow
def test_answers_are_learned_once_and_all_else_is_only_seen(name):
    tokenizer = byte_tokenizer(name)
    for kind in CONVERSATIONS:
        record = record_of(kind)
        examples, reasons = encoded(tokenizer, record)
        if not can_write(tokenizer, kind):
            assert not examples and "the chat template" in reasons[0], kind
            continue
        answers = [answer for example in examples for answer in answers_in(tokenizer, example)]
        trained, seen = (" ".join(answer[side] for answer in answers) for side in (1, 0))
        assert reasons == [], kind
        assert words(trained, "Learn") == words(record, "Learn"), kind
        assert words(trained, "Seen") == [], kind
        assert set(words(seen, "Seen")) == set(words(record, "Seen")), kind
        for before, answer in answers:
            assert "SeenOne" in before and ("SeenSchema" in before) == ("tools" in record), kind
            assert "weather" in answer or "LearnCity" not in answer, kind
            assert answer.endswith(tuple(tokenizer.get_added_vocab())), f"{kind}: no stop token"


@pytest.mark.parametrize("name", NAMES)
def test_a_plain_chat_has_the_tokens_of_apply_chat_template(name):
    tokenizer = byte_tokenizer(name)
    for messages in (PLAIN[:2], PLAIN):
        text, (*_, example) = rendered(tokenizer, messages), encoded(tokenizer, {"messages": messages})[0]
        if rendered(tokenizer, messages[:-1], add_generation_prompt=True).endswith(EMPTY_THOUGHT):
            text = f"model\n{EMPTY_THOUGHT}".join(text.rsplit("model\n", 1))
        theirs = tokenizer(text, add_special_tokens=False)["input_ids"]
        # GLM's template leaves the last answer open, and its model stops by opening the user's turn.
        stop = (
            [tokenizer.convert_tokens_to_ids("<|user|>")] if text.endswith(("LearnOne", "LearnTwo")) else []
        )
        assert example["input_ids"] == theirs + stop


@pytest.mark.parametrize("name", NAMES)
def test_each_answer_follows_the_prompt_that_the_model_would_be_given(name):
    tokenizer = byte_tokenizer(name)
    examples, _ = encoded(tokenizer, {"messages": PLAIN})
    answers = [answer for example in examples for answer in answers_in(tokenizer, example)]
    for end, (before, answer) in zip((1, 3), answers, strict=True):
        assert rendered(tokenizer, PLAIN[:end], add_generation_prompt=True).startswith(before)
        assert rendered(tokenizer, PLAIN[: end + 1]).startswith(
            before.removesuffix(EMPTY_THOUGHT) + answer.removesuffix("<|user|>")
        )


@pytest.mark.parametrize(
    ("name", "kind", "expected"),
    [
        ("qwen2_5", "two answers", [["LearnOne<|im_end|>", "LearnTwo<|im_end|>"]]),
        ("phi3", "two answers", [["LearnOne<|end|>", "LearnTwo<|end|>"]]),
        ("gemma3", "two answers", [["LearnOne<end_of_turn>", "LearnTwo<end_of_turn>"]]),
        ("gemma4_v10", "two answers", [["LearnOne<turn|>"], ["LearnTwo<turn|>"]]),
        *(
            (
                name,
                kind,
                [
                    [f"<|channel>thought\nLearn{a}\n<channel|>Learn{b}<turn|>"]
                    for a, b in (("Why", "One"), ("How", "Two"))
                ],
            )
            for name in ("gemma4", "gemma4_v6", "gemma4_v10")
            for kind in ("inline reasoning", "reasoning as a field")
        ),
        ("qwen3_5_nothink", "one answer", [["LearnOne<|im_end|>"]]),
        ("nemotron_3_nano", "one answer", [["</think>LearnOne<|im_end|>"]]),
        ("glm4moe", "one answer", [["\n<think></think>\nLearnOne<|user|>"]]),
        ("deepseekv3_v6", "one answer", [["LearnOne<｜end▁of▁sentence｜>"]]),
        ("phi4", "one answer", [["LearnOne<|im_end|>"]]),
        ("llama3_1_v2", "one answer", [["LearnOne<|eot_id|>"]]),
        ("cohere2", "one answer", [["LearnOne<|END_RESPONSE|><|END_OF_TURN_TOKEN|>"]]),
        (
            "gptoss",
            "two answers",
            [[f"<|channel|>final<|message|>Learn{n}<|return|>"] for n in ("One", "Two")],
        ),
        (
            "deepseek_r1_distill",
            "inline reasoning",
            [
                [f"Learn{a}\n</think>\n\nLearn{b}<｜end▁of▁sentence｜>"]
                for a, b in (("Why", "One"), ("How", "Two"))
            ],
        ),
        (
            "qwen2_5",
            "call as text",
            [
                [
                    '<tool_call>\n{"name": "weather", "arguments": {"city": "LearnCity"}}\n</tool_call><|im_end|>',
                    "LearnOne<|im_end|>",
                ]
            ],
        ),
    ],
)
def test_known_answers(name, kind, expected):
    tokenizer = byte_tokenizer(name)
    examples, _ = encoded(tokenizer, record_of(kind))
    assert [[answer for _, answer in answers_in(tokenizer, example)] for example in examples] == expected


def test_the_package_still_has_its_templates():
    assert len(NAMES) > 100, FOLDER
