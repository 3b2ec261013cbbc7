"""`clean`: what it frees, what it refuses, and that what is left still works."""

import errno
import json
import os
import pty
import shutil
from pathlib import Path

import pytest

from launcher.agent import checkpoints
from launcher.clusters.local import LocalCluster
from launcher.runs.run import Run
from launcher.verbs import cleaning, cleaning_parts, resuming
from tests.support.finished_runs import SIZE, end, files_in, train, trained_run, trained_sweep
from tests.support.local_verbs import verb
from tests.support.sweeps import with_shared_stage, written_sweep

CHECKPOINT = "training/checkpoints/checkpoint-5"
MODEL = "training/output/model.safetensors"


def cleaned(launcher, *arguments):
    return json.loads(verb(launcher.folder, "clean", *arguments, "--yes", "--json"))


def refusal(launcher, *arguments):
    """Returns the message of a call that must leave every file as it is."""
    before = files_in(launcher.results)
    message = verb(launcher.folder, "clean", *arguments, expect=2, typed="yes\n")
    assert files_in(launcher.results) == before
    return message


def is_only_a_model(checkpoint):
    return checkpoints.damage(checkpoint) is None and not checkpoints.can_resume(checkpoint)


def test_it_frees_the_optimiser_and_the_tokens_and_then_the_checkpoints(launcher):
    run = trained_run(launcher)
    before = files_in(run)
    assert checkpoints.can_resume(run / CHECKPOINT)
    assert "Add --yes" in refusal(launcher, run)
    assert cleaned(launcher, run)["freed_bytes"] == 2 * SIZE
    assert before.keys() - files_in(run).keys() == {
        f"{CHECKPOINT}/optimizer/a.safetensors",
        "training/tokens/0123456789ab/train.arrow",
    }
    assert is_only_a_model(run / CHECKPOINT)
    assert "nothing to free" in verb(launcher.folder, "clean", run)
    cleaned(launcher, run, "--checkpoints")
    assert (os.listdir(run / "training/checkpoints"), (run / MODEL).read_bytes()) == ([], before[MODEL])


@pytest.mark.slow
def test_on_a_terminal_it_asks_and_looks_again_after_the_answer(launcher):
    run = trained_run(launcher)

    def answered(answer, meanwhile=lambda: None):
        ours, theirs = pty.openpty()
        process = launcher.start("clean", run, stdin=theirs)
        assert process.stderr.read(13) == "Delete these?"
        meanwhile()
        os.write(ours, answer)
        assert "this frees 8.0 KiB" in process.communicate()[0]
        os.close(ours)
        os.close(theirs)
        return process.returncode, checkpoints.can_resume(run / CHECKPOINT)

    assert answered(b"\n") == (0, True)
    follower = ("training_cfg.run.name=follower", f"after={run}", *launcher.script(""))
    assert answered(b"y\n", lambda: launcher.dry_run(*follower)) == (2, True)
    shutil.rmtree(next(launcher.results.glob("follower-*")))
    assert answered(b"y\n") == (0, False)


def test_hard_links_free_nothing_until_the_last_goes_and_the_other_run_stays_whole(launcher):
    first, second = trained_run(launcher), trained_run(launcher)
    shutil.rmtree(second / CHECKPOINT)
    shutil.copytree(first / CHECKPOINT, second / CHECKPOINT, copy_function=os.link)
    assert cleaning.survey([Run.open(first), Run.open(second)], False).freed_bytes == 3 * SIZE
    before = files_in(second)
    optimizer, _ = cleaned(launcher, first)["files"]
    assert (optimizer["freed_bytes"], optimizer["shared_bytes"]) == (0, SIZE)
    assert files_in(second) == before
    assert cleaned(launcher, second)["freed_bytes"] == 2 * SIZE


def test_what_a_resume_needs_is_refused(launcher):
    assert "not been submitted" in refusal(launcher, launcher.dry_run(*launcher.script("")), "--yes")
    failed = trained_run(launcher, state="failed")
    assert "`resume` needs to go on with training" in refusal(launcher, failed, "--checkpoints", "--yes")
    with resuming.lock(Run.open(run := trained_run(launcher))):
        assert "being resumed" in refusal(launcher, run, "--yes")
    half = launcher.dry_run("pipeline=tiny")
    end(half / "data_preparation")
    train(half / "training")
    assert "it is running" in refusal(launcher, half, "--yes")
    end(half / "evaluation", "failed")
    verb(launcher.folder, "clean", half, "--checkpoints", "--yes", expect=2)
    assert is_only_a_model(half / CHECKPOINT)


