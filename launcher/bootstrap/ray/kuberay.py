"""A RayJob's entry point lays out the run folder on the volume, and runs one stage on KubeRay's pods.

Its arguments are the folder that the ConfigMaps are mounted at, and the stage's folder.
"""

import json
import os
import sys
from pathlib import Path

import ray

from launcher.agent import contract, records
from launcher.bootstrap.k8s.start import lay_out
from launcher.bootstrap.ray.gang import Gang, StageError
from launcher.bootstrap.ray.layout import GANG_VARIABLE


def main() -> None:
    payload, stage_dir = map(Path, sys.argv[1:])
    spec = json.loads(os.environ[GANG_VARIABLE])
    variables = {
        # The gang is placed anew after a lost pod, so its agents must not wait for that pod themselves.
        contract.REJOIN_SECONDS: "0",
        "HF_HOME": os.environ.get("HF_HOME") or str(stage_dir.parents[1] / ".cache" / "huggingface"),
    }
    try:
        lay_out(payload, stage_dir.parent)
        (stage_dir / "logs").mkdir(exist_ok=True)
        ray.init(log_to_driver=False)
        gang = Gang(stage_dir, spec["nodes"], spec["bundle"], None, variables, lambda *_: None)
        succeeded = gang.run(spec["max_restarts"])
    except (StageError, OSError) as error:
        sys.exit(f"error: {error}")
    sys.exit(0 if succeeded else f"error: {(records.read_record(stage_dir) or {}).get('reason')}")
