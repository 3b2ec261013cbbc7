"""On real Slurm, whose jobs have no network: what they need from the hub is fetched before they are queued."""

import json
import os

import pytest

from tests.support.finished_models import write_model
from tests.support.hub_mirror import APPROVED, COMMIT, mirroring

pytestmark = pytest.mark.cluster

NO_NETWORK = """#!/bin/sh\nexec unshare --net sh -c 'ip link set lo up && exec "$@"' sh "$@"\n"""
TUNING = ("cluster=slurm", "stages=[peft]", "peft=tiny/default", "peft.trainer.max_steps=2")


@pytest.fixture
def hub(launcher):
    model = write_model(launcher.folder / "hub/model")
    for name in ("pytorch_model.bin", "onnx/model.onnx", "original/consolidated.pth"):
        launcher.write(f"hub/model/{name}", "another form of the weights")
    for split, count in (("train", 60), ("test", 7)):
        rows = (json.dumps({"text": f"{split} line {n} of the data"}) + "\n" for n in range(count))
        launcher.write(f"hub/data/{split}.jsonl", "".join(rows))
    repositories = {"lab/model": model, "lab/gated": model, "datasets/lab/data": launcher.folder / "hub/data"}
    with mirroring(
        repositories | {"meta-llama/Llama-2-7b-hf": model}, ("lab/gated", "meta-llama/Llama-2-7b-hf")
    ) as hub:
        launcher.online().env |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(launcher.folder / "cache")}
        yield hub


def test_a_hub_model_is_scored_and_tuned_on_hub_data_with_no_network(launcher, slurm, hub):
    (wrapper := launcher.write("no-network", NO_NETWORK)).chmod(0o755)
    run = launcher.launch(
        *(*TUNING, f"cluster.srun_args=[{wrapper}]", "stages=[peft,evaluation]", "evaluation=generic/loss"),
        *("peft.model.hf_model_name_or_path=lab/model", "peft.model.data.train_dir=lab/data"),
        "peft.model.data.val_split=test",
    )
    fetched, asked = sorted(hub.downloads), hub.requests
    launcher.cli("wait", run)

    assert hub.requests == asked
    stages = launcher.stages(run)
    data = stages["peft"]["data"]
    assert (data["trained"], data["held_out"]) == (60, 7)
    assert json.loads((run / "peft/output/provenance.json").read_text())["base"]["commit"] == COMMIT
    assert stages["evaluation"]["results"]["loss"] == pytest.approx(
        stages["peft"]["metrics"]["eval_loss"], 1e-4
    )
    assert "lab/model/model.safetensors" in fetched and len(set(fetched)) == len(fetched)
    assert not [name for name in fetched if name.endswith((".bin", ".onnx", ".pth"))]


@pytest.mark.parametrize(
    ("name", "words"), [("lab/gated", "has no access yet"), ("lab/modle", "does not serve it")]
)
def test_a_model_that_no_job_would_get_is_refused_before_the_queue(launcher, slurm, hub, name, words):
    before = slurm.run("squeue", "--noheader", "--states=all", "--format=%i")
    refusal = launcher.cli(*TUNING, f"peft.model.hf_model_name_or_path={name}", expect=2).stderr
    assert words in refusal and "`submit` it later" in refusal and "Traceback" not in refusal
    assert slurm.run("squeue", "--noheader", "--states=all", "--format=%i") == before


def test_a_cache_without_room_is_named_before_anything_is_downloaded(launcher, slurm, hub):
    (cache := launcher.folder / "cache").mkdir()
    launcher.write("hub/model/model.safetensors", os.urandom(3 << 20))
    slurm.run("mount", "-t", "tmpfs", "-o", "size=2m", "small", cache)
    try:
        refusal = launcher.cli(*TUNING, "peft.model.hf_model_name_or_path=lab/model", expect=2).stderr
    finally:
        slurm.run("umount", cache)
    assert "has no room for lab/model" in refusal and "lab/model/model.safetensors" not in hub.downloads


def test_a_token_that_is_not_approved_is_refused_for_any_cluster(launcher, hub):
    launch = ("recipes=llama/7b_finetune", "cluster=k8s", "cluster.allow_ephemeral_results=true")
    nowhere = {"KUBECONFIG": "/dev/null"}
    refusal = launcher.cli(*launch, expect=2, env={**nowhere, "HF_TOKEN": "hf_waiting0123456789"}).stderr
    assert "does not let this token read it" in refusal
    launcher.cli(*launch, expect=3, env={**nowhere, "HF_TOKEN": APPROVED})
