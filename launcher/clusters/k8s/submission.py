"""Sends a run or a sweep to the cluster, all or nothing. The verb `submit` and `submit.sh` both run this.

Nothing runs before the last object is in: the sequencer, or a lone stage. Job ids are noted just before that one.
So a stage with no id has not started in this submission, and whatever bears its name can be replaced.
"""

import os
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from launcher.agent import contract
from launcher.agent.files import file_lock
from launcher.bootstrap.k8s import turns
from launcher.bootstrap.k8s.turns import Object
from launcher.clusters.errors import RefusalError
from launcher.clusters.k8s import faulty_nodes, sending
from launcher.clusters.k8s.names import (
    ACCESS_PARTS,
    JOB,
    PREFETCH,
    SECRET,
    SEQUENCER,
    Resource,
    is_sequencer,
)
from launcher.clusters.k8s.quota import RECOUNT_SECONDS, Quota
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
        if fresh:
            sending.check_quotas([site])
        # A submission that is finished now keeps to what it had decided.
        prefetch = [job for job in site.shared(PREFETCH) if fresh or site.api.get(*Resource.locate(job))]
        try:
            _submit(site, secrets, fresh, prefetch)
        except sending.RefusedError as refusal:
            if not (prefetch and fresh):
                raise
            _submit_without_prefetch(site, secrets, fresh, refusal)


def _submit(site: Site, secrets: Mapping[str, str], fresh: Sequence[str], prefetch: Sequence[Object]) -> None:
    names = fresh or site.stages_to_run()
    stages = [site.stage(stage) for stage in names]
    for stage in stages:
        faulty_nodes.avoid(site, stage[-1])
        if (
            prefetch
        ):  # A lone stage's manifest waits for nothing, so that it can also go in with no sequencer.
            stage[-1] = site.kind.held(stage[-1])
    objects = [*sending.filled(site, secrets), *prefetch, *(item for stage in stages for item in stage)]
    sequencer = [item for part in (*ACCESS_PARTS, SEQUENCER) for item in site.shared(part)]
    is_sequenced = any(turns.turn(stage[-1]) == turns.WAITING for stage in stages)
    if is_sequenced:
        objects += sequencer
    sending.check(site, objects, stages)
    for job in prefetch:
        sending.check_beside_sequencer(site, job, sequencer[-1])
    if is_sequenced:
        may_stay, watcher = _may_stay_to_the_end(site, sequencer[-1], names), []
    else:
        may_stay, watcher = False, _watcher(site, sequencer, objects, names)
    if fresh:
        sending.make_room(site, [*objects, *watcher, *([] if prefetch else site.shared(PREFETCH))])
    _create(site, objects, fresh, may_stay)
    site.submitted_file.touch()
    with suppress(ClusterError):
        for item in watcher:
            _send(site, item, may_stay=True)


def _submit_without_prefetch(
    site: Site, secrets: Mapping[str, str], fresh: Sequence[str], refusal: sending.RefusedError
) -> None:
    """Fetching ahead saves time, and must not cost a run that the cluster would take without it."""
    # The quota may still count the objects of the attempt that was undone.
    is_over_quota = isinstance(refusal, sending.FullError) and isinstance(refusal.__cause__, RefusalError)
    deadline = time.monotonic() + (RECOUNT_SECONDS if is_over_quota else 0)
    while True:
        try:
            _submit(site, secrets, fresh, ())
            break
        except sending.FullError:
            if time.monotonic() > deadline:
                raise
        time.sleep(1)
    sending.warn_of_no_prefetch(refusal)


def _may_stay_to_the_end(site: Site, sequencer: Object, stages: Sequence[str]) -> bool:
    """Returns whether the quota has room for the last stage too. The others must have it beside the sequencer."""
    quota = Quota(site.api, sequencer)
    if not quota.places(site, stages[:-1]):
        cure = "Wait for another run to end, ask" if quota.other_sequencers else "Ask"
        raise sending.FullError(
            f"the quota of {site.api.namespace} cannot hold a stage of {site.run.folder.name} beside the "
            f"sequencers, of which each run with several stages has one: {quota.shortfall(site, stages[:-1])}. "
            f"{cure} for less, or have the quota raised; `kubectl describe quota` shows it."
        )
    return bool(quota.places(site, stages[-1:]))


def _watcher(
    site: Site, sequencer: list[Object], objects: Sequence[Object], stages: Sequence[str]
) -> list[Object]:
    """Returns the sequencer of a lone stage, which deletes the user's secrets and watches for faulty nodes.

    The run can do without it.
    """
    held = {key for item in objects if item["kind"] == SECRET.kind for key in item["data"]}
    has_work = sequencer and (
        held - {contract.GROUP_SECRET} or sending.chain_of(sequencer[-1]).get("watched")
    )
    if has_work and Quota(site.api, sequencer[-1]).places(site, stages):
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
