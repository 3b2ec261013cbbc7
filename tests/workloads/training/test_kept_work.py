"""Checkpoints outlive a passing read error, and ranks that write and read them unpickle nothing."""

import pytest

from tests.support import training_runs
from tests.support.training_runs import CHECKPOINTS, attempt, stage_config, train

pytestmark = pytest.mark.slow

SHORT = {"trainer.max_steps": 4, f"{CHECKPOINTS}.every_n_train_steps": 1, "trainer.limit_val_batches": 0}


def test_training_stops_while_its_checkpoints_cannot_be_read_and_then_goes_on_from_them(tmp_path):
    train(tmp_path, SHORT, warn_at=2)
    folders = sorted(tmp_path.glob("checkpoints/checkpoint-*"))
    assert len(folders) == 2
    for folder in folders:
        (folder / "optimizer").rename(folder / "aside")
    assert "is missing). All are kept" in train(tmp_path, SHORT, fails=True).log

    # A link to itself cannot be read even by root. The older checkpoint is whole again, and is not taken.
    (folders[0] / "aside").rename(folders[0] / "optimizer")
    (folders[1] / "optimizer").symlink_to("optimizer")
    log = train(tmp_path, SHORT, fails=True).log
    assert f"cannot read the checkpoint at {folders[1]}" in log and "Traceback" not in log

    (folders[1] / "optimizer").unlink()
    (folders[1] / "aside").rename(folders[1] / "optimizer")
    assert "checkpoint-2, after step 2" in train(tmp_path, SHORT).log


def training_without_pickles():
    from torch.distributed import distributed_c10d

    def refuse(*_):
        raise AssertionError("a rank unpickled what another sent")

    assert distributed_c10d._tensor_to_object
    distributed_c10d._tensor_to_object = refuse
    training_runs._training()


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_ranks_save_and_resume_without_pickles_and_write_each_piece_once(tmp_path, strategy):
    from safetensors import safe_open

    config = stage_config(SHORT | {"trainer.devices": 2, "model.strategy": strategy})
    attempt(tmp_path, config, training_without_pickles, warn_at=2)
    stored = 0
    for path in tmp_path.glob("checkpoints/checkpoint-2/weights/*.safetensors"):
        with safe_open(path, "pt") as file:
            stored += sum(file.get_tensor(name).numel() for name in file.keys())  # noqa: SIM118
    run = attempt(tmp_path, config, training_without_pickles)
    assert "after step 2" in run.log
    assert stored == sum(weight.numel() for weight in run.weights().values())
