"""Renders the files of a sweep's folder: one sequencer for all its runs, and submit.sh."""

import json
from dataclasses import replace

from launcher.bootstrap.k8s.chains import SWEEP_KEY
from launcher.clusters.k8s.manifests import documents
from launcher.clusters.k8s.names import CONFIG_MAP, SEQUENCER, SWEEP_FILE, Names
from launcher.clusters.k8s.pods import PAYLOAD_DIR, Pods
from launcher.clusters.k8s.sequencing import Sequencing
from launcher.clusters.k8s.settings import KubernetesSettings
from launcher.clusters.k8s.storage import Storage
from launcher.clusters.whole_sweeps import plans_of, sweep_script
from launcher.plan import SweepPlan


def render_sweep(settings: KubernetesSettings, sweep: SweepPlan) -> dict[str, str]:
    plans, own = plans_of(sweep), Names(sweep.folder.name)
    sequencing = Sequencing(settings, own)
    shared = sweep.shared and sequencing.chain(sweep.shared)
    first = [{"name": stage["name"], "path": stage["path"]} for stage in shared["stages"]] if shared else []
    points = [sequencing.chain(plan) for plan in sweep.points]
    told = {
        "format": 1,
        "name": own.of_part(SEQUENCER),
        "cap": sweep.max_parallel,
        "runs": [plan.run_id for plan in plans],
        "shared": shared,
        "points": [point | {"after": point["after"] + first} for point in points],
    }
    pods = Pods(Storage(settings, replace(plans[0], run_id=sweep.folder.name)))
    parts = {"files": [CONFIG_MAP.new(own.metadata(settings, "files"))]}
    parts |= sequencing.parts(plans, pods.sequencer(f"{PAYLOAD_DIR}/{SWEEP_KEY}", "files"))
    files = {f"k8s/{part}.yaml": documents(objects) for part, objects in parts.items()}
    return files | {SWEEP_FILE: json.dumps(told) + "\n", "submit.sh": sweep_script("k8s", sweep)}
