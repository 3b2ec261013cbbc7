"""The parts that other training loops reuse."""

import time

import pytest

from launcher.agent import checkpoints, contract
from launcher.settings.training import TrainingSettings
from launcher.workloads.stage_run import StageRun, WorkloadError
from launcher.workloads.training.session import Session
from tests.support.training_runs import CHECKPOINTS, stage_config


def start(folder, overrides):
    return Session.start(StageRun(TrainingSettings.model_validate(stage_config(overrides)), folder))


def test_checkpoints_fall_due_by_steps_by_the_clock_and_at_the_end(tmp_path, monkeypatch):
    session = start(tmp_path, {f"{CHECKPOINTS}.every_n_train_steps": 4})

    assert [step for step in range(1, 11) if session.end_step(step, 10)] == [4, 8, 10]
    monkeypatch.setattr(time, "monotonic", lambda now=time.monotonic: now() + 1800)
    assert session.end_step(1, 10)


def test_a_warning_at_the_last_step_does_not_pause(tmp_path, monkeypatch):
    monkeypatch.setenv(contract.STOP_FILE, str(tmp_path))
    session = start(tmp_path, {f"{CHECKPOINTS}.save_top_k": 0})

    assert (session.end_step(9, 10), session.is_pausing) == (True, True)
    assert (session.end_step(10, 10), session.is_pausing) == (True, False)


def test_fewer_processes_than_planned_is_an_error(tmp_path):
    with pytest.raises(WorkloadError, match="planned for 2 processes, but 1 were started"):
        start(tmp_path, {"trainer.devices": 2})


@pytest.mark.slow
def test_a_trl_trainer_pauses_and_resumes_under_a_session(tmp_path, monkeypatch):
    from datasets import Dataset
    from transformers import AutoModelForSequenceClassification
    from trl import RewardConfig, RewardTrainer

    from launcher.workloads.training.managed_trainer import ManagedTrainer, trainer_arguments
    from launcher.workloads.training.starting_model import StartingModel
    from tests.support.training_runs import train, tuning

    class Reward(ManagedTrainer, RewardTrainer):
        pass

    def attempt(folder):
        session = start(folder, tuning(base) | {"trainer.max_steps": 4})
        origin = StartingModel.find(session)
        tokenizer = origin.tokenizer
        origin.config.num_labels = 1
        Reward(
            session=session,
            args=trainer_arguments(session, RewardConfig, validates=False, max_steps=4),
            model=origin.build(tokenizer, AutoModelForSequenceClassification),
            processing_class=tokenizer,
            train_dataset=Dataset.from_list(
                [{"chosen": f"yes {n}", "rejected": f"no {n}"} for n in range(24)]
            ),
        ).train_to_end()

    base = train(tmp_path / "base", {"trainer.max_steps": 1, "trainer.limit_val_batches": 0})
    for name in ("whole", "paused"):
        (tmp_path / name).mkdir()
    attempt(tmp_path / "whole")
    with monkeypatch.context() as warned:
        warned.setenv(contract.STOP_FILE, str(tmp_path))
        attempt(tmp_path / "paused")
    assert checkpoints.newest(tmp_path / "paused/checkpoints").name == "checkpoint-1"
    attempt(tmp_path / "paused")

    whole, paused = (
        (tmp_path / name / "output/model.safetensors").read_bytes() for name in ("whole", "paused")
    )
    assert whole == paused
