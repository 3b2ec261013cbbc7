"""Steps that are counted in tokens, held against plain transformers on one example at a time."""

import itertools
import json
import random
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch._dynamo.backends.common import aot_autograd
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from launcher.settings.training import TrainingSettings
from launcher.workloads.stage_run import WorkloadError
from launcher.workloads.training import attention_kernels, attention_trial, document_attention
from launcher.workloads.training.data_order import Cursor, RankBatches, StreamLengths, permutation, shuffled
from launcher.workloads.training.mixture import Mixture
from launcher.workloads.training.row_batches import as_one_row, batch_of, unpacked
from launcher.workloads.training.row_plan import RowPlan
from launcher.workloads.training.speed import recomputation
from launcher.workloads.training.world import World
from tests.support.finished_models import write_lines
from tests.support.trained_here import tune
from tests.support.training_runs import Trained, train
from validations.rows import Rows

pytestmark = pytest.mark.slow

SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"num_key_value_heads": 2, "vocab_size": 300, "pad_token_id": 0, "initializer_range": 0.2}
HERE = World(0, 1, 0, torch.device("cpu"))
LENGTHS = np.random.default_rng(0).lognormal(4, 1, 700).clip(2, 256).astype(np.int64)
WORDS = [f"w{number}" for number in range(298)]


def new_model(family, **fields):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES, **fields)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@pytest.mark.parametrize("count", [1, 2, 5, 64, 257])
def test_a_whole_epochs_order_is_that_of_each_index(count):
    assert permutation(count, "key").tolist() == [shuffled(index, count, "key") for index in range(count)]


def test_a_mixture_knows_the_lengths_of_its_repeats():
    class Sized(list):
        def lengths(self):
            return np.array(self)

    parts = {"a": {"path": "/a", "weight": 3}, "b": {"path": "/b", "weight": 1}}
    settings = TrainingSettings.model_validate({"model": {"data": {"mixture": parts}}}).model
    mixture = Mixture(Sized(range(2, 14)), settings, {"a": 5, "b": 7})
    assert mixture.lengths().tolist() == list(mixture)


@pytest.mark.parametrize("ranks", [1, 2, 4, 5])
def test_the_ranks_together_take_each_example_once_an_epoch(ranks):
    plan, shape = RowPlan(StreamLengths(LENGTHS, 1), 256, 12, 20, 1400), Rows(256, 12, ranks, 512)
    seen, steps = Counter(), list(plan.steps(Cursor()))
    for step, rank in itertools.product(steps, range(ranks)):
        passes = step.passes(shape, rank)
        assert list(map(len, passes)) == [shape.each_pass] * shape.passes
        for row in itertools.chain(*passes):
            own = [shuffled(position % 700, 700, f"1/{position // 700}") for position in row]
            assert LENGTHS[own].sum() <= 256
            seen.update(own)
    assert seen == dict.fromkeys(range(700), 2)
    assert 2 * LENGTHS.sum() > 0.97 * (len(steps) - 1) * shape.tokens


def test_a_cursor_goes_on_in_rows_or_in_examples_with_nothing_lost():
    plan = RowPlan(StreamLengths(LENGTHS, 1), 256, 4, 20, 700)
    steps = list(plan.steps(Cursor()))
    cursor = steps[5].after
    assert list(plan.steps(cursor)) == steps[6:]
    done = [position for step in steps[:6] for row in step.rows for position in row]
    rest = itertools.chain(*RankBatches(cursor.done, 1, 0, 1, 700 - cursor.done, cursor.waiting))
    assert sorted([*done, *rest]) == list(range(700))


def test_unpacked_groups_hold_every_example_in_the_room_of_the_rows():
    examples = [{"input_ids": [length] * length} for length in (30, 2, 2, 3, 3, 4, 9, 9)]
    groups = unpacked(batch_of([examples[:2], examples[2:], []], 32, 8, 0))
    assert sorted(one["input_ids"] for one in itertools.chain(*groups)) == sorted(
        one["input_ids"] for one in examples
    )
    assert max(len(group) * max(len(one["input_ids"]) for one in group) for group in groups) <= 96


