"""The report shows a handful of answers, as text."""

import json
import os
import re

import pytest

from launcher.agent.records import SAMPLES_FILE
from launcher.report.samples import sample_tables
from tests.cli.test_remarks import page_of, text_of

MARKUP = "</td><img src=x onerror=alert(1)> 日本語\u2028&amp;"


def jsonl(*lines):
    return "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)


def sample(step, answer, attempt=1, **more):
    return {"step": step, "attempt": attempt, "prompt": "2 + 2?", "answer": answer, **more}


def answers(folder):
    return {table.title: [each.answer for each in table.samples] for table in sample_tables(folder)}


@pytest.fixture
def stage(launcher):
    folder = launcher.dry_run(*launcher.script("")) / "training"
    (folder / "output").mkdir(exist_ok=True)
    return folder


def test_the_first_and_the_last_step_with_rewards_are_shown(stage, capsys):
    lines = [
        sample(0, "before", reward=None),
        sample(1, "five", reward=-1.5, reference="four", stopped=False),
        sample(1, "", reward=None, stopped=True),
        sample(5, "between", reward=0.5),
        sample(9, "four", reward=0),
        sample(10, "after"),
    ]
    (stage / SAMPLES_FILE).write_text(jsonl(*lines))
    assert (
        "Answers at step 1 Prompt Reference Answer Reward 2 + 2? four five cut off at the token limit -1.5 "
        "2 + 2? – (empty) – Answers at step 9 Prompt Answer Reward 2 + 2? four 0"
    ) in text_of(page_of(capsys, stage.parent))


def test_a_later_attempt_replaces_a_step_and_half_a_line_costs_only_itself(tmp_path):
    killed = jsonl(sample(1, "first"), sample(4, "lost"), sample(4, "half"))[:-9]
    resumed = jsonl(sample(4, "again", attempt=2), sample(4, "and again", attempt=2))
    (tmp_path / SAMPLES_FILE).write_text(f'[1]\n{{"step": "x"}}\n{killed}{resumed}{{"step": 5, "att')
    assert answers(tmp_path) == {"Answers at step 1": ["first"], "Answers at step 4": ["again", "and again"]}


def test_a_steps_many_answers_are_thinned_evenly(tmp_path):
    (tmp_path / SAMPLES_FILE).write_text(jsonl(*(sample(3, str(n)) for n in range(32))))
    assert answers(tmp_path) == {"Answers at step 3": ["0", "8", "16", "24"]}


def test_an_evaluations_answers_stand_beside_the_bases(stage, capsys):
    for prefix in ("", "base_"):
        lines = ({"prompt": f"p{n}", "reference": f"r{n}", "prediction": f"{prefix}a{n}"} for n in range(9))
        file = stage / f"output/{prefix}predictions.jsonl"
        file.write_text(jsonl(*lines))
        # It is sparse, and would take minutes to read.
        os.truncate(file, 1 << 36)
    text = text_of(page_of(capsys, stage.parent))
    for file in (stage / "output").iterdir():
        file.unlink()
    assert "Prompt Reference Answer The base's answer p0 r0 a0 base_a0 p1" in text
    assert re.findall(r"base_a\d", text) == [f"base_a{n}" for n in range(5)]


def test_an_answer_to_another_prompt_is_not_shown_as_the_bases(stage):
    (stage / "output/predictions.jsonl").write_text(jsonl(*({"prompt": p, "prediction": "a"} for p in "xyz")))
    (stage / "output/base_predictions.jsonl").write_text(
        jsonl(*({"prompt": p, "prediction": "b"} for p in "xq"))
    )
    (table,) = sample_tables(stage)
    assert [each.base_answer for each in table.samples] == ["b", None, None]


def test_text_stays_text_and_a_long_one_keeps_its_ends(stage, capsys):
    long = f"start {'x' * 1_000_000} end"
    (stage / SAMPLES_FILE).write_text(
        jsonl(sample(1, MARKUP, prompt=long, reference=MARKUP)), encoding="utf-8"
    )
    page = page_of(capsys, stage.parent)
    assert "<img" not in page
    assert text_of(page).count(" ".join(MARKUP.split())) == 2
    assert re.search(r"start x+ \[… 999,410 characters …\] x+ end", page)
    assert len(page) < 50_000
