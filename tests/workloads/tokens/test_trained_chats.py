"""Tiny models learn chats, tool calls and mixtures. Plain transformers and PEFT judge what they learned."""

import json
import re
import shutil
from collections import Counter

import pytest

from launcher.settings.export import ExportSettings
from launcher.workloads.export.__main__ import export
from tests.support.finished_models import run_stage, write_lines
from tests.support.local_verbs import asked, verb
from tests.support.templates import FOLDER, byte_tokenizer, tiny_model
from tests.support.training_runs import CHECKPOINTS, train

pytestmark = pytest.mark.slow

ANSWERS = {"sky?": "blue", "grass?": "green", "snow?": "white", "coal?": "black"}
TEMPLATE = (
    "{% for m in messages %}<|go|>{{ m.role[0] }}:{{ m.content }}<|halt|>{% endfor %}"
    "{{ '<|go|>a:' if add_generation_prompt }}"
)


def on(base, file, steps, **more):
    own = {"hf_model_name_or_path": str(base), "data.train_dir": str(file), "data.val_share": 0}
    own |= {"max_context_width": 600, "train_batch_size": 4}
    return {**{f"model.{key}": value for key, value in own.items()}, "trainer.max_steps": steps, **more}


@pytest.fixture
def table(tmp_path):
    return write_lines(tmp_path / "table.jsonl", [{"question": q, "answer": a} for q, a in ANSWERS.items()])


def plain_answer(model, tokenizer, messages, **options):
    """Generates with nothing but the folder's own settings."""
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt", **options
    )
    written = model.generate(**inputs, max_new_tokens=90, do_sample=False)
    return tokenizer.decode(written[0, inputs["input_ids"].shape[1] :])


def test_a_base_model_that_knows_the_template_but_not_its_stop_token_stops(tmp_path, table):
    import pyarrow as pa
    import transformers

    base = tiny_model(tmp_path / "base", byte_tokenizer("qwen2_5_base"))
    run = train(tmp_path / "run", on(base, table, 60, **{"model.data.system_prompt": "Colours."}))
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.output)
    model = transformers.AutoModelForCausalLM.from_pretrained(run.output)

    turns = [{"role": "system", "content": "Colours."}, {"role": "user", "content": "sky?"}]
    assert plain_answer(model, tokenizer, turns) == "blue<|im_end|>"
    assert tokenizer.eos_token == "<|im_end|>"
    assert asked(run.output, "grass?") == {"answer": "green", "stopped": True}
    assert asked(run.output, "grass?", "--max-new-tokens", 2) == {"answer": "gr", "stopped": False}
    assert asked(run.output, "snow?", "--base", "--max-new-tokens", 9)["base"]["answer"] != "white"
    assert verb(tmp_path, "chat", run.output, typed="sky?\n/new\ncoal?\n") == "blue\nblack\n"

    exported = run_stage(export, ExportSettings, tmp_path / "export", run.output)
    served = transformers.AutoTokenizer.from_pretrained(exported)
    for sent, meant in ((turns[1:], turns), ([{**turns[0], "content": "Other."}, turns[1]],) * 2):
        assert served.apply_chat_template(sent, tokenize=False) == tokenizer.apply_chat_template(
            meant, tokenize=False
        )

    overrides = ["recipes=tiny/pretrain"] + [
        f"recipes.{key}={value}" for key, value in on(base, table, 60).items()
    ]
    shown = verb(
        tmp_path, "preview", *overrides, "recipes.model.data.system_prompt=Colours.", "--records", 4, "--json"
    )
    stored = pa.ipc.open_file(next(run.folder.glob("tokens/*/train.arrow"))).read_all().to_pylist()
    assert [(one["record"], one["file"], one["input_ids"]) for one in json.loads(shown)["examples"]] == [
        (one["record"], one["file"], one["input_ids"]) for one in stored
    ]


