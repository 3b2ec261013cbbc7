"""What `clean` has removed is never taken by a later run, or by a restart."""

import pytest

from launcher import api
from launcher.agent import checkpoints, saved_work
from tests.support.finished_runs import SIZE, train, trained_run
from tests.support.local_verbs import verb
from tests.support.sweeps import written_sweep


def test_a_restart_does_not_take_a_checkpoint_without_its_optimiser(launcher):
    run = api.find(trained_run(launcher))
    assert api.clean(run, dry_run=True).freed_bytes == api.clean(run).freed_bytes == 2 * SIZE
    with pytest.raises(checkpoints.CheckpointError, match="optimiser's state is missing"):
        saved_work.resume_point(run.folder / "training/checkpoints", print)


def test_a_losing_point_is_neither_reused_nor_an_input(launcher):
    sweep = written_sweep(launcher, "recipes.model.optim.lr=1e-3,1e-2")
    for number, point in enumerate(sweep.points):
        train(point.run.folder / "training", eval_loss=number)
        (point.run.folder / "training/output/tokenizer.json").write_text("{}")
    api.clean(sweep)
    assert [each.results for each in api.compare(sweep)] == [{"training.eval_loss": n} for n in (0, 1)]
    loser = sweep.points[1].run.folder
    assert "`clean` has removed its weights" in verb(launcher.folder, "rerun", loser, "dry_run=true")
    assert "Reused from" in verb(launcher.folder, "rerun", sweep.folder, "dry_run=true")
    assert "`clean` has removed the weights" in launcher.refused("stages=[evaluation]", f"from_run={loser}")
