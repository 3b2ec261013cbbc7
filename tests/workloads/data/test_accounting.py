"""What a job says became of its records, and what it does when they change."""

import json
import os
import re
import shutil

import pytest

from tests.support.data_stages import TEXTS, jsonl, local_hub, run_stage, write_texts
from tests.support.file_server import COMMIT, serve

pytestmark = pytest.mark.slow

LONG = "the object of a class " * 30
SHORT_RUN = {"trainer.max_steps": 2, "model.train_batch_size": 2, "trainer.limit_val_batches": 1}
RECORDS = {
    "training": lambda number, more: {"prompt": f"{number}", "completion": f" yes {more}"},
    "dpo": lambda number, more: {"prompt": f"{number}", "chosen": f" yes {more}", "rejected": " no"},
    "rlhf_rm": lambda number, more: {"prompt": f"{number} {more}", "chosen": " yes", "rejected": " no"},
    "grpo": lambda number, more: {"prompt": f"{number} {more}"},
    "rlhf_ppo": lambda number, more: {"prompt": f"{number} {more}"},
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    from tests.support.finished_models import write_model

    return write_model(tmp_path_factory.mktemp("base"), max_position_embeddings=512)


def write(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def short(stage, count=40, start=0):
    return [RECORDS[stage](number, "") for number in range(start, start + count)]


def account(folder):
    found = json.loads((folder / "data.json").read_text())
    assert found["trained"] + found["held_out"] + found["dropped"] == found["records"]
    return found


def counts(folder):
    return [account(folder)[name] for name in ("records", "trained", "held_out", "dropped", "cut")]


@pytest.fixture
def attempt(launcher, base):
    """One attempt of a stage's job, always in the same folder."""
    from tests.support import rlhf_runs
    from tests.support.training_runs import train

    def run(stage, data, settings=(), model=base, **options):
        own = {
            **SHORT_RUN,
            "model.data.train_dir": str(data),
            "model.max_context_width": 48,
            **dict(settings),
        }
        if stage == "training":
            named = {"model.hf_model_name_or_path": str(model)} if model else {}
            return train(launcher.folder / "stage", own | named, **options)
        if stage == "rlhf_ppo":
            own["ppo.reward_model.hf_model_name_or_path"] = model
            del own["trainer.limit_val_batches"]
        if stage == "grpo":
            own["grpo.num_generations"] = 2
        return rlhf_runs.run_stage(launcher, stage, model, own, **options)

    return run


@pytest.mark.parametrize("stage", RECORDS)
def test_a_job_refuses_to_lose_95_of_100_records_and_names_a_width_that_fits(attempt, base, tmp_path, stage):
    from tokenizers import Tokenizer

    records = [RECORDS[stage](number, LONG if number >= 5 else "") for number in range(100)]
    data = write(tmp_path / "data.jsonl", records)
    weightless = shutil.copytree(
        base, tmp_path / "weightless", ignore=shutil.ignore_patterns("*.safetensors")
    )
    tokenizer = Tokenizer.from_file(str(base / "tokenizer.json"))
    ending = 12 if stage in ("grpo", "rlhf_ppo") else 1
    texts = (r["prompt"] + r.get("completion", r.get("chosen", "")) for r in records)
    longest = max(len(tokenizer.encode(text)) for text in texts) + ending

    refused = attempt(stage, data, model=weightless, fails=True)

    assert (
        "95 of 100 records" in refused.log and f"model.max_context_width={longest} would fit" in refused.log
    )
    (reason,) = account(refused.folder)["reasons"]
    assert (reason["reason"], reason["count"], reason["file"], reason["line"]) == ("too long", 95, data, 6)


def test_an_accepted_loss_is_counted_by_reason_and_again_from_the_cached_tokens(attempt, tmp_path):
    lost = [{"prompt": "a", "completion": LONG}, {"prompt": LONG, "completion": "a"}, {"text": " "}, {"x": 1}]
    data = write(tmp_path / "data.jsonl", [*short("training", 20), *lost])
    settings = {
        "model.data.val_dir": write(tmp_path / "held.jsonl", short("training", 9, start=50)),
        "model.data.skip_broken_lines": True,
        "model.data.max_lost_share": 0.2,
    }

    first = attempt("training", data, settings, warn_at=1)
    (tokens,) = first.folder.glob("tokens/*/train.arrow")
    before, written = account(first.folder), tokens.stat().st_mtime_ns
    (first.folder / "data.json").unlink()
    attempt("training", data, settings)

    assert counts(first.folder) == [33, 21, 9, 3, 1]
    assert {(r["fate"], r["reason"], r["line"]) for r in before["reasons"]} == {
        ("cut", "too long", 21),
        ("dropped", "too long", 22),
        ("dropped", "empty", 23),
        ("dropped", "broken", 24),
    }
    assert (account(first.folder), tokens.stat().st_mtime_ns) == (before, written)
    assert "line 21" in (first.folder / "warnings.txt").read_text()


def test_a_large_validation_file_does_not_hide_a_loss_of_training_records(attempt, tmp_path):
    same = {"prompt": "a", "chosen": " b", "rejected": " b"}
    data = write(tmp_path / "data.jsonl", [*short("dpo", 5), *[same] * 5])
    held_out = {"model.data.val_dir": write(tmp_path / "held.jsonl", short("dpo", 200, start=5))}

    assert re.search("5 of 10 training records.*equal sides", attempt("dpo", data, held_out, fails=True).log)


def test_trained_records_are_not_validated_on(attempt, tmp_path):
    data = write(tmp_path / "data.jsonl", short("training", 40))

    refused = attempt("training", data, {"model.data.val_dir": data}, fails=True)
    assert re.search(
        r"40 of 80 records.*also trained on.*stage\.model\.data\.max_lost_share=0.5", refused.log
    )

    held_out = write(tmp_path / "held.jsonl", short("training", 10, start=38))
    assert counts(attempt("training", data, {"model.data.val_dir": held_out}).folder) == [50, 40, 8, 2, 0]


def test_ppo_says_that_it_does_not_use_validation_files(attempt, tmp_path):
    write(tmp_path / "data/train.jsonl", short("rlhf_ppo", 8))
    write(tmp_path / "data/validation.jsonl", short("rlhf_ppo", 3, start=8))

    # It ends at the reward model, which is missing.
    stage = attempt("rlhf_ppo", tmp_path / "data", fails=True).folder

    assert counts(stage) == [11, 8, 3, 0, 0]
    assert "3 validation records are only held out" in (stage / "warnings.txt").read_text()


def test_edited_data_is_taken_while_nothing_is_trained(attempt, base, tmp_path):
    data = write(tmp_path / "data.jsonl", short("training", 10))
    model = shutil.copytree(base, tmp_path / "model")
    (model / "model.safetensors").unlink()
    attempt("training", data, {"model.data.val_share": 0}, model=model, fails=True)

    shutil.copy(base / "model.safetensors", model)
    write(tmp_path / "data.jsonl", short("training", 30))

    assert "30 training and 0" in attempt("training", data, {"model.data.val_share": 0}, model=model).log


@pytest.mark.parametrize("stage", ["training", "dpo"])
def test_edited_data_is_refused_after_a_checkpoint_but_a_new_copy_is_not(attempt, tmp_path, stage):
    records = short(stage)
    data = write(tmp_path / "data.jsonl", records)
    folder, stat = attempt(stage, data, warn_at=1).folder, os.stat(data)

    write(tmp_path / "data.jsonl", [*records[:-1], {**records[-1], "prompt": "xy"}])
    os.utime(data, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert os.stat(data).st_size == stat.st_size
    assert "the data has changed since" in attempt(stage, data, fails=True).log

    # As on SageMaker, where only the checkpoints come back, and the data is downloaded again.
    shutil.rmtree(folder / "tokens", ignore_errors=True)
    (folder / "data.json").unlink()
    assert "after step 1" in attempt(stage, write(tmp_path / "copy/data.jsonl", records)).log


def test_another_share_or_other_columns_are_refused_after_a_checkpoint(attempt, tmp_path):
    data = write(tmp_path / "data.jsonl", ({**record, "other": "no"} for record in short("training")))
    attempt("training", data, warn_at=1)

    for changed in ({"model.data.val_share": 0.5}, {"model.data.columns": {"completion": "other"}}):
        assert "the data has changed since" in attempt("training", data, changed, fails=True).log


def test_a_checkpoint_with_no_account_goes_on_whatever_it_loses(attempt, tmp_path):
    from launcher.agent import checkpoints

    data = write(tmp_path / "data.jsonl", (RECORDS["training"](number, LONG) for number in range(20)))
    longer = {"trainer.max_steps": 3}
    folder = attempt("training", data, {**longer, "model.data.max_lost_share": 1}, warn_at=1).folder
    checkpoint = folder / "checkpoints/checkpoint-1"
    for name in ("data.json", checkpoints.MANIFEST):
        (checkpoint / name).unlink()
    checkpoints.seal(checkpoint, 1)

    assert "does not record its data" in attempt("training", data, longer, warn_at=2).log
    last = attempt("training", data, longer)
    assert "after step 2" in last.log and "does not record" not in last.log


def test_data_at_an_address_is_read_again_and_not_missed_once_it_is_gone(attempt, tmp_path):
    with serve(tmp_path / "served") as server:
        url = server.put("data.jsonl", jsonl(TEXTS[:20]))
        attempt("training", url, model=None, warn_at=1)
        server.put("data.jsonl", jsonl(TEXTS[1:21]))
        assert "the data has changed since" in attempt("training", url, model=None, fails=True).log
        server.put("data.jsonl", jsonl(TEXTS[:20]))
        attempt("training", url, {"trainer.max_steps": 3}, model=None, warn_at=2)
        (tmp_path / "served/data.jsonl").unlink()
        assert (
            "going on with the tokens" in attempt("training", url, {"trainer.max_steps": 3}, model=None).log
        )


def test_a_hub_data_set_stays_at_the_commit_that_was_read_first(tmp_path):
    from launcher.settings.data_source import DataSource
    from launcher.workloads.data.hub import pinned, resolve_commits
    from launcher.workloads.data.records import Records

    shards = Records.open(DataSource(train_dir="owner/data")).shards
    with local_hub(tmp_path) as hub:
        hub.put("datasets/owner/data/train.jsonl", jsonl(["a"]))
        first, later = resolve_commits(shards, {}), resolve_commits(shards, {"owner/data@main": "earlier"})

    assert [pinned(shards, found)[0].reading.revision for found in (first, later)] == [
        COMMIT,
        "earlier",
    ]


def prepare(folder, data, **keys):
    from launcher.settings.data_preparation import DataPreparationSettings
    from launcher.workloads import data_preparation

    config = {
        "data": {"train_dir": str(data), **keys},
        "tokenizer": {"vocab_size": 300},
        "sequence_length": 48,
    }
    return run_stage(data_preparation.prepare, DataPreparationSettings, folder, config)


def test_preparation_refuses_a_large_loss_and_hands_its_account_to_training(attempt, tmp_path):
    from launcher.workloads.stage_run import WorkloadError

    write_texts(tmp_path / "data/a.jsonl", TEXTS[:20])
    second = write_texts(tmp_path / "data/b.jsonl", [*TEXTS[20:36], *[""] * 4])
    with pytest.raises(WorkloadError, match=r"4 of 40 records.*b\.jsonl, line 17.*data.max_lost_share=0.1\."):
        prepare(tmp_path / "prepared", tmp_path / "data")
    assert not (tmp_path / "prepared/output/dataset.json").exists()
    output = prepare(tmp_path / "prepared", tmp_path / "data", max_lost_share=0.1)

    stage = attempt("training", output, model=None, warn_at=1).folder

    assert counts(stage) == counts(output.parent) == [40, 34, 2, 4, 0]
    assert account(stage)["reasons"][0]["file"] == str(second)
    write_texts(second, TEXTS[40:60])
    prepare(tmp_path / "prepared", tmp_path / "data")
    assert "the data has changed since" in attempt("training", output, model=None, fails=True).log


def test_prepared_data_with_no_account_is_counted_from_its_report(attempt, tmp_path):
    output = prepare(tmp_path / "prepared", write_texts(tmp_path / "a.jsonl", [*TEXTS[:40], ""]))
    (output / "account.json").unlink()

    assert counts(attempt("training", output, model=None).folder) == [41, 38, 2, 1, 0]