@pytest.mark.parametrize("naming", ["after", "taken", "path", "link"])
def test_a_run_that_an_unfinished_one_names_is_refused_until_that_succeeds(launcher, naming):
    run, script = trained_run(launcher), launcher.script("")
    (launcher.folder / "latest").symlink_to(run)
    ways = {"after": f"after={run}", "path": f"env_vars.M={run / CHECKPOINT}"}
    other = launcher.dry_run(
        *script,
        ways.get(naming, f"env_vars.M={launcher.folder}/{'latest' if naming == 'link' else 'no'}/training"),
    )
    if naming == "taken":
        spec = json.loads((other / "training/job.json").read_text())
        spec["taken"] = {"from_training": {"run": run.name, "folder": str(run), "stage": "training"}}
        (other / "training/job.json").write_text(json.dumps(spec))
    assert f"{other.name} names it" in refusal(launcher, run, "--yes")
    end(other / "training", "failed")
    assert f"{other.name} names it" in refusal(launcher, run, "--yes")
    end(other / "training")
    assert cleaned(launcher, run)["freed_bytes"] == 2 * SIZE


def test_only_the_best_point_and_an_adapters_base_keep_their_weights(launcher):
    figures = {"eval_loss": 2}, {"eval_loss": 1}, {"eval_loss": 3}, {"eval_loss": 0, "state": "failed"}
    sweep = trained_sweep(launcher, *figures)
    loser, best, base, failed = (point.run.folder for point in sweep.points)
    adapter = json.dumps({"base_model_name_or_path": str(base / "training/output")})
    launcher.write(trained_run(launcher) / "training/output/adapter_config.json", adapter)
    notes, untouched = launcher.write(loser / "training/output/notes.txt", "mine"), files_in(failed)
    whys = {Path(kept["run_dir"]): kept["why"] for kept in cleaned(launcher, sweep.folder)["kept"]}
    assert "the best of 3 by eval_loss" in whys[best]
    assert "as its base" in whys[base]
    assert (list((loser / "training/output").iterdir()), (loser / CHECKPOINT).exists()) == ([notes], False)
    assert all((run / MODEL).exists() and is_only_a_model(run / CHECKPOINT) for run in (best, base))
    assert files_in(failed) == untouched
    assert "eval_loss 2" in verb(launcher.folder, "status", sweep.folder)


def test_no_weights_go_on_the_word_of_a_training_loss(launcher):
    sweep = trained_sweep(launcher, {"loss": 2}, {"loss": 1})
    assert "held-out figure" in cleaned(launcher, sweep.folder)["kept"][0]["why"]
    assert all((point.run.folder / MODEL).exists() for point in sweep.points)


def test_a_shared_run_is_left_whole(launcher):
    sweep = written_sweep(launcher, *with_shared_stage(launcher, "a,b"))
    train(sweep.shared.folder / "data_preparation")
    for number, point in enumerate(sweep.points):
        (point.run.folder / "data_preparation").symlink_to(sweep.shared.folder / "data_preparation")
        train(point.run.folder / "custom", eval_loss=number)
    before = files_in(sweep.shared.folder)
    assert "share it" in refusal(launcher, sweep.shared.folder, "--yes")
    assert cleaned(launcher, sweep.folder, "--checkpoints")["freed_bytes"] > 7 * SIZE
    assert files_in(sweep.shared.folder) == before


@pytest.mark.parametrize("user", ["adapter", "link"])
def test_a_checkpoint_that_a_finished_run_loads_stays(launcher, user):
    run, other = trained_run(launcher), trained_run(launcher)
    if user == "adapter":
        base = json.dumps({"base_model_name_or_path": str(run / CHECKPOINT)})
        launcher.write(other / "training/output/adapter_config.json", base)
    else:
        (run / "training/output/best").symlink_to("../checkpoints/checkpoint-5")
    assert "the checkpoints of training" in cleaned(launcher, run, "--checkpoints")["kept"][0]["why"]
    assert is_only_a_model(run / CHECKPOINT)