def logits_of_rows(model, rows):
    batch = as_one_row(batch_of([[{"input_ids": ids} for ids in row] for row in rows], 24, 4, 0))
    inputs = document_attention.inputs_for(batch[document_attention.STARTS], batch["input_ids"])
    found = model(batch["input_ids"], position_ids=batch["position_ids"], use_cache=False, **inputs)
    return found.logits[batch["is_token"]]


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("llama", {}),
        ("mistral", {"sliding_window": 5}),
        ("gemma3_text", {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}),
        ("gpt2", {"attn_pdrop": 0.0, "scale_attn_by_inverse_layer_idx": True}),
    ],
)
def test_document_attention_gives_each_example_what_it_gets_alone(family, fields):
    model, plain = new_model(family, **fields), new_model(family, **fields)
    assert attention_trial.objection(model, 300, 24, HERE) == ""
    document_attention.install(model, document_attention.DocumentAttention(24))
    rows = [[list(range(1, 14)), list(range(20, 27))], [], [list(range(40, 64))]]
    found = logits_of_rows(model, rows)
    alone = torch.cat([plain(torch.tensor([ids])).logits[0] for ids in itertools.chain(*rows)])
    torch.testing.assert_close(found, alone, atol=1e-4, rtol=1e-4)
    for logits in (found, alone):
        logits.square().mean().backward()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-4, rtol=1e-3)
    padded = {"input_ids": torch.tensor([[0, 0, 5, 6]]), "attention_mask": torch.tensor([[0, 0, 1, 1]])}
    assert torch.equal(model(**padded).logits, plain(**padded).logits)


def test_document_attention_is_left_off_where_it_would_be_wrong(monkeypatch):
    def objection(family="llama", **fields):
        model = new_model(family, **fields)
        problem = attention_trial.objection(model, 300, 24, HERE)
        assert "documents" not in model.config._attn_implementation
        return problem

    assert "dropout" in objection(attention_dropout=0.1)
    assert "sliding window" in objection(sliding_window=5)
    assert "eager" in objection("gpt_oss", num_local_experts=4)
    right = attention_kernels.attend

    def leaking(query, key, value, documents, *options):
        whole = (torch.tensor([0, len(part)]) for part in (query, key))
        return right(query, key, value, attention_kernels.Documents(*whole, 0), *options)

    monkeypatch.setattr(document_attention, "attend", leaking)
    assert "changes the model's outputs" in objection()
    monkeypatch.setattr(attention_trial, "attend", leaking)
    assert "wrong results" in objection()


def test_a_compiled_block_compiles_once_for_any_lengths():
    model, plain, graphs, draw = new_model("llama"), new_model("llama"), [], random.Random(0)

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    for each in (model, plain):
        document_attention.install(each, document_attention.DocumentAttention(24))
    model.model.layers[1].compile(backend=backend, fullgraph=True, dynamic=False)
    for _ in range(12):
        rows = [[[7] + [draw.randrange(300)] * draw.randint(1, 5) for _ in range(draw.randint(1, 4))]] * 2
        for each in (model, plain):
            logits_of_rows(each, rows).square().mean().backward()
    assert len(graphs) == 1
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-4, rtol=1e-3)


def test_the_kernel_for_gpus_is_traced_into_one_graph_and_not_recomputed():
    """Meta tensors take the calls that a GPU would get, forward and backward."""
    calls, contexts = [], partial(create_selective_checkpoint_contexts, recomputation._policy)
    starts = torch.zeros(4, dtype=torch.int32, device="meta")

    def compiler(graph, inputs):
        calls.append([(str(n.target), n.args[7:11]) for n in graph.graph.nodes if "varlen" in str(n.target)])
        return make_boxed_func(graph)

    def block(query, key):
        documents = attention_kernels.Documents(starts, starts, 24)
        return attention_kernels.in_one_kernel(query.sin(), key, key.cos(), documents, 0.25, 5).sin()

    backend = aot_autograd(fw_compiler=compiler, partition_fn=min_cut_rematerialization_partition)

    @torch.compile(backend=backend, fullgraph=True)
    def recomputed(*inputs):
        return checkpoint(block, *inputs, use_reentrant=False, context_fn=contexts)

    inputs = (torch.empty(24, heads, 8, device="meta", requires_grad=True) for heads in (4, 2))
    recomputed(*inputs).sum().backward()

    (forward,), (backward,) = calls
    # Its arguments are `is_causal`, the scale, the window's two sides, and whether heads share keys.
    assert forward == ("torch_attn._varlen_attn.default", (False, 0.25, [4, 0], True))
    assert backward[0] == "torch_attn._varlen_attn_backward.default"


