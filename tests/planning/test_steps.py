"""The forecast's steps are held against arithmetic, and against what the trainers do."""

import gzip
import json
import math
from functools import partial

import pytest

from tests.support.driver import metrics
from tests.support.forecasts import fit, forecast, jsonl, questions, sentences

BY_EPOCHS = ("instance_type=cpu", "recipes.trainer.max_steps=null")
TRAIN_DIR = "recipes.model.data.train_dir"


def on(path, *more):
    return *BY_EPOCHS, f"{TRAIN_DIR}={path}", "recipes.model.max_context_width=1024", *more


def test_small_data_gives_exact_steps_less_the_held_out_share(launcher):
    data = launcher.write("data.jsonl", questions(100))
    more = ("recipes.model.data.val_share=0.2", "recipes.trainer.max_epochs=2.5", "recipes.trainer.devices=2")
    found = forecast(launcher, *on(data, *more))
    assert found.steps == found.steps_range.low == found.steps_range.high == math.ceil(2.5 * 80 / 16)
    held_out = launcher.write("other.jsonl", questions(7, seed=1))
    assert forecast(launcher, *on(data, *more[1:], f"recipes.model.data.val_dir={held_out}")).steps == 16


@pytest.mark.parametrize("form", ["sorted.jsonl", "data.jsonl.gz", "list.json", "table.csv", "folder"])
def test_large_data_is_sized_from_a_sample_and_its_files(launcher, form):
    count, texts = 40_000, sentences(4000, 2, 30) * 10
    rows = [{"prompt": "say", "completion": text} for text in texts]
    if form == "folder":
        for part in range(10):
            launcher.write(
                f"folder/part-{part}.jsonl", jsonl(rows[part * part * 400 : (part + 1) ** 2 * 400])
            )
    else:
        content = {
            "sorted.jsonl": lambda: jsonl(sorted(rows, key=lambda row: len(row["completion"]))),
            "data.jsonl.gz": lambda: gzip.compress(jsonl(rows).encode(), 1),
            "list.json": lambda: json.dumps(rows),
            "table.csv": lambda: "prompt,completion\n" + "".join(f"say,{text}\n" for text in texts),
        }
        launcher.write(form, content[form]())
    steps = forecast(launcher, *on(launcher.folder / form)).steps_range
    assert steps.low <= 0.95 * count / 8 <= steps.high < 1.25 * steps.low


@pytest.mark.slow
def test_parquet_gives_its_own_count(launcher):
    import pyarrow.parquet

    pyarrow.parquet.write_table(
        pyarrow.table({"text": sentences(4000)}), path := launcher.folder / "a.parquet"
    )
    whole = ("recipes.model.data.val_share=0", "recipes.model.data.concatenate=false")
    assert forecast(launcher, *on(path, *whole)).steps == 4000 / 8


def test_prepared_data_is_cut_into_rows_of_its_own_length(launcher):
    description = {"format": 1, "sequence_length": 1500, "dtype": "uint16", "shards": ["a"]}
    launcher.write("prepared/dataset.json", json.dumps(description))
    launcher.write("prepared/tokenizer/tokenizer.json", "")
    launcher.write("prepared/train/a.bin", bytes(2 * 1500 * 100))
    launcher.write("prepared/validation/a.bin", b"")
    rows = ("recipes.model.max_context_width=null", "recipes.model.tokens_per_step=8192")
    assert (
        forecast(launcher, *BY_EPOCHS, f"{TRAIN_DIR}={launcher.folder / 'prepared'}", *rows).steps == 100 / 5
    )


def test_a_mixture_repeats_the_set_that_is_short_of_its_weight(launcher):
    parts = []
    for name, count in (("large", 120), ("small", 10)):
        path = launcher.write(f"{name}.jsonl", questions(count))
        parts += [f"recipes.model.data.mixture.{name}.{key}" for key in (f"path={path}", "weight=1")]
    assert forecast(launcher, *BY_EPOCHS, *parts, "recipes.model.data.val_share=0").steps == 240 / 8


