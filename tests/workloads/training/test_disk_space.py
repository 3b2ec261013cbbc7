"""Training starts only if the disk has room, held against what the same run really writes."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import yaml

from launcher.agent import checkpoints
from launcher.agent.causes import cause_of
from launcher.workloads import models
from launcher.workloads.stage_run import WorkloadError
from tests.support.driver import ROOT
from tests.support.file_server import serve
from tests.support.finished_models import write_model
from tests.support.trained_here import tune
from tests.support.training_runs import CHECKPOINTS, stage_config

pytestmark = pytest.mark.slow

EACH_STEP = {f"{CHECKPOINTS}.every_n_train_steps": 1, f"{CHECKPOINTS}.save_top_k": 2}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("base"), hidden_size=128, intermediate_size=512)


def used(folder):
    return sum(file.stat().st_size for file in folder.glob("[co]*/**/*") if file.is_file())


def on_a_disk(monkeypatch, folder, size):
    usage = shutil.disk_usage(folder.parent)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=int(size) - used(folder)))


def test_it_refuses_just_the_disks_that_the_run_would_fill(base, tmp_path, monkeypatch):
    sizes, prune = [], checkpoints.prune
    with monkeypatch.context() as patch:
        patch.setattr(
            checkpoints, "prune", lambda root, *rest: (sizes.append(used(root.parent)), prune(root, *rest))
        )
        tune(tmp_path / "roomy", base, settings=EACH_STEP)
    folder, peak = tmp_path / "training", max(sizes)

    on_a_disk(monkeypatch, folder, 0.8 * peak)
    with monkeypatch.context() as patch, pytest.raises(WorkloadError, match="is full") as refusal:
        patch.setattr(models, "load_weights", lambda *_, **__: pytest.fail("the weights were loaded"))
        tune(folder, base, settings=EACH_STEP)
    assert (cause_of(str(refusal.value)).name, cause_of(str(refusal.value)).tries) == ("disk_full", 1)

    on_a_disk(monkeypatch, folder, peak)
    shutil.rmtree(tune(folder, base, settings=EACH_STEP).output)
    # The checkpoints that it goes on from make way for the new ones.
    longer = EACH_STEP | {"trainer.max_steps": 8}
    on_a_disk(monkeypatch, folder, 0.95 * peak)
    with pytest.raises(WorkloadError, match="is full"):
        tune(folder, base, settings=longer)
    on_a_disk(monkeypatch, folder, peak)
    assert tune(folder, base, settings=longer).checkpoint.name == "checkpoint-8"


def test_an_adapter_needs_room_only_for_itself(base, tmp_path, monkeypatch):
    folder = tmp_path / "training"
    on_a_disk(monkeypatch, folder, 1000)
    with pytest.raises(WorkloadError, match="is full"):
        tune(folder, base, "lora")
    on_a_disk(monkeypatch, folder, 2 * (base / "model.safetensors").stat().st_size)
    assert (tune(folder, base, "lora").output / "adapter_config.json").exists()


def test_weights_that_would_not_fit_are_not_downloaded(tmp_path):
    model = write_model(tmp_path / "hub/team/model")
    config = json.loads((model / "config.json").read_text())
    # Its weights would take 200 TB.
    sizes = {"hidden_size": 2**16, "intermediate_size": 2**19, "num_hidden_layers": 1000}
    (model / "config.json").write_text(json.dumps(config | sizes))
    with serve(tmp_path / "hub") as hub:
        run = tmp_path / "training"
        run.mkdir()
        settings = {"model.hf_model_name_or_path": "team/model", "model.peft.peft_type": "lora"}
        (run / "config.yaml").write_text(yaml.safe_dump(dict(stage_config(settings))))
        variables = {
            "HF_ENDPOINT": hub.url,
            "HF_HOME": str(tmp_path / "cache"),
            "LAUNCHER_STAGE_DIR": str(run),
        }
        command = [sys.executable, "-m", "launcher.workloads.training"]
        done = subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True)
    assert "with the download" in done.stderr
    assert not any("safetensors" in path for path in hub.asked)
