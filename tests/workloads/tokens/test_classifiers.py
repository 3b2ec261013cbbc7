"""Tables of texts and labels train classifiers. transformers' pipeline and scikit-learn judge them."""

import itertools
import json
import random

import pytest

from launcher.settings.evaluation import LossSettings
from launcher.settings.example_data import LabelFormat
from launcher.workloads.evaluation.loss import evaluate
from launcher.workloads.stage_run import WorkloadError
from launcher.workloads.tokens.labels import Labels
from tests.support.driver import metrics
from tests.support.finished_models import results, run_stage, write_lines
from tests.support.local_verbs import asked
from tests.support.templates import byte_tokenizer, tiny_model
from tests.support.training_runs import train


@pytest.mark.parametrize(
    ("values", "settings", "kind", "names"),
    [
        (["b", "a", None, "b"], {}, "single", ("a", "b")),
        (["10", 2, 2.0], {}, "single", ("2", "10")),
        ([True, False], {}, "single", ("false", "true")),
        ([["a", "b"], [], "c"], {}, "multiple", ("a", "b", "c")),
        (["a; b", "b"], {"label_separator": ";"}, "multiple", ("a", "b")),
        (["0.5", 2], {}, "number", ("value",)),
        ([1, 5], {"label_type": "number"}, "number", ("value",)),
        ([1, 0], {"label_names": ["no", "yes"]}, "single", ("no", "yes")),
        ([[1, 0, 0], [1, 0, 1]], {}, "multiple", ("0", "1", "2")),
        (["1.5", "N/A", "2.25"], {}, "number", ("value",)),
        (["Arts, crafts", "Sport"], {}, "single", ("Arts, crafts", "Sport")),
    ],
)
def test_the_labels_decide_what_is_predicted(values, settings, kind, names):
    found = Labels.find(values, LabelFormat(**settings))
    assert (found.type, found.names) == (kind, names)


@pytest.mark.parametrize(
    ("values", "words"),
    [
        (["a", "a"], "needs two"),
        (["Billing", "billing"], "differ only in case"),
        (["a", "a|b", "b"], "label_separator='|'"),
        (["3,5", "4"], "decimal comma"),
    ],
)
def test_labels_that_are_unclear_are_refused(values, words):
    with pytest.raises(WorkloadError) as refusal:
        Labels.find(values, LabelFormat())
    assert words in str(refusal.value)


def test_a_list_of_flags_names_the_labels_that_are_set():
    flags = [[0, 0, 1], [True, False, True]]
    found = Labels.find(flags, LabelFormat(label_names=["a", "b", "c"]))
    assert [found.shown(found.target(one)) for one in flags] == ["c", "a, c"]

    of_model = Labels("multiple", ("a", "b", "c"), takes_ids=True)
    assert of_model.for_data(flags).target(flags[0]) == [2]
    assert of_model.for_data([[0, 1], [1]]).target([0, 1]) == [0, 1]


def rows(label_of):
    draw = random.Random(0)
    texts = dict.fromkeys("".join(draw.choices("abxyz", k=draw.randint(3, 7))) for _ in range(400))
    return [{"text": text, "label": label_of(text)} for text in texts]