@pytest.mark.parametrize(
    ("method", "tied", "more"),
    [
        (None, False, {}),
        ("lora", False, {}),
        ("lora", True, {}),
        ("lora", True, {"model.strategy": "fsdp", "trainer.devices": 2, "model.train_batch_size": 2}),
        pytest.param(
            "lora", False, {"model.strategy": "zero2", "trainer.devices": 2}, marks=pytest.mark.campaign
        ),
        pytest.param("qlora_4bit", True, {}, marks=pytest.mark.campaign),
    ],
)
def test_a_new_templates_tokens_are_learned_and_survive_a_resume_and_a_merge(
    tmp_path, table, method, tied, more
):
    import peft
    import torch
    import transformers

    from launcher.workloads import models
    from launcher.workloads.models.rewriting import rewrite

    base = tiny_model(tmp_path / "base", byte_tokenizer(), tie_word_embeddings=tied, initializer_range=0.2)
    (template := tmp_path / "chat.jinja").write_text(TEMPLATE)
    settings = on(
        base, table, 80, **{"model.data.chat_template": str(template), "model.peft.peft_type": method, **more}
    )
    assert train(tmp_path / "run", settings, warn_at=5).paused
    template.write_text("another {{ messages }}")
    shutil.rmtree(tmp_path / "run/tokens")
    run = train(tmp_path / "run", settings)

    tokenizer = transformers.AutoTokenizer.from_pretrained(run.output)
    model = transformers.AutoModelForCausalLM.from_pretrained(run.output / "base" if method else run.output)
    model = peft.PeftModel.from_pretrained(model, run.output) if method else model
    merged = rewrite(lambda: models.load(run.output), "the adapter", "float32").loaded.model
    assert plain_answer(merged, tokenizer, [{"role": "user", "content": "sky?"}]) == "blue<|halt|>"
    assert plain_answer(model, tokenizer, [{"role": "user", "content": "sky?"}]).startswith("blue<|halt|>")
    assert merged.config.tie_word_embeddings == tied
    assert asked(run.folder / "checkpoints/checkpoint-80", "coal?") == {"answer": "black", "stopped": True}
    if method:
        start = transformers.AutoModelForCausalLM.from_pretrained(run.output / "base")
        for layer in ("get_input_embeddings", "get_output_embeddings"):
            moved = (getattr(merged, layer)().weight != getattr(start, layer)().weight).any(1)
            # Nothing follows the stop token within an answer, so only the head must learn it.
            assert set(torch.where(moved)[0].tolist()) - {260} == {259}


def test_a_model_tuned_on_tool_calls_makes_one_that_parses(tmp_path):
    import transformers
    from trl.chat_template_utils import add_response_schema

    tools = [
        {
            "type": "function",
            "function": {"name": "w", "parameters": {"properties": {"city": {"type": "string"}}}},
        }
    ]
    cities = ("Oslo", "Lima", "Rome", "Baku")

    def conversation(city):
        call = {"type": "function", "function": {"name": "w", "arguments": json.dumps({"city": city})}}
        turns = [
            {"role": "user", "content": city},
            {"role": "assistant", "content": None, "tool_calls": [call]},
        ]
        return {
            "messages": [*turns, {"role": "tool", "content": "7"}, {"role": "assistant", "content": "ok"}],
            "tools": tools,
        }

    # With whole words as tokens, the template's long preamble costs little.
    tokenizer = byte_tokenizer("qwen2_5")
    sample = [
        tokenizer.apply_chat_template([{"role": "user", "content": " ".join(cities)}], tools, tokenize=False)
    ]
    tokenizer.add_tokens(
        sorted({*re.findall(r"[A-Za-z]{3,}", sample[0]), *re.findall(r"(?:[A-Za-z]+,? ){3,}", sample[0])})
    )
    base = tiny_model(tmp_path / "base", tokenizer, initializer_range=0.1)
    file = write_lines(tmp_path / "calls.jsonl", map(conversation, cities))
    run = train(tmp_path / "run", on(base, file, 150, **{"model.optim.lr": 5e-3}))

    tokenizer = add_response_schema(transformers.AutoTokenizer.from_pretrained(run.output))
    model = transformers.AutoModelForCausalLM.from_pretrained(run.output)
    for city in cities:
        written = plain_answer(model, tokenizer, [{"role": "user", "content": city}], tools=tools)
        (call,) = tokenizer.parse_response(written, prefix="")["tool_calls"]
        assert call["function"] == {"name": "w", "arguments": {"city": city}}
    (schemas := tmp_path / "tools.json").write_text(json.dumps(tools))
    assert (
        '"arguments": {"city": "Lima"}}\n</tool_call>'
        in asked(run.output, "Lima", "--tools", schemas)["answer"]
    )


