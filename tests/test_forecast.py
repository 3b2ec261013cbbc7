"""A launch refuses the data that its job would refuse, where it can tell."""

import json
import re
import subprocess
import sys
from contextlib import chdir

import pytest

from launcher import api
from launcher.agent import records
from launcher.config.compose import Collection
from launcher.verbs import launching, resuming
from tests.support.driver import ROOT
from tests.workloads.data.test_accounting import LONG, RECORDS, write
from validations.errors import ConfigError

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    from tests.support.finished_models import write_model

    return write_model(tmp_path_factory.mktemp("base"), max_position_embeddings=1024)


@pytest.fixture
def overrides(base, tmp_path):
    def of(stage, lines, *more):
        key = "recipes" if stage == "training" else stage
        chosen = (
            ["recipes=smollm2/135m_lora"] if key == "recipes" else [f"stages=[{key}]", f"{key}=tiny/default"]
        )
        if stage == "rlhf_ppo":
            chosen.append(f"{key}.ppo.reward_model.hf_model_name_or_path={base}")
        data = write(tmp_path / "data.jsonl", lines)
        own = (f"hf_model_name_or_path={base}", f"data.train_dir={data}", "max_context_width=48", *more)
        return [*chosen, "instance_type=cpu", *(f"{key}.model.{setting}" for setting in own)]

    return of


def launch(launcher, arguments):
    """A real launch, which stops short of submitting."""
    with chdir(launcher.folder):
        return launching.write(launching.draft(arguments, Collection()), arguments)


def lines(stage, count, is_long):
    return [RECORDS[stage](number, LONG if is_long(number) else "") for number in range(count)]


@pytest.mark.parametrize("stage", RECORDS)
def test_95_long_records_of_100_are_refused_before_the_queue(launcher, overrides, stage):
    data = lines(stage, 100, lambda number: number >= 5)
    with pytest.raises(ConfigError, match=r"95 of 100 records.*line 6.*max_lost_share=0\.95") as refusal:
        launch(launcher, overrides(stage, data))
    assert not launcher.results.exists()

    width = int(re.search(r"max_context_width=(\d+) would fit", str(refusal.value))[1])
    launch(launcher, overrides(stage, data, f"max_context_width={width}", "data.max_lost_share=0"))
    launch(launcher, overrides(stage, data, "data.max_lost_share=0.95"))
    with pytest.raises(ConfigError, match="too long"):
        launch(launcher, overrides(stage, data, f"max_context_width={width - 1}", "data.max_lost_share=0"))


def test_a_sample_refuses_only_what_chance_cannot_explain(launcher, overrides, monkeypatch):
    from launcher.planning.data import forecast

    monkeypatch.setattr(forecast, "_SAMPLED_CHARACTERS", 5000)
    launch(launcher, overrides("training", lines("training", 2000, lambda number: number < 100)))
    with pytest.raises(ConfigError, match="random sample of its 2000 records"):
        launch(launcher, overrides("training", lines("training", 2000, lambda number: number >= 100)))


def test_the_start_of_data_too_large_to_read_only_warns(launcher, overrides, monkeypatch):
    from launcher.planning.data import forecast

    monkeypatch.setattr(forecast, "_FIRST_CHARACTERS", 10_000)
    monkeypatch.setattr(forecast, "_MOST_CHARACTERS", 30_000)
    written = launch(launcher, overrides("training", lines("training", 2000, lambda number: number < 100)))

    assert any("only the job can count" in warning for warning in written.warnings)


def test_empty_documents_are_refused_with_no_tokenizer(launcher, tmp_path):
    data = write(tmp_path / "data.jsonl", [{"text": "a"}, {"text": ""}])
    with pytest.raises(ConfigError, match=r"1 of 2 records.*data_preparation\.data\.max_lost_share=0\.5"):
        launch(launcher, ["stages=[data_preparation]", f"data_preparation.data.train_dir={data}"])


def test_data_that_fits_is_checked_without_transformers(launcher, overrides):
    arguments = overrides("training", [{"prompt": "the " * 6, "completion": "the " * 6}] * 50)
    code = (
        "import sys; from launcher.verbs import launching; from launcher.config.compose import Collection;"
        "launching.write(launching.draft(sys.argv[1:], Collection()), []);"
        "print({'torch', 'transformers', 'tokenizers'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", code, *arguments, f"base_results_dir={launcher.results}"]

    assert subprocess.check_output(command, cwd=ROOT, text=True).strip() == "{'tokenizers'}"


def test_resume_refuses_edited_data_and_other_keys_once_there_is_a_checkpoint(launcher, overrides, tmp_path):
    from tests.support.training_runs import _training, attempt

    data = lines("training", 40, lambda number: False)
    written = launch(launcher, [*overrides("training", data), "recipes.trainer.max_steps=3"])
    stage = written.target.folder / "training"
    attempt(stage, written.plans[0].jobs[0].config, _training, warn_at=1)
    ended = {"number": 1, "outcome": "failed", "reason": "", "step": 1, "checkpoint": 1}
    records.write_record(stage, {"state": "failed", "reason": "", "attempts": [ended]})
    run = api.find(written.target.folder)

    for typed in ("val_share=0.5", "columns={prompt:completion,completion:prompt}"):
        with pytest.raises(ConfigError, match="checkpoint"):
            resuming.reopen(run, [f"recipes.model.data.{typed}"], [])
    write(tmp_path / "data.jsonl", data[1:])
    with pytest.raises(ConfigError, match="it had 40 records, and now has 39"):
        resuming.reopen(run, [], [])
    (tmp_path / "data.jsonl").write_text("".join(json.dumps(line) + "\r\n\r\n" for line in data))
    assert resuming.reopen(run, [], [])
