"""Sends a run or a sweep to the cluster, all or nothing. The verb `submit` and `submit.sh` both run this.

Nothing runs before the last object is in: the sequencer, or a lone stage. Job ids are noted just before that one.
So a stage with no id has not started in this submission, and whatever bears its name can be replaced.
"""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from launcher.agent.files import file_lock
from launcher.bootstrap.k8s import turns
from launcher.bootstrap.k8s.turns import Object
from launcher.clusters.errors import RefusalError
from launcher.clusters.k8s import sending
from launcher.clusters.k8s.names import SEQUENCER
from launcher.clusters.k8s.site import Site
from launcher.clusters.k8s.sweep_submission import submit_sweep
from validations.errors import ClusterError, UsageError


def submit(site: Site, secrets: Mapping[str, str]) -> None:
    run = site.run
    sending.refuse_if_unfit(site)
    site.require_its_cluster()
    with file_lock(run.folder / "submit.lock", required=False):
        fresh = site.fresh_stages()
        if not fresh and site.submitted_file.exists():
            raise UsageError(f"{run.folder.name} has been submitted already.")
        if not fresh and run.record.sweep and any(map(turns.holder, site.find(site.kind.resource))):
            raise UsageError(f"{run.folder.name} is partly in with its sweep. Submit {run.record.sweep}.")
        stages = [site.stage(stage) for stage in fresh or site.stages_to_run()]
        objects = [
            *sending.filled(site, secrets),
            *(item for stage in stages for item in stage),
            *(sending.without_succeeded(site, item) for item in site.shared(SEQUENCER)),
        ]
        sending.check(site, objects, stages)
        if fresh:
            sending.make_room(site, objects)
        _create(site, objects, fresh)
        site.submitted_file.touch()


def _create(site: Site, objects: Sequence[Object], fresh: Sequence[str]) -> None:
    site.note_place()
    site.submitted_file.unlink(missing_ok=True)
    for position, item in enumerate(objects):
        if item is objects[-1]:
            site.note_job_ids(fresh)
        try:
            sending.create(site.api, item)
        except RefusalError as refusal:
            if fresh:
                sending.undo(site, objects[:position], fresh)
            raise sending.explained(item, refusal) from refusal
        except ClusterError as error:
            raise ClusterError(
                f"{error} The run is partly in: `submit` finishes that, `cancel` undoes it."
            ) from error


def submit_from_script(folder: Path, what: str = "run") -> str:
    if what == "sweep":
        return f"Submitted {submit_sweep(folder, os.environ)} runs."
    site = Site.open(folder)
    submit(site, os.environ)
    return "\n".join(f"{stage}: {job_id}" for stage, job_id in site.run.job_ids().items())