def base_and_data(folder, family, **fields):
    """A model whose tokens are words, and settings for texts of mixed lengths."""
    import tokenizers

    words = tokenizers.models.WordLevel(
        {word: n for n, word in enumerate(["<pad>", "<end>", *WORDS])}, "<pad>"
    )
    inner = tokenizers.Tokenizer(words)
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="<pad>", eos_token="<end>"
    )
    tokenizer.save_pretrained(folder / "base")
    new_model(family, bos_token_id=None, eos_token_id=1, **fields).save_pretrained(folder / "base")
    draw = random.Random(0)
    texts = [" ".join(draw.choices(WORDS, k=draw.choice([1, 2, 3, 5, 8, 17, 30]))) for _ in range(49)]
    files = [
        str(write_lines(folder / f"{name}.jsonl", [{"text": text} for text in part]))
        for name, part in (("train", texts[:40]), ("held_out", texts[40:]))
    ]
    settings = {
        "model.hf_model_name_or_path": str(folder / "base"),
        "model.max_context_width": 32,
        "model.data.train_dir": files[0],
        "model.data.val_dir": files[1],
        "trainer.limit_val_batches": None,
        "trainer.max_steps": None,
        "trainer.max_epochs": 2,
        "trainer.log_every_n_steps": 1,
        "model.tokens_per_step": 160,
        "model.tokens_per_pass": 96,
        "trainer.gradient_clip_val": 0,
        "model.optim": {"name": "sgd", "lr": 0.1, "sched": {"name": "constant", "warmup_steps": 0}},
    }
    return settings, [[*tokenizer(text)["input_ids"], 1] for text in texts]


def plain_curve(base, examples):
    """Trains with transformers' own loss, one example at a time. Only the steps' members come from our code."""
    model, losses = transformers.AutoModelForCausalLM.from_pretrained(base), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    order = [examples[shuffled(index, 40, f"42/{epoch}")] for epoch in range(2) for index in range(40)]

    def mean_loss(some):
        sums = [model(ids := torch.tensor([one]), labels=ids).loss * (len(one) - 1) for one in some]
        return sum(sums) / sum(len(one) - 1 for one in some)

    for step in RowPlan(lambda position: len(order[position]), 32, 5, 16, 80).steps(Cursor()):
        losses.append(mean_loss([order[position] for row in step.rows for position in row]))
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return [loss.item() for loss in losses], mean_loss(examples[40:]).item()


def assert_follows(run, base, examples):
    losses, held_out = plain_curve(base, examples)
    assert run.figures("loss") == pytest.approx(losses, abs=2e-4)
    assert run.figures("eval_loss")[-1] == pytest.approx(held_out, abs=2e-4)
    assert run.figures("epoch")[-1] == 2


def tune_here(folder, settings):
    from launcher.workloads.stage_run import StageRun
    from launcher.workloads.training import supervised
    from tests.support.training_runs import stage_config

    folder.mkdir(exist_ok=True)
    (folder / "config.yaml").write_text(json.dumps(config := dict(stage_config(settings))))
    supervised.train(StageRun(TrainingSettings.model_validate(config), folder))
    return Trained(folder, "", False)


@pytest.mark.parametrize(
    ("family", "fields", "more", "form"),
    [
        ("llama", {}, {"model.activation_checkpointing": True}, "attention skips across documents"),
        ("llama", {}, {"model.attn_implementation": "eager", "model.tokens_per_pass": 160}, "a mask keeps"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, {}, "a padded row of its own"),
    ],
)
def test_each_form_of_rows_learns_as_plain_transformers_does(tmp_path, capsys, family, fields, more, form):
    settings, examples = base_and_data(tmp_path, family, **fields)
    run = tune_here(tmp_path / "run", settings | more)
    assert form in capsys.readouterr().out
    assert_follows(run, tmp_path / "base", examples)


def test_a_run_goes_on_with_other_ranks_and_in_another_form(tmp_path):
    settings, examples = base_and_data(tmp_path, "llama")
    sharded = settings | {"trainer.devices": 2, "model.strategy": "fsdp"}
    split = {"model.context_parallel_degree": 2, "model.activation_checkpointing": True}
    assert "split between 2 ranks" in train(tmp_path / "run", sharded | split, warn_at=3).log
    assert train(tmp_path / "run", sharded | {"model.data.packing": False}, warn_at=5).paused
    assert_follows(tune_here(tmp_path / "run", settings), tmp_path / "base", examples)


@pytest.mark.campaign
@pytest.mark.parametrize(
    "layout",
    [
        {"trainer.devices": 3, "model.strategy": "fsdp"},
        {"trainer.devices": 3, "model.context_parallel_degree": 3},
        {"trainer.devices": 4, "model.context_parallel_degree": 2, "model.shard_degree": 2},
        {"trainer.devices": 2, "model.tensor_model_parallel_degree": 2},
        {"trainer.devices": 2, "model.data.packing": False, "trainer.args": {"dataloader_num_workers": 1}},
    ],
    ids=["fsdp", "context", "context and data", "tensor", "padded"],
)
def test_any_layout_learns_as_plain_transformers_does(tmp_path, layout):
    settings, examples = base_and_data(tmp_path, "mistral", sliding_window=7)
    assert_follows(train(tmp_path / "run", settings | layout), tmp_path / "base", examples)