def test_it_follows_the_links_of_exp_dir_and_no_others(launcher):
    run = launcher.dry_run(f"recipes.exp_manager.exp_dir={launcher.folder}/disk")
    storage = launcher.folder / "disk" / run.name / "training"
    for name in ("output", "checkpoints"):
        (storage / name).mkdir(parents=True)
        (run / "training" / name).symlink_to(storage / name)
    train(run / "training")
    precious = launcher.write("precious/optimizer/a.safetensors", "keep")
    (storage / "checkpoints/checkpoint-9").symlink_to(precious.parents[1])
    for copy in (run.with_name("copy"), launcher.folder / "elsewhere" / run.name):
        shutil.copytree(run, copy, symlinks=True)
        assert "leads out of the run" in cleaned(launcher, copy, "--checkpoints")["kept"][0]["why"]
        shutil.rmtree(copy)
    assert cleaned(launcher, run)["freed_bytes"] == 2 * SIZE
    cleaned(launcher, run, "--checkpoints")
    assert (os.listdir(storage / "checkpoints"), os.listdir(precious.parents[1])) == ([], ["optimizer"])
    (run / "training/checkpoints").unlink()
    (run / "training/checkpoints").symlink_to(precious.parent)
    cleaned(launcher, run, "--checkpoints")
    assert precious.read_text() == "keep"


@pytest.mark.parametrize("flags", [[], ["--checkpoints"]])
def test_cut_short_at_any_file_it_leaves_no_false_checkpoint_and_can_be_repeated(
    launcher, monkeypatch, flags
):
    whole, unlink = trained_run(launcher), os.unlink
    for count in range(100):
        run, calls = shutil.copytree(whole, launcher.folder / str(count) / "run"), iter(range(100))

        def interrupted(path, count=count, calls=calls, **options):
            if next(calls) == count:
                raise KeyboardInterrupt
            unlink(path, **options)

        with monkeypatch.context() as patch:
            patch.setattr(os, "unlink", interrupted)
            try:
                cleaning.carry_out(cleaning.survey([Run.open(run)], bool(flags)))
                break
            except KeyboardInterrupt:
                pass
        assert not checkpoints.is_sealed(run / CHECKPOINT) or checkpoints.damage(run / CHECKPOINT) is None
        cleaned(launcher, run, *flags)
        assert len(list(run.rglob("*.safetensors"))) == (1 if flags else 2)
    assert 3 < count < 99


def test_it_works_on_a_full_disk(launcher, monkeypatch):
    run, write = trained_run(launcher), cleaning_parts.write_json

    def write_if_there_is_room(*arguments):
        if (run / CHECKPOINT / "optimizer").exists():
            raise OSError(errno.ENOSPC, "No space left on device")
        write(*arguments)

    monkeypatch.setattr(cleaning_parts, "write_json", write_if_there_is_room)
    assert cleaned(launcher, run)["freed_bytes"] == 2 * SIZE
    assert is_only_a_model(run / CHECKPOINT)


def test_a_back_end_with_its_own_storage_is_asked_or_said_to_be_out_of_reach(launcher, monkeypatch):
    run, objects = trained_run(launcher), ["job/training"]
    stored = shutil.copytree(run, launcher.folder / "stored")
    shutil.rmtree(run / "training/checkpoints")
    monkeypatch.setattr(LocalCluster, "shares_files", False)
    assert f"They lie in the folder {run.name}" in cleaned(launcher, run)["kept"][0]["why"]
    methods = {
        "stored_sizes": lambda _, run, globs: {
            str(p.relative_to(stored)): 7 for g in globs for p in stored.glob(g)
        },
        "remove_stored": lambda _, run, paths: [shutil.rmtree(stored / path) for path in paths],
        "leftovers": lambda _, run: list(objects),
        "remove_leftovers": lambda _, run: objects.clear(),
    }
    for name, method in methods.items():
        monkeypatch.setattr(LocalCluster, name, method)
    done = cleaned(launcher, run)
    assert (done["freed_bytes"], done["objects"][0]["names"], objects) == (14, ["job/training"], [])
    assert is_only_a_model(stored / CHECKPOINT)
    end(launcher.dry_run(*launcher.script(""), f"env_vars.BASE=/volume/{run.name}/{CHECKPOINT}") / "training")
    assert "may hold an adapter" in refusal(launcher, run, "--checkpoints", "--yes")
    assert (stored / CHECKPOINT).exists()


@pytest.mark.slow
def test_what_is_left_of_a_real_training_answers_as_before(launcher):
    run = launcher.launch("recipes.trainer.max_steps=2", "recipes.trainer.limit_val_batches=1")

    def answer(*more):
        return json.loads(verb(run, "chat", run, "--prompt", "The", "--json", *more))

    before = answer("--checkpoint", "last")
    assert [part["kind"] for part in cleaned(launcher, run)["files"]] == ["optimizer", "tokens"]
    assert is_only_a_model(run / "training/checkpoints/checkpoint-2")
    assert answer("--checkpoint", "last") == before
    cleaned(launcher, run, "--checkpoints")
    assert answer() == before
    assert "eval_loss" in verb(run, "status", run)
