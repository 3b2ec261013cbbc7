"""`clean` on a sweep whose files lie on a real cluster's volume."""

import json

import pytest

from launcher.agent import checkpoints
from launcher.verbs import control
from tests.support.sweeps import written_sweep
from tests.support.waiting import until

pytestmark = [pytest.mark.cluster, pytest.mark.campaign]

TRAINS = """
import json, os, pathlib, sys
from launcher.agent import checkpoints
folder = pathlib.Path(os.environ["LAUNCHER_CHECKPOINT_DIR"], "checkpoint-1")
output = pathlib.Path(os.environ["LAUNCHER_OUTPUT_DIR"])
for file in (folder / "weights/a", folder / "optimizer/a", output / "model.safetensors"):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(bytes(4096))
checkpoints.seal(folder, 1)
print(json.dumps({"step": 1, "eval_loss": int(sys.argv[1])}), file=open(os.environ["LAUNCHER_METRICS_FILE"], "a"))
"""


def test_it_frees_the_volume_and_the_objects_and_the_results_stay(k8s, launcher):
    sweep = written_sweep(
        launcher, *k8s.overrides(), *launcher.script(TRAINS), "training_cfg.script_args=2,1"
    )
    control.submit(sweep)
    assert control.wait(sweep).state == "succeeded"
    done = json.loads(launcher.cli("clean", sweep.folder, "--yes", "--json").stdout)
    loser, best = (k8s.volume / "results" / run.folder.name / "training" for run in sweep.runs)
    assert done["freed_bytes"] > 4 * 4096
    assert [*loser.glob("output/*"), *loser.glob("checkpoints/*")] == []
    assert (best / "output/model.safetensors").exists()
    [checkpoint] = checkpoints.complete(best / "checkpoints")
    assert not checkpoints.can_resume(checkpoint)
    assert until(lambda: not any(k8s.objects(each.folder) for each in (sweep, *sweep.runs)))
    runs = json.loads(launcher.cli("compare", sweep.folder, "--json").stdout)["runs"]
    assert [run["results"]["training.eval_loss"] for run in runs] == [2, 1]
