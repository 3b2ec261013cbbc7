"""What `preview` shows of files as users have them: the words that are learned, and those that are only seen."""

import json

import pytest

from tests.support.finished_models import write_lines
from tests.support.local_verbs import marked, verb
from tests.support.templates import FOLDER, byte_tokenizer, tiny_model

TINY = "recipes=tiny/pretrain"
DATA = "recipes.model.data"
SYSTEM = "<|im_start|>system\nBe brief.<|im_end|>\n"
ASK = {"role": "user", "content": "Hi"}
YES = {"role": "assistant", "content": "Yes"}


def chat(question, answer):
    return f"{SYSTEM}<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n[{answer}<|im_end|>]\n"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Holds folders with a config and a tokenizer, and no weights."""
    folder = tmp_path_factory.mktemp("models")
    for name in ("qwen2_5", "smollm2", "llama3_2", "qwen3", None):
        (tiny_model(folder / (name or "base"), byte_tokenizer(name)) / "model.safetensors").unlink()
    return folder


@pytest.fixture
def preview(launcher, models):
    def run(data, *more, name="data.jsonl", model="qwen2_5", system="Be brief.", expect=0):
        if isinstance(data, list):
            write_lines(launcher.folder / name, data)
        elif data:
            launcher.write(name, data)
        own = [TINY, f"{DATA}.train_dir={name}"]
        own += [f"{DATA}.system_prompt='{system}'"] if system else []
        own += [
            f"recipes.model.hf_model_name_or_path={models / model}",
            "recipes.model.max_context_width=2000",
        ]
        printed = verb(launcher.folder, "preview", *own, *more, "--json", expect=expect)
        return printed if expect else json.loads(printed)

    return run


@pytest.mark.parametrize(
    ("name", "text", "more"),
    [
        ("a.csv", "question,answer\nHi,Yes\n", []),
        ("a.csv", "\ufeffID;Question;Answer;Source\r\n7;Hi;Yes;the staff handbook, page 3\r\n", []),
        ("a.csv", "q,a\nHi,Yes\n", [f"{DATA}.columns={{prompt: q, completion: a}}"]),
        ("a.csv", "question,answer,notes\nHi,Yes,ask Kim about this\n", [f"{DATA}.ignore_columns=[Notes]"]),
        ("a.txt", "prompt\tcompletion\nHi\tYes\n", [f"{DATA}.format=tsv"]),
        ("a.txt", "q\ta\nHi\tYes\n".encode("utf-16"), [f"{DATA}.columns={{prompt: q, completion: a}}"]),
        ("a.jsonl", [{"instruction": "Hi", "input": "", "output": "Yes"}], []),
        ("a.jsonl", [{"instruction": "Hi", "output": "Yes", "text": "### Task: Hi ### Response: Yes"}], []),
        ("a.csv", f'messages\n"{[ASK, YES]}"\n', []),
        ("a.csv", f'prompt,completion\n"{[ASK]}","{[YES]}"\n', []),
        (
            "a.jsonl",
            [{"messages": [{"from": "human", "content": "Hi"}, {"role": "gpt", "value": "Yes"}]}],
            [],
        ),
        ("a.jsonl", [{"prompt": [ASK], "completion": [YES]}], []),
        ("a.jsonl", [{"messages": [{**ASK, "content": [{"type": "text", "text": "Hi"}]}, YES]}], []),
        ("a.jsonl", [{"messages": [ASK, {**YES, "role": "Assistant "}]}], []),
        ("a.jsonl", [{"messages": [ASK, {**YES, "role": "bot"}], "prompt": "Hi"}], []),
        (
            "a.json",
            [{"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yes"}]}],
            [],
        ),
    ],
)
def test_each_spelling_of_a_question_and_its_answer_gives_the_same_example(preview, name, text, more):
    assert list(map(marked, preview(text, *more, name=name)["examples"])) == [chat("Hi", "Yes")]


@pytest.mark.parametrize("mapped", [[], [f"{DATA}.columns={{prompt: instruction, completion: output}}"]])
def test_alpacas_input_is_in_the_prompt(preview, mapped):
    row = {"instruction": "Name the colour.", "input": "The crate is red.", "output": "red"}
    assert marked(preview([row], *mapped)["examples"][0]) == chat(
        "Name the colour.\n\nThe crate is red.", "red"
    )


def test_without_a_template_the_two_are_joined_as_they_stand(preview):
    row = {"prompt": "2 + 2 =", "completion": " 4"}
    for found in (
        preview([row], f"{DATA}.chat_template=none", system=""),
        preview([row], model="base", system=""),
    ):
        assert marked(found["examples"][0]) == "2 + 2 =[ 4<EOS>]"


@pytest.mark.parametrize("source", ["model", "file"])
def test_a_base_model_takes_another_template_with_its_tokens(preview, models, source):
    template = models / "qwen2_5" if source == "model" else FOLDER / "qwen2_5.jinja"
    found = preview([{"messages": [ASK, YES]}], f"{DATA}.chat_template={template}", model="base")
    assert marked(found["examples"][0]) == chat("Hi", "Yes")
    assert found["totals"]["trained_tokens"] == len("Yes") + 1


def test_sharegpts_calls_and_parquets_nulls_give_the_calls_as_they_were_made(preview, launcher):
    import pyarrow as pa
    import pyarrow.parquet as parquet

    tools = [{"name": name, "description": "Finds."} for name in ("town", "sum")]
    calls = [{"name": "town", "arguments": {"name": "Orm"}}, {"name": "sum", "arguments": {"a": 1}}]
    turns = [
        [("human", "Hi"), ("function_call", json.dumps(c)), ("observation", "7"), ("gpt", "Yes")]
        for c in calls
    ]
    shared = [
        {"conversations": [{"from": a, "value": b} for a, b in own], "tools": json.dumps(tools)}
        for own in turns
    ]
    after = [{"role": "tool", "content": "7"}, YES]
    calling = [{"role": "assistant", "content": None, "tool_calls": [{"function": call}]} for call in calls]
    table = pa.Table.from_pylist([{"messages": [ASK, turn, *after], "tools": tools} for turn in calling])
    parquet.write_table(table, launcher.folder / "calls.parquet")

    for found in (preview(shared), preview(None, name="calls.parquet")):
        learned = [
            [piece["text"] for piece in one["pieces"] if piece["trained"]] for one in found["examples"]
        ]
        assert learned == [
            [f"<tool_call>\n{json.dumps(c)}\n</tool_call><|im_end|>", "Yes<|im_end|>"] for c in calls
        ]


def test_records_that_would_teach_nothing_or_the_wrong_thing_are_counted_by_reason(preview):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "town", "arguments": {}}}]}
    rows = [
        {"messages": [ASK, YES]},
        {"messages": [ASK, {**YES, "role": "critic"}, YES]},
        {"messages": [ASK, {**YES, "weight": 0}]},
        {"prompt": "Hi", "completion": " "},
        {"prompt": "<|im_start|>user\nHi", "completion": "Yes"},
        {"messages": [ASK, call]},
        {"prompt": "Hi", "completion": "No", "label": False},
        {"prompt": "Hi", "completion": "#N/A"},
        {"messages": [{**ASK, "content": ""}, YES]},
    ]
    found = preview(rows, model="smollm2")
    words = ("role 'critic'", "no answer", "an empty answer", "chat_template=none", "cannot write tool calls")
    words += ("label is false", "spreadsheet's error", "an empty prompt")
    assert (found["totals"]["records"], found["totals"]["dropped"]) == (9, 8)
    for line, (word, reason) in enumerate(zip(words, found["reasons"], strict=True), 2):
        assert word in reason and f"line {line})" in reason
    assert "8 of 9 records" in found["refusal"]


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("a.csv", "question,context,answer\nWhich?,red,that\n", "columns.input=context"),
        ("a.csv", "question,answer,hint\nWhich?,that,look at the crate\n", "ignore_columns=[hint]"),
        ("a.csv", "text,label,subject\na,b,my card was charged\n", "columns.text_pair=subject"),
        ("a.txt", "prompt\tcompletion\nHi\tYes\n", "format: tsv"),
        ("a.jsonl", [{"messages": [{**ASK, "content": [{"type": "image"}]}, YES]}], "'image'"),
        ("a.jsonl", [{"messages": [ASK, {**YES, "weight": 0.5}]}], "0 or 1"),
        ("a.jsonl", [{"messages": [ASK, {**YES, "mask": True}]}], "could mean either"),
        (
            "a.jsonl",
            [{"messages": [ASK, {**YES, "tool_calls": [{"name": "f", "with": {"a": 1}}]}]}],
            "'with'",
        ),
        ("a.jsonl", [{"question": "Which?", "choices": ["Rome", "Oslo"], "answer": 1}], "'choices'"),
        ("a.jsonl", [{"messages": [ASK, YES], "images": ["1.jpg"]}], "'images'"),
        ("a.csv", "text,label\na,['x' 'y']\n", "Save lists as JSON"),
        ("a.xlsx", "PK", "Save its sheet as CSV"),
    ],
)
def test_what_would_be_ignored_is_refused_by_preview_and_at_launch(preview, launcher, name, text, words):
    assert words in preview(text, name=name, expect=2)
    assert words in verb(launcher.folder, f"{DATA}.train_dir={name}", expect=2)
    assert not launcher.results.exists()


def test_tool_calls_that_the_template_cannot_write_are_refused_at_launch(launcher, models):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "town", "arguments": {}}}]}
    write_lines(launcher.folder / "a.jsonl", [{"messages": [ASK, call]}])
    given = (TINY, f"{DATA}.train_dir=a.jsonl", f"recipes.model.hf_model_name_or_path={models / 'smollm2'}")
    assert "cannot write tool calls" in verb(launcher.folder, *given, expect=2)


def test_a_rewritten_chat_gives_several_examples_of_one_record(preview):
    thinking = [{**YES, "reasoning_content": why} for why in ("one", "two")]
    found = preview([{"messages": [ASK, thinking[0], ASK, thinking[1]]}], model="qwen3")["examples"]
    assert [one["record"] for one in found] == [1, 1]
    assert "[<think>\none\n</think>\n\nYes<|im_end|>]" in marked(found[0])
    assert "assistant\nYes<|im_end|>" in marked(found[1]) and marked(found[1]).count("[") == 1


def test_the_totals_count_every_record_and_give_the_steps(preview):
    rows = [
        {"prompt": f"{number:03}", "completion": "x" * (300 if number < 2 else 5)} for number in range(100)
    ]
    narrow = ("recipes.model.max_context_width=100", "recipes.trainer.max_epochs=2", "--records", 4)
    found = preview(rows, *narrow, model="base", system="")
    totals = found["totals"]
    assert [one["record"] for one in found["examples"]] == [1, 2, 3, 4]
    assert (totals["records"], totals["held_out"], totals["cut"], totals["sampled"]) == (100, 5, 2, False)
    assert (totals["tokens"], totals["trained_tokens"]) == (98 * 9 + 200, 98 * 6 + 2 * 97)
    assert (totals["steps"], totals["lengths"]["median"]) == (24, 9)


def test_a_large_file_is_sampled_and_its_totals_are_estimated(preview, monkeypatch):
    monkeypatch.setattr("launcher.planning.data.sampling._TOKENIZED_CHARACTERS", 30_000)
    monkeypatch.setattr("launcher.planning.data.sampling._COUNTED_CHARACTERS", 90_000)
    found = preview([{"prompt": f"{n:04}", "completion": "x"} for n in range(5000)], model="base", system="")
    assert found["totals"]["sampled"] and "This is a sample" in found["notes"][-1]
    assert found["totals"]["records"] == pytest.approx(5000, rel=0.01)
    assert found["totals"]["tokens"] == pytest.approx(5000 * 6, rel=0.01)


def test_a_later_stage_is_shown_with_the_template_and_system_prompt_of_the_one_before(
    preview, launcher, models
):
    write_lines(launcher.folder / "pairs.jsonl", [{"prompt": "Hi", "chosen": "Yes", "rejected": "No"}])
    stages = (
        "stages=[training,dpo]",
        "dpo=tiny/default",
        "dpo.model.data.train_dir=pairs.jsonl",
        "--stage",
        "dpo",
    )
    more = (f"{DATA}.chat_template={models / 'qwen2_5'}", "dpo.model.max_context_width=200")
    found = preview([{"messages": [ASK, YES]}], *more, *stages, model="base")["examples"]
    assert [(one["side"], marked(one)) for one in found] == [
        (side, chat("Hi", answer).replace("]\n", "\n]"))
        for side, answer in (("chosen", "Yes"), ("rejected", "No"))
    ]


def test_the_text_marks_what_is_trained_and_shows_no_control_character(launcher, models):
    write_lines(launcher.folder / "a.jsonl", [{"prompt": "a\x1b[31m", "completion": "b"}])
    given = (TINY, f"{DATA}.train_dir=a.jsonl", f"recipes.model.hf_model_name_or_path={models / 'base'}")
    assert "record 1 (a.jsonl, line 1)\na?[31m⟦b<EOS>⟧\n" in verb(launcher.folder, "preview", *given)


@pytest.mark.parametrize("launch", [[], ["pipeline=tiny"], ["pipeline=tiny_rlhf", "--stage", "rlhf_ppo"]])
def test_the_tiny_runs_can_be_previewed_before_they_have_a_tokenizer(launcher, launch):
    found = json.loads(verb(launcher.folder, "preview", *launch, "--json"))
    assert found["examples"] and found["totals"]["steps"]
    assert "trains its own tokenizer" in " ".join(found["notes"])


def test_the_date_in_a_template_stays_that_of_the_runs_first_day():
    from datetime import datetime

    from launcher.workloads.tokens.prompting import Prompting

    prompting = Prompting.of(byte_tokenizer("llama3_2"), now=datetime(2031, 3, 4))
    assert "Today Date: 04 Mar 2031\n" in prompting.prompt_text(prompting.write("Hi", {}))


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["mixture={a: a.csv}", "train_dir=a.csv"], "both train_dir and mixture"),
        (["mixture={a: {path: a.csv, weight: 2}, b: a.csv}"], "mixture.b has no weight"),
        (["mixture=[a.csv]", "columns.prompt=q"], "its own reading keys"),
        (["mixture.a.path=gone.csv"], "does not exist"),
    ],
)
def test_a_mixture_that_is_unclear_is_refused(launcher, overrides, words):
    launcher.write("a.csv", "text\nhello\n")
    assert words in verb(launcher.folder, *(f"{DATA}.{one}" for one in overrides), expect=2)


def test_a_system_prompt_for_plain_text_is_refused(preview, launcher):
    assert "system_prompt has no effect" in preview([{"text": "Hello there."}], expect=2)
    given = (f"{DATA}.train_dir=data.jsonl", f"{DATA}.system_prompt=Hi")
    assert "system_prompt has no effect" in verb(launcher.folder, *given, expect=2)


@pytest.mark.parametrize(
    ("record", "model", "words"),
    [
        (
            {"prompt": "As JSON?", "completion": json.dumps([ASK, YES])},
            "qwen2_5",
            f"[{json.dumps([ASK, YES])}<",
        ),
        ({"prompt": "Hi", "completion": 'Split at "</think>".'}, "qwen2_5", '[Split at "</think>".<'),
        (
            {"instruction": "Hi", "output": "Yes", "history": [["Q", "A"]]},
            "qwen2_5",
            "assistant\nA<|im_end|>\n<",
        ),
        (
            {"system": "In French.", "messages": [{"role": "system", "content": "Kindly."}, ASK, YES]},
            "qwen2_5",
            "system\nIn French.\n\nKindly.<",
        ),
        (
            {"messages": [ASK, {"role": "assistant", "tool_calls": [{"name": "f", "args": {"a": 1}}]}]},
            "qwen2_5",
            '{"name": "f", "arguments": {"a": 1}}',
        ),
        (
            {"messages": [ASK, {"from": "function_call", "value": '<think>Hm.</think>{"name": "f"}'}]},
            "qwen3",
            "[<think>\nHm.\n</think>\n\n<tool_call>",
        ),
    ],
)
def test_nothing_of_a_record_is_lost_or_misread(preview, record, model, words):
    (example,) = preview([record], model=model)["examples"]
    assert words in marked(example)


def test_a_system_prompt_that_no_record_gets_is_noted(preview):
    assert "is not used" in str(preview("system,question,answer\nSAP,Hi,Yes\n", name="a.csv")["notes"])
    assert "is not used" not in str(preview("question,answer\nHi,Yes\n", name="a.csv")["notes"])


@pytest.mark.parametrize("typed", ["data.ignore_columns=[notes]", "encoding=cp1252", "system_prompt=Hi"])
def test_a_key_as_a_message_names_it_gets_its_full_name(launcher, typed):
    name = typed.partition("=")[0].removeprefix("data.")
    assert f"Did you mean {DATA}.{name}?" in verb(launcher.folder, "preview", TINY, typed, expect=2)


def test_dpo_refuses_at_launch_to_learn_what_a_tool_wrote(launcher, models):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "town", "arguments": {}}}]}
    chosen = [call, {"role": "tool", "content": "Oslo"}, YES]
    write_lines(launcher.folder / "a.jsonl", [{"prompt": [ASK], "chosen": chosen, "rejected": [YES]}] * 2)
    own = [f"dpo.model.hf_model_name_or_path={models / 'qwen2_5'}", "dpo.model.data.train_dir=a.jsonl"]
    own += ["stages=[dpo]", "dpo.model.max_context_width=2000"]
    assert "others' turns would be learned" in verb(launcher.folder, *own, expect=2)
