"""From records to examples, batches and their order."""

import random

import pytest
import torch
import transformers

from launcher.workloads import models
from launcher.workloads.data.account import Account, Entry
from launcher.workloads.data.shapes import as_example
from launcher.workloads.data.tokenizer import train_tokenizer
from launcher.workloads.models import Kind
from launcher.workloads.tokens.examples import IGNORED, Encoder
from launcher.workloads.tokens.prompting import Prompting
from launcher.workloads.training import packing
from launcher.workloads.training.batches import Collator, arrange
from launcher.workloads.training.data_order import RankBatches, shuffled
from launcher.workloads.training.loss import summed_loss

CHAT = [
    {"role": role, "content": content}
    for role, content in [("user", "a"), ("assistant", "one"), ("user", "two"), ("assistant", "a")]
]


@pytest.fixture
def tokenizer(tmp_path):
    return models.load_tokenizer(train_tokenizer(["one two three"] * 9, 280, tmp_path, sentinels=10))


def encoded(tokenizer, record, kind=Kind.CAUSAL, width=64):
    entries = [Entry(as_example(record), "train", "", 1)]
    return [
        example for _, example in Encoder(Prompting.of(tokenizer), kind, width).accounted(entries, Account())
    ]


def learnt(tokenizer, example):
    return tokenizer.decode([label for label in example["labels"] if label != IGNORED])


def test_only_the_completion_and_the_assistants_turns_are_learnt(tokenizer):
    (pair,) = encoded(tokenizer, {"prompt": "one two", "completion": " three"})
    (chat,) = encoded(tokenizer, {"messages": CHAT})

    assert learnt(tokenizer, pair) == " three</s>"
    assert learnt(tokenizer, chat) == "one</s>a</s>"


@pytest.mark.parametrize("record", [{"text": "one"}, {"text": "<s>one"}, {"messages": CHAT}])
def test_the_beginning_token_stands_once_where_the_model_expects_it(tokenizer, record):
    tokenizer.add_bos_token = True
    tokenizer.chat_template = "{{ bos_token }}" + tokenizer.chat_template

    ids = encoded(tokenizer, record)[0]["input_ids"]

    assert [place for place, token in enumerate(ids) if token == tokenizer.bos_token_id] == [0]


def test_a_tokenizer_without_a_pad_token_gets_one(tokenizer, tmp_path):
    tokenizer.pad_token = None
    tokenizer.save_pretrained(tmp_path / "bare")

    assert models.load_tokenizer(tmp_path / "bare").pad_token == "</s>"


def test_long_text_is_kept_in_windows_and_long_pairs_are_counted(tokenizer):
    text = "one two three " * 9
    windows = encoded(tokenizer, {"text": text}, width=8)
    long = [{"prompt": "one", "completion": text}, {"prompt": text, "completion": "x"}]
    entries, account = [Entry(record, "train", "a.jsonl", 1) for record in long], Account()
    pairs = list(Encoder(Prompting.of(tokenizer), Kind.CAUSAL, 8).accounted(entries, account))

    assert tokenizer.decode([token for window in windows for token in window["input_ids"]]) == text + "</s>"
    assert (len(pairs), account.count("cut"), account.count("dropped")) == (1, 1, 1)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"question": "?"}, "only 'question'"),
        ({"messages": "hi"}, "a list"),
    ],
)
def test_a_record_with_nothing_to_learn_is_named(record, message):
    with pytest.raises(ValueError, match=message):
        as_example(record)


def test_corrupted_spans_put_back_give_the_text(tokenizer):
    ids = list(range(10, 70))
    batch = Collator(tokenizer, Kind.SEQ2SEQ)([{"input_ids": ids}])
    inputs, labels = batch["input_ids"][0, :-1].tolist(), batch["labels"][0, :-1].tolist()

    spans = {}
    for token in labels:
        if token not in ids:
            span = spans[token] = []
        else:
            span.append(token)
    assert len(spans) == 3
    assert [part for token in inputs for part in spans.get(token, [token])] == ids


def test_packed_rows_give_the_padded_loss_in_fewer_positions(tokenizer):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=280, initializer_range=0.5, **sizes)
    )
    examples = [
        {"input_ids": list(range(start, start + size))}
        for start, size in [(5, 30), (50, 4), (90, 9), (7, 12)]
    ]
    padded, packed = (Collator(tokenizer, Kind.CAUSAL, pack)(examples) for pack in (False, True))

    assert packing.isolates(model, 280, torch.device("cpu"))
    assert packed["input_ids"].numel() <= padded["input_ids"].numel() / 2
    torch.testing.assert_close(
        summed_loss(model, packed, Kind.CAUSAL, sparse_logits=True), summed_loss(model, padded, Kind.CAUSAL)
    )


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_no_packed_example_attends_to_another(tokenizer, attention):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=280, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).train()
    examples = [list(range(start, start + size)) for start, size in [(5, 30), (50, 4), (90, 9), (120, 12)]]
    batch = Collator(tokenizer, Kind.CAUSAL, pack=True)([{"input_ids": ids} for ids in examples])
    assert len(batch["input_ids"]) < len(examples)

    # No token is in two examples, so the embeddings that get a gradient tell which tokens a loss has seen.
    for ids in examples:
        labels = batch["labels"].masked_fill(~torch.isin(batch["labels"], torch.tensor(ids)), IGNORED)
        loss = summed_loss(model, batch | {"labels": labels}, Kind.CAUSAL, sparse_logits=True)
        (gradient,) = torch.autograd.grad(loss, model.get_input_embeddings().weight)

        assert gradient.any(dim=1).nonzero().flatten().tolist() == ids[:-1]


def test_a_model_that_takes_positions_but_carries_state_is_not_packed():
    class Recurrent(torch.nn.Module):
        def forward(self, input_ids, position_ids, use_cache):
            return transformers.modeling_outputs.CausalLMOutput(logits=input_ids.cumsum(1)[..., None])

    assert not packing.isolates(Recurrent(), 280, torch.device("cpu"))


def test_arranging_keeps_every_example_and_never_costs_more_than_padding():
    draw = random.Random(0)
    for _ in range(200):
        lengths = [draw.randint(2, 3000) for _ in range(draw.randint(1, 20))]
        rows = arrange(lengths)

        assert sorted(number for row in rows for number in row) == list(range(len(lengths)))
        assert len(rows) * max(sum(lengths[n] for n in row) for row in rows) <= len(lengths) * max(lengths)


@pytest.mark.parametrize("count", [1, 2, 7, 64, 1000])
def test_an_epoch_holds_each_example_once(count):
    assert sorted(shuffled(index, count, "seed") for index in range(count)) == list(range(count))


def test_a_step_holds_the_same_positions_on_any_number_of_ranks():
    def step(ranks, size):
        shares = (RankBatches(24, size, rank, ranks, 12 // ranks // size) for rank in range(ranks))
        return sorted(position for share in shares for batch in share for position in batch)

    assert step(1, 4) == step(3, 2) == step(4, 3) == list(range(24, 36))