@pytest.mark.parametrize(
    ("place", "why"),
    [
        ("someone/data", "not on this machine"),
        ("/only/there.jsonl", "not on this machine"),
        ("", "cannot be read"),
    ],
)
def test_data_that_cannot_be_read_gives_unknown_steps_and_says_why(launcher, place, why):
    place = place or launcher.write("broken.jsonl", b"\xff{]\n")
    found = forecast(launcher, "recipes=llama3/8b_lora", "cluster=slurm", f"{TRAIN_DIR}={place}")
    assert (found.steps, found.hours, found.dollars) == (None, None, None)
    assert why in found.basis[0]
    assert found.seconds_per_step.middle > 0


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    from tests.support.finished_models import write_model

    return write_model(tmp_path_factory.mktemp("base"), max_position_embeddings=1024)


def data_of(kind):
    texts = sentences(1500, 2, 25)
    turns = lambda text: [{"role": "user", "content": text[:20]}, {"role": "assistant", "content": text}]  # noqa: E731
    return {
        "questions": lambda: questions(1500, fewest=2, most=25),
        "long": lambda: questions(500, fewest=25, most=30),
        "chats": lambda: jsonl({"messages": turns(text)} for text in texts),
        "documents": lambda: jsonl({"text": text} for text in sentences(300, 20, 400)),
        "labels": lambda: jsonl({"text": text, "label": len(text) % 2} for text in texts[:200]),
        "pairs": lambda: jsonl({"prompt": "say", "chosen": text, "rejected": "no"} for text in texts[:200]),
        "prompts": lambda: jsonl({"prompt": text} for text in texts[:200]),
    }[kind]()


ROWS = "model.tokens_per_step=512"
campaign = partial(pytest.param, marks=pytest.mark.campaign)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stage", "kind", "settings", "tolerance"),
    [
        ("fine_tuning", "chats", [ROWS], 0.05),
        ("grpo", "prompts", [], 0),
        campaign("fine_tuning", "questions", [], 0),
        campaign(
            "fine_tuning", "questions", ["model.tokens_per_step=65536", "model.fit_tokens_per_step=true"], 0.1
        ),
        campaign("fine_tuning", "long", [ROWS], 0.05),
        campaign("fine_tuning", "documents", [], 0.05),
        campaign("fine_tuning", "labels", [ROWS, "model.fit_tokens_per_step=true"], 0),
        campaign("recipes", "documents", [], 0.05),
        campaign("rlhf_rm", "pairs", [], 0),
        campaign("dpo", "pairs", [], 0),
        campaign("rlhf_ppo", "prompts", [], 0),
    ],
)
def test_the_trainer_takes_the_steps_that_fit_forecasts(launcher, base, stage, kind, settings, tolerance):
    from launcher.workloads.rlhf.__main__ import main
    from tests.support import training_runs

    data = launcher.write("data.jsonl", data_of(kind))
    own = ["trainer.max_steps=null", "trainer.max_epochs=1.5", "trainer.limit_val_batches=0"]
    own += [f"model.data.train_dir={data}", "model.max_context_width=128", *settings]
    chosen = []
    if stage != "recipes":
        chosen = [f"stages=[{stage}]", f"{stage}=tiny/default"]
        own += [f"model.hf_model_name_or_path={base}"]
    own += [f"ppo.reward_model.hf_model_name_or_path={scorer(base)}"] if stage == "rlhf_ppo" else []
    overrides = [*chosen, "instance_type=cpu", *(f"{stage}.{setting}" for setting in own)]
    (job,) = launcher.plan(*overrides).jobs
    is_rlhf = "launcher.workloads.rlhf" in job.command
    workload = partial(main, job.command[-1]) if is_rlhf else training_runs._training

    trained = training_runs.attempt(launcher.folder / "stage", job.config, workload, warn_at=1)

    steps, found = metrics(trained.folder)[0]["total_steps"], fit(launcher, *overrides)
    print(
        f"{steps} steps; fit: {found['steps']} {found['steps_range']}; a dry run: {job.forecast.steps_range}"
    )
    assert found["steps"] == pytest.approx(steps, rel=tolerance)
    assert found["steps_range"][0] <= steps <= found["steps_range"][1]


def scorer(base):
    import transformers

    folder = base.parent / "scorer"
    transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=1).save_pretrained(
        folder
    )
    transformers.AutoTokenizer.from_pretrained(base).save_pretrained(folder)
    return folder