def test_a_mixture_is_drawn_by_its_weights_in_an_order_that_the_seed_decides(tmp_path):
    from launcher.settings.training import ModelSettings
    from launcher.workloads.training.data_order import Stream
    from launcher.workloads.training.mixture import mixed

    def epoch(seed):
        parts = {"a": {"path": "a/a", "weight": 1}, "b": {"path": "b/b", "weight": 3}}
        settings = ModelSettings.model_validate({"seed": seed, "data": {"mixture": parts}})
        stream = Stream(mixed([*"ABCDEFGHIJ", *"wxyz"], settings, {"a": 10, "b": 4}), seed)
        return [stream[position][0] for position in range(len(stream))]

    counts = Counter(epoch(1))
    assert [counts[name] for name in "ABCDEFGHIJ"] == [1] * 10
    assert sorted(counts[name] for name in "wxyz") == [7, 7, 8, 8]
    assert epoch(1) == epoch(1) != epoch(2)


def test_a_mixture_of_a_table_and_chats_is_learned_and_resumes_to_the_same_weights(tmp_path):
    base = tiny_model(tmp_path / "base", byte_tokenizer("phi4"))
    (tmp_path / "a.csv").write_text("q,r\nsky?,blue\n")
    turns = [
        [{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in ANSWERS.items()
    ]
    chats = write_lines(tmp_path / "b.jsonl", [{"messages": one} for one in turns[1:]])
    parts = {
        "a": {"path": str(tmp_path / "a.csv"), "columns": {"prompt": "q", "completion": "r"}, "weight": 1}
    }
    settings = on(base, "", 60, **{"model.data.mixture": parts | {"b": {"path": str(chats), "weight": 1}}})
    settings |= {"model.data.train_dir": None, "trainer.deterministic": True, f"{CHECKPOINTS}.save_top_k": 1}
    whole = train(tmp_path / "whole", settings)
    train(tmp_path / "paused", settings, warn_at=7)
    resumed = train(tmp_path / "paused", settings)

    assert "6 training and 0 validation examples" in whole.log
    assert [asked(whole.output, question)["answer"] for question in ("sky?", "coal?")] == ["blue", "black"]
    assert all(weight.equal(resumed.weights()[name]) for name, weight in whole.weights().items())


def test_tokens_that_have_changed_since_the_checkpoint_are_refused(tmp_path, table):
    base = tiny_model(tmp_path / "base", byte_tokenizer())
    settings = on(base, table, 4, **{"model.data.chat_template": str(FOLDER / "phi4.jinja")})
    train(tmp_path / "run", settings, warn_at=2)
    refused = train(tmp_path / "run", settings | {"model.data.system_prompt": "New."}, fails=True)
    assert "other tokens than those that" in refused.log and "hf_model_name_or_path=" in refused.log
    assert train(tmp_path / "run", settings).figures("loss")


def test_a_method_that_cannot_train_new_tokens_is_refused(tmp_path, table):
    base = tiny_model(tmp_path / "base", byte_tokenizer())
    more = {"model.data.special_tokens": ["<|colour|>"], "model.peft.peft_type": "ia3"}
    assert (
        "cannot train the embeddings" in train(tmp_path / "run", on(base, table, 1, **more), fails=True).log
    )
