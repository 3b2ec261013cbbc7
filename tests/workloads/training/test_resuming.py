"""Checkpoints are whole or invisible, and an interrupted run loses nothing."""

import shutil

import pytest

from launcher.agent import contract
from tests.support.training_runs import CHECKPOINTS, train

pytestmark = pytest.mark.slow

# 22 examples, so the run crosses epochs; with dropout, so it needs its random state.
SHORT = {
    "trainer.max_steps": 8,
    "trainer.deterministic": True,
    "trainer.log_every_n_steps": 1,
    "model.config_overrides": {"attention_dropout": 0.3},
    "model.architecture.vocab_size": 300,
    f"{CHECKPOINTS}.every_n_train_steps": 2,
}


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    data = tmp_path_factory.mktemp("data") / "lines.txt"
    data.write_text("".join(f"line {n} holds the number {n * n}\n" for n in range(23)))
    return SHORT | {"model.data.train_dir": str(data), "model.data.concatenate": False}


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory, settings):
    return train(tmp_path_factory.mktemp("undisturbed"), settings)


def same_bits(first, second):
    expected = second.weights()
    return all(value.equal(expected[name]) for name, value in first.weights().items())


def test_only_the_newest_are_kept(undisturbed):
    assert undisturbed.checkpoints == ["checkpoint-6", "checkpoint-8"]


def test_a_damaged_checkpoint_falls_back_to_the_one_before(tmp_path, settings, undisturbed):
    train(tmp_path, settings, warn_at=5)
    root = tmp_path / "checkpoints"
    for name in ("checkpoint-final", "checkpoint-1000"):
        shutil.copytree(root / "checkpoint-5", root / name)
    (root / "checkpoint-1000/manifest.json").unlink()
    shard = next((root / "checkpoint-5/optimizer").iterdir())
    shard.write_bytes(shard.read_bytes()[:-1] + b"\x7f")

    run = train(tmp_path, settings)

    assert (
        f"checkpoint-5 is damaged or unfinished, and is passed over: optimizer/{shard.name} fails" in run.log
    )
    assert "checkpoint-4, after step 4" in run.log
    assert same_bits(run, undisturbed)


def test_a_disk_that_takes_no_more_gives_a_clear_error_and_loses_nothing(tmp_path, settings, undisturbed):
    train(tmp_path, settings, warn_at=3)

    full = train(tmp_path, settings, largest_file=100_000, fails=True)

    assert "The disk is full" in full.log
    assert "Traceback" not in full.log
    assert full.checkpoints == ["checkpoint-2", "checkpoint-3"]
    assert same_bits(train(tmp_path, settings), undisturbed)


def test_a_run_that_died_after_its_last_checkpoint_only_publishes(tmp_path, settings, undisturbed):
    shutil.copytree(undisturbed.folder / "checkpoints", tmp_path / "checkpoints")

    run = train(tmp_path, settings)

    assert run.figures("loss") == []
    assert run.figures("eval_loss") == undisturbed.figures("eval_loss")[-1:]
    assert same_bits(run, undisturbed)


def test_a_survivor_of_an_old_attempt_writes_nothing(tmp_path, settings):
    (tmp_path / contract.ATTEMPT_FILE).write_text("2")

    run = train(tmp_path, settings, env={contract.ATTEMPT: "1"}, fails=True)

    assert "attempt 1 has been replaced" in run.log
    assert [*tmp_path.glob("checkpoints/*"), *tmp_path.glob("output/*"), *tmp_path.glob("metrics*")] == []


def test_nodes_that_share_no_disk_resume_from_each_others_pieces(tmp_path, settings):
    sharded = settings | {"trainer.num_nodes": 2, "model.shard_degree": 2}
    expected = train(tmp_path / "shared", sharded)
    nodes = [tmp_path / "first", tmp_path / "second"]
    train(nodes[0], sharded, node_folders=nodes, warn_at=3)
    pieces = [sorted(path.name for path in node.glob("checkpoints/checkpoint-3/weights/*")) for node in nodes]
    assert len(pieces[0]) == len(pieces[1]) == 1
    assert pieces[0] != pieces[1]
    for path in (nodes[0] / "checkpoints/checkpoint-3").glob("*.json"):
        assert path.read_bytes() == (nodes[1] / path.relative_to(nodes[0])).read_bytes(), path.name

    run = train(nodes[0], sharded, node_folders=nodes)

    assert "after step 3" in run.log
    assert same_bits(run, expected)
    assert not (nodes[1] / "output").exists()


def test_a_larger_batch_goes_on_from_the_same_place_in_the_data(tmp_path, settings):
    by_epochs = settings | {"trainer.max_steps": None, "trainer.max_epochs": 2, "model.train_batch_size": 4}
    train(tmp_path, by_epochs, warn_at=5)

    run = train(tmp_path, by_epochs | {"model.train_batch_size": 8})

    # 44 examples: 20 were done, and 24 make three more steps.
    assert len(run.figures("loss")) == 8
    assert run.figures("epoch")[-1] == 2


def test_another_model_is_not_loaded_over(tmp_path, settings, undisturbed):
    shutil.copytree(undisturbed.folder / "checkpoints", tmp_path / "checkpoints")

    run = train(tmp_path, settings | {"model.architecture.num_hidden_layers": 1}, fails=True)

    assert "holds another model than the settings now describe" in run.log
    assert run.checkpoints == undisturbed.checkpoints


def test_a_diverged_run_stops_before_it_saves(tmp_path, settings):
    run = train(
        tmp_path, settings | {"model.optim.lr": 1e30, "model.optim.sched.warmup_steps": 0}, fails=True
    )

    assert "training has diverged" in run.log
    assert not run.output.exists()