TASKS = {
    "single": lambda text: "has a" if "a" in text else "has b" if "b" in text else "neither",
    "multiple": lambda text: [letter for letter in "ab" if letter in text],
    "number": lambda text: 0.5 + ("a" in text) + 2 * ("b" in text),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "more"),
    [
        ("single", {"model.peft.peft_type": "lora"}),
        ("multiple", {"model.strategy": "fsdp", "trainer.devices": 2, "model.train_batch_size": 8}),
        ("number", {}),
    ],
)
def test_a_causal_model_learns_each_kind_and_is_scored_as_scikit_learn_would(tmp_path, task, more):
    import numpy as np
    import peft
    import torch
    import transformers
    from sklearn import metrics as judge

    base, data = tiny_model(tmp_path / "base", byte_tokenizer(), initializer_range=0.1), rows(TASKS[task])
    # Some held-out labels are wrong, so that the scores are not all 1.
    held_out = [
        {**row, "label": data[n - 1]["label"]} if n % 4 == 0 else row for n, row in enumerate(data[:60])
    ]
    files = [
        write_lines(tmp_path / name, part) for name, part in (("a.jsonl", data[60:]), ("b.jsonl", held_out))
    ]
    own = {"hf_model_name_or_path": str(base), "data.train_dir": str(files[0]), "data.val_dir": str(files[1])}
    own |= {"optim.lr": 3e-3, "train_batch_size": 16}
    settings = {f"model.{key}": value for key, value in own.items()} | {"trainer.max_steps": 100, **more}
    train(tmp_path / "run", settings, warn_at=3)
    run = train(tmp_path / "run", settings)

    classes = transformers.AutoModelForSequenceClassification
    if "model.peft.peft_type" in more:
        model = peft.PeftModel.from_pretrained(classes.from_pretrained(base, num_labels=3), run.output)
        names = ["has a", "has b", "neither"]
    else:
        names = list((model := classes.from_pretrained(run.output)).config.id2label.values())
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.output)
    with torch.no_grad():
        logits = np.stack(
            [model(**tokenizer(row["text"], return_tensors="pt")).logits[0] for row in held_out]
        )
    wanted = [row["label"] for row in held_out]
    if task == "number":
        expected = {
            "mse": judge.mean_squared_error(wanted, logits),
            "pearson": np.corrcoef(wanted, logits[:, 0])[0, 1],
        }
    else:
        given = [names[n] for n in logits.argmax(1)] if task == "single" else logits > 0
        wanted = wanted if task == "single" else [[name in one for name in names] for one in wanted]
        expected = {
            "accuracy": judge.accuracy_score(wanted, given),
            "f1": judge.f1_score(wanted, given, average="macro"),
        }
    scored = results(
        run_stage(evaluate, LossSettings, tmp_path / "scores", run.output, data={"val_dir": str(files[1])})
    )["metrics"]
    for name, value in expected.items():
        assert run.figures(f"eval_{name}")[-1] == pytest.approx(value, abs=1e-4)
        assert scored[name] == pytest.approx(value, abs=1e-4)
    assert 0.65 < expected.get("accuracy", expected.get("pearson")) < 1


THINGS = {
    "billing": ("my invoice", "the refund", "this payment", "the monthly charge"),
    "delivery": ("my parcel", "the courier", "this shipment", "the tracking number"),
    "login": ("my password", "the sign-in page", "this account name", "the login code"),
}
COMPLAINTS = (
    "Please look at {}.",
    "Something is wrong with {}.",
    "I have a question about {}.",
    "Help with {}!",
)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["null", pytest.param("lora", marks=pytest.mark.campaign)])
def test_distilbert_learns_tickets_and_the_pipeline_names_the_labels_of_its_export(launcher, method):
    import transformers

    tickets = [
        f'"{form.format(thing)}",{label}'
        for label, things in THINGS.items()
        for thing, form in itertools.product(things, COMPLAINTS)
    ]
    launcher.write("tickets.csv", "\n".join(["Ticket,Team", *tickets]))
    run = launcher.online().launch(
        "stages=[training,evaluation,export]",
        "recipes=distilbert/classifier",
        "recipes.model.data.train_dir=tickets.csv",
        "recipes.model.data.columns={text: ticket, label: team}",
        "recipes.model.data.val_share=0.15",
        f"recipes.model.peft.peft_type={method}",
        f"recipes.model.optim.lr={1e-4 if method == 'null' else 2e-3}",
        "recipes.trainer.max_steps=25",
        "recipes.model.train_batch_size=8",
    )
    classify = transformers.pipeline("text-classification", run / "export/output")
    new = {
        "I was charged twice for the invoice": "billing",
        "where is my parcel": "delivery",
        "I lost my password": "login",
    }
    assert [found["label"] for found in classify(list(new))] == list(new.values())
    assert (
        results(run / "evaluation/output")["metrics"]["accuracy"]
        == metrics(run / "training")[-1]["eval_accuracy"]
        == 1
    )
    assert json.loads((run / "training/data.json").read_text())["records"] == 48
    assert asked(run / "training/output", "where is my parcel")["answer"] == "delivery"
