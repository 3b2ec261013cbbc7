"""Renders the files of a sweep's folder: one sequencer and one prefetch Job for all its runs, and submit.sh."""

import json
from dataclasses import replace

from launcher.bootstrap.k8s.chains import SWEEP_KEY
from launcher.clusters.k8s import prefetching
from launcher.clusters.k8s.manifests import documents
from launcher.clusters.k8s.names import CONFIG_MAP, PREFETCH, SECRET, SEQUENCER, SWEEP_FILE, Names
from launcher.clusters.k8s.pods import PAYLOAD_DIR, Pods
from launcher.clusters.k8s.sequencing import Sequencing
from launcher.clusters.k8s.settings import KubernetesSettings
from launcher.clusters.k8s.storage import Storage
from launcher.clusters.prefetch_list import secrets_for_fetching
from launcher.clusters.whole_sweeps import plans_of, sweep_script
from launcher.plan import Plan, SweepPlan


def render_sweep(settings: KubernetesSettings, sweep: SweepPlan) -> dict[str, str]:
    plans, own = plans_of(sweep), Names(sweep.folder.name)
    fetching = _fetching_together(settings, plans)
    # The stages with accelerators say which taints the helpers must tolerate, and a shared run may have none.
    model = next(iter(fetching), sweep.points[0])
    pods = Pods(Storage(settings, replace(model, run_id=sweep.folder.name)))
    sequencing = Sequencing(pods, plans, prefetches=bool(fetching))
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
        "fetching": [plan.run_id for plan in fetching],
        "secrets_for_fetching": secrets_for_fetching(model.to_run),
        **sequencing.helpers(),
    }
    parts = {"files": [CONFIG_MAP.new(own.metadata(settings, "files"))]}
    if fetching:
        parts |= {
            "secrets": [SECRET.new(own.metadata(settings, "secrets"))],
            PREFETCH: [prefetching.job(pods)],
        }
    parts |= sequencing.parts(pods.sequencer(f"{PAYLOAD_DIR}/{SWEEP_KEY}", "files"))
    files = {f"k8s/{part}.yaml": documents(objects) for part, objects in parts.items()}
    return files | {SWEEP_FILE: json.dumps(told) + "\n", "submit.sh": sweep_script("k8s", sweep)}


def _fetching_together(settings: KubernetesSettings, plans: list[Plan]) -> list[Plan]:
    """Returns the runs that fetch ahead. One pod does that, so they must have the first one's volumes."""
    wanting = [each for each in (Storage(settings, plan) for plan in plans) if prefetching.wanted(each)]
    return [storage.plan for storage in wanting if storage.volumes == wanting[0].volumes]