@pytest.mark.campaign
@pytest.mark.parametrize(
    ("batch", "layout"),
    [
        ({"model.tokens_per_step": None, "model.train_batch_size": 7}, {"model.context_parallel_degree": 2}),
        ({"model.peft.peft_type": "lora"}, {"model.context_parallel_degree": 2, "model.strategy": "fsdp"}),
        ({}, {"model.strategy": "zero2", "model.data.packing": False}),
        ({}, {"model.strategy": "zero3", "model.context_parallel_degree": 2}),
    ],
    ids=["examples", "lora", "zero2", "zero3"],
)
def test_two_ranks_give_one_processs_curve(tmp_path, batch, layout):
    settings = base_and_data(tmp_path, "llama")[0] | {"model.optim": {"lr": 0.003}} | batch
    alone = tune_here(tmp_path / "alone", settings)
    shared = train(tmp_path / "shared", settings | layout | {"trainer.devices": 2})
    for name in ("loss", "eval_loss"):
        assert shared.figures(name) == pytest.approx(alone.figures(name), abs=5e-4)


@pytest.mark.campaign
def test_split_rows_reach_experts_on_other_ranks(tmp_path):
    settings, examples = base_and_data(tmp_path, "mixtral", num_local_experts=4)
    settings |= {f"model.{kind}_parallel_degree": 2 for kind in ("context", "expert_model")}
    assert_follows(train(tmp_path / "run", settings | {"trainer.devices": 2}), tmp_path / "base", examples)


def test_prepared_sequences_are_the_same_step_in_tokens_as_in_examples(tmp_path):
    settings, prepared = base_and_data(tmp_path, "llama")[0], tmp_path / "prepared"
    transformers.AutoTokenizer.from_pretrained(tmp_path / "base").save_pretrained(prepared / "tokenizer")
    for side, sequences in (("train", 13), ("validation", 3)):
        (prepared / side).mkdir()
        np.random.default_rng(0).integers(300, size=32 * sequences, dtype="<u2").tofile(
            prepared / side / "0.bin"
        )
    description = {"format": 1, "sequence_length": 32, "dtype": "uint16", "vocab_size": 300, "shards": ["0"]}
    (prepared / "dataset.json").write_text(json.dumps(description))
    (prepared / "report.json").write_text(json.dumps({"train_documents": 13, "validation_documents": 3}))
    settings |= {"model.data.train_dir": str(prepared), "model.data.val_dir": None}
    rows = tune_here(tmp_path / "rows", settings)
    plain = tune_here(
        tmp_path / "plain", settings | {"model.tokens_per_step": None, "model.train_batch_size": 5}
    )
    # The last step of rows holds the one sequence that is left, where a batch of examples is filled up.
    assert rows.figures("loss")[:-1] == pytest.approx(plain.figures("loss")[:-1], abs=1e-4)
    assert rows.figures("eval_loss")[0] == pytest.approx(plain.figures("eval_loss")[0], abs=1e-4)
    assert rows.figures("epoch")[-1] == 2


def test_a_recipes_own_number_shrinks_for_small_data(tmp_path):
    settings, examples = base_and_data(tmp_path, "llama")
    settings |= {"model.tokens_per_step": 16384, "model.fit_tokens_per_step": True, "trainer.max_epochs": 1}
    steps = len(tune_here(tmp_path / "run", settings).figures("loss"))
    assert steps >= sum(map(len, examples[:40])) / 32 > 10


def test_a_classifier_counts_examples_or_refuses_a_typed_number(tmp_path, capsys):
    base_and_data(tmp_path, "llama")
    data = write_lines(
        tmp_path / "labels.jsonl", [{"text": w, "label": "ab"[n % 2]} for n, w in enumerate(WORDS)]
    )
    settings = {"model.data.train_dir": str(data), "model.tokens_per_step": 160}
    with pytest.raises(WorkloadError, match="not for a classifier"):
        tune(tmp_path / "typed", tmp_path / "base", settings=settings)
    tune(tmp_path / "own", tmp_path / "base", settings=settings | {"model.fit_tokens_per_step": True})
    assert "a batch is 8 examples" in capsys.readouterr().out
