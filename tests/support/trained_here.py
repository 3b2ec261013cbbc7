"""Trains in this process, and keeps what the live model computed, to hold stored copies against."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import yaml

from launcher.settings.rlhf import RewardModelSettings
from launcher.settings.training import TrainingSettings
from launcher.workloads.rlhf import reward_training
from launcher.workloads.stage_run import StageRun
from launcher.workloads.training import supervised
from launcher.workloads.training.session import Session
from tests.support.training_runs import stage_config

IDS = torch.randint(4, 300, (24, 12), generator=torch.Generator().manual_seed(0))
"""Other tokens than the launcher's own test rows."""


@torch.no_grad()
def outputs(model):
    found = model.eval()(input_ids=IDS, attention_mask=torch.ones_like(IDS)).logits.float()
    return found[:, -IDS.shape[1] :].log_softmax(-1) if found.dim() == 3 else found


def distance(first, second):
    return float((first - second).square().mean().sqrt())


@dataclass
class Live:
    folder: Path
    before: Any = None
    after: Any = None

    @property
    def output(self):
        return self.folder / "output"

    @property
    def checkpoint(self):
        return max((self.folder / "checkpoints").glob("checkpoint-*"))

    def lost_share(self, model):
        """How far a model is from the trained one, as a share of the way that training went."""
        return distance(outputs(model), self.after) / distance(self.before, self.after)


def tune(folder, base, method=None, settings=None, *, reward=False):
    """`settings` are dotted keys over a few quick steps."""
    data = "preferences" if reward else "completions"
    own = {
        "model.hf_model_name_or_path": str(base),
        "model.data.train_dir": f"builtin:python_reference_{data}",
        "model.data.max_lost_share": 1,
        "model.max_context_width": 40,
        "model.peft.peft_type": method,
        "model.optim.lr": 0.02,
        "trainer.max_steps": 4,
        "trainer.limit_val_batches": 0,
    }
    config, live = stage_config(own | (settings or {})), Live(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.yaml").write_text(yaml.safe_dump(dict(config)))
    restore, finish = Session.restore, Session.finish

    def note_start(session, model, *arguments):
        live.before = outputs(model)
        model.train()
        restore(session, model, *arguments)

    def note_end(session, model, tokenizer):
        live.after = outputs(model)
        finish(session, model, tokenizer)

    kind, workload = (RewardModelSettings, reward_training) if reward else (TrainingSettings, supervised)
    with mock.patch.multiple(Session, restore=note_start, finish=note_end):
        workload.train(StageRun(kind.model_validate(config), folder))
    return live
