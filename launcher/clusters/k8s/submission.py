"""Sends a run or a sweep to the cluster, all or nothing. The verb `submit` and `submit.sh` both run this.

Nothing runs before the last object is in: the sequencer, or a lone stage. Job ids are noted just before that one.
So a stage with no id has not started in this submission, and whatever bears its name can be replaced.
"""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from launcher.agent import contract
from launcher.agent.files import file_lock
from launcher.bootstrap.k8s import turns
from launcher.bootstrap.k8s.turns import Object
from launcher.clusters.errors import RefusalError
from launcher.clusters.k8s import faulty_nodes, sending
from launcher.clusters.k8s.names import ACCESS_PARTS, JOB, SECRET, SEQUENCER, is_sequencer
from launcher.clusters.k8s.quota import Quota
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
        names = fresh or site.stages_to_run()
        stages = [site.stage(stage) for stage in names]
        for stage in stages:
            faulty_nodes.avoid(site, stage[-1])
        objects = [*sending.filled(site, secrets), *(item for stage in stages for item in stage)]
        sequencer = [item for part in (*ACCESS_PARTS, SEQUENCER) for item in site.shared(part)]
        is_sequenced = any(turns.turn(stage[-1]) == turns.WAITING for stage in stages)
        if is_sequenced:
            objects += sequencer
        sending.check(site, objects, stages)
        if is_sequenced:
            may_stay, watcher = _may_stay_to_the_end(site, sequencer[-1], names), []
        else:
            may_stay, watcher = False, _watcher(site, sequencer, objects, names)
        if fresh:
            sending.make_room(site, [*objects, *watcher])
        _create(site, objects, fresh, may_stay)
        site.submitted_file.touch()
        with suppress(ClusterError):
            for item in watcher:
                _send(site, item, may_stay=True)


def _may_stay_to_the_end(site: Site, sequencer: Object, stages: Sequence[str]) -> bool:
    """Returns whether the quota has room for the last stage too. The others must have it beside the sequencer."""
    quota = Quota(site.api, sequencer)
    if not quota.places(site, stages[:-1]):
        raise sending.FullError(
            f"the quota of {site.api.namespace} cannot hold a stage of {site.run.folder.name} beside the "
            "sequencers, of which each run with several stages has one. Wait for another run to end, ask for "
            "fewer nodes, or have the quota raised; `kubectl describe quota` shows it."
        )
    return bool(quota.places(site, stages[-1:]))


def _watcher(
    site: Site, sequencer: list[Object], objects: Sequence[Object], stages: Sequence[str]
) -> list[Object]:
    """Returns the sequencer of a lone stage, which only deletes the user's secrets. The run can do without it."""
    held = {key for item in objects if item["kind"] == SECRET.kind for key in item["data"]}
    if sequencer and held - {contract.GROUP_SECRET} and Quota(site.api, sequencer[-1]).places(site, stages):
        with suppress(sending.RefusedError):
            sending.check(site, sequencer, ())
            return sequencer
    return []


def _send(site: Site, item: Object, may_stay: bool) -> None:
    if is_sequencer(item) and item["kind"] == JOB.kind:
        item = sending.informed(site, item, may_stay)
    sending.create(site, item)


def _create(site: Site, objects: Sequence[Object], fresh: Sequence[str], may_stay: bool) -> None:
    site.note_place()
    site.submitted_file.unlink(missing_ok=True)
    for position, item in enumerate(objects):
        if item is objects[-1]:
            site.note_job_ids(fresh)
        try:
            _send(site, item, may_stay)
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
