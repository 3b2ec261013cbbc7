"""Sends a sweep whole: every run's stages, suspended, and last the one sequencer that releases them."""

import base64
import gzip
import json
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from launcher.agent import records
from launcher.agent.files import file_lock
from launcher.bootstrap.k8s import turns
from launcher.bootstrap.k8s.chains import SWEEP_KEY
from launcher.bootstrap.k8s.turns import Object
from launcher.clusters.errors import NotWholeError, RefusalError
from launcher.clusters.k8s import run_secret, sending
from launcher.clusters.k8s.api import Api
from launcher.clusters.k8s.names import (
    ACCESS_PARTS,
    CONFIG_MAP,
    OWN_PARTS,
    SEQUENCER,
    SWEEP_FILE,
    Names,
    Resource,
)
from launcher.clusters.k8s.quota import RECOUNT_SECONDS, Quota
from launcher.clusters.k8s.site import Site, manifest_of
from launcher.clusters.k8s.sweep_prefetch import SweepPrefetch, prefetch_objects
from validations.errors import ClusterError, UsageError


def submit_sweep(folder: Path, secrets: Mapping[str, str]) -> int:
    """Returns how many runs were sent. Those that were cancelled, removed or submitted by themselves are not."""
    told = json.loads((folder / SWEEP_FILE).read_bytes())
    with file_lock(folder / "submit.lock", required=False):
        sites = [Site.open(folder.parent / run) for run in told["runs"] if (folder.parent / run).exists()]
        unsent = [site for site in sites if not site.run.cancelled and not site.submitted_file.exists()]
        if not unsent or (folder / "submitted").exists():
            raise UsageError(f"{folder.name} has been submitted already.")
        for site in unsent:
            sending.refuse_if_unfit(site)
        api, own = _common_api(folder, sites), _sequencer_objects(folder)
        if api.get(*Resource.locate(own[-1])):  # an earlier submission was cut short at its very end
            unsent = [site for site in unsent if site.run.job_ids()]
        else:
            told["succeeded"] = _succeeded(told, sites[0])
            try:
                fetching = SweepPrefetch(folder, told, unsent)
                _send(told, unsent, own, fetching, secrets, is_alone=len(unsent) == len(sites))
            except (sending.FullError, sending.NoRoleError) as refusal:
                raise NotWholeError(f"{refusal} The verb `submit` sends its runs one by one.") from refusal
        for site in unsent:
            site.submitted_file.touch()
        (folder / "submitted").touch()
    return len(unsent)


def sweep_objects(folder: Path) -> list[Object]:
    """Returns what a sweep has beside its runs' objects and their runtime."""
    return [*prefetch_objects(folder), *_sequencer_objects(folder)]


def _sequencer_objects(folder: Path) -> list[Object]:
    """Returns the ConfigMap first, and the sequencer last."""
    return [item for part in ("files", *ACCESS_PARTS, SEQUENCER) for item in manifest_of(folder, part)]


def _common_api(folder: Path, sites: Sequence[Site]) -> Api:
    apis = {(site.api.context, site.api.namespace): site.api for site in sites}
    if len(apis) > 1:
        context, namespace = next((s.api.context, s.api.namespace) for s in sites if s.was_sent)
        raise UsageError(
            f"a part of {folder.name} is in the namespace {namespace} of {context}. "
            "Make that your current context and namespace, then submit again."
        )
    return sites[0].api


def _succeeded(told: Object, first: Site) -> list[str]:
    """A shared run that was submitted by itself may have succeeded and been cleaned up by now."""
    is_shared = told["shared"] and first.run.folder.name == told["runs"][0]
    return [
        stage["path"]
        for stage in (told["shared"]["stages"] if is_shared else ())
        if (records.read_record(first.run.folder / stage["name"]) or {}).get("state") == "succeeded"
    ]


def _cap(told: Object, sites: Sequence[Site], sequencer: Object) -> int:
    """More points than the quota holds might each get some of their pods, and wait for the rest for good."""
    quota = Quota(sites[0].api, sequencer)
    if not (places := min(quota.places(site, site.stages_to_run()) for site in sites)):
        raise sending.FullError("the namespace's quota cannot hold a stage beside the sweep's sequencer.")
    return int(min(places, told["cap"] or len(told["points"])))


def _packed(told: Object, sites: Sequence[Site]) -> str:
    """Returns what the sequencer is told, with the Secrets that have just been made."""
    chains = dict(zip(told["runs"], filter(None, [told["shared"], *told["points"]]), strict=True))
    for site in sites:
        chains[site.run.folder.name]["secret"] = run_secret.noted(site)
    return base64.b64encode(gzip.compress(json.dumps(told).encode())).decode()


def _send(
    told: Object,
    sites: Sequence[Site],
    own: Sequence[Object],
    fetching: SweepPrefetch,
    secrets: Mapping[str, str],
    *,
    is_alone: bool,
) -> None:
    api = sites[0].api
    for item in own:
        sending.dry_run(api, item)
    sending.dry_run_pod(api, own[-1]["spec"]["template"])
    sending.check_quotas(sites)
    told = told | {"cap": _cap(told, sites, own[-1])}
    try:
        for site in sites:
            _send_held(site, secrets, own[-1]["metadata"]["name"])
        fetching.send(own[-1], secrets)
        own[0]["binaryData"] = {SWEEP_KEY: _packed(told, sites), **fetching.files()}
        for item in own:
            for site in sites if item is own[-1] else ():
                site.note_job_ids(site.fresh_stages())
            _create_in_place_of(fetching, sites[0], item)
    except (sending.RefusedError, UsageError) as refusal:
        _undo(api, sites, [*fetching.objects, *own], is_alone=is_alone)
        raise type(refusal)(f"{refusal} Nothing of the sweep was submitted.") from refusal
    except ClusterError as error:
        raise ClusterError(
            f"{error} The sweep is partly in: `submit` finishes that, `cancel` undoes it."
        ) from error


def _send_held(site: Site, secrets: Mapping[str, str], sequencer: str) -> None:
    """Sends a run without its own sequencer, which serves only when the run is submitted by itself."""
    if site.run.cancelled or not site.stages_to_run():
        return
    stages = [site.stage(stage) for stage in site.stages_to_run()]
    for stage in stages:
        stage[-1] = site.kind.held(stage[-1])
        stage[-1]["metadata"]["annotations"][turns.HELD_BY] = sequencer
    objects = [*sending.filled(site, secrets), *(item for stage in stages for item in stage)]
    sending.check(site, objects, stages)
    if site.fresh_stages():
        sending.make_room(site, objects)
    site.note_place()
    for item in objects:
        _create(site, item)


def _create(site: Site, item: Object) -> None:
    try:
        sending.create(site, item)
    except RefusalError as refusal:
        raise sending.explained(item, refusal) from refusal


def _create_in_place_of(fetching: SweepPrefetch, site: Site, item: Object) -> None:
    """Gives up fetching ahead if the quota has no room for the object otherwise."""
    deadline = 0.0
    while True:
        try:
            return _create(site, item)
        except sending.FullError as refusal:
            if fetching.objects:
                fetching.withdraw(refusal)
                deadline = time.monotonic() + RECOUNT_SECONDS
            if time.monotonic() > deadline:
                raise
        time.sleep(1)


def _undo(api: Api, sites: Sequence[Site], own: Sequence[Object], *, is_alone: bool) -> None:
    for item in reversed(own):
        api.delete(*Resource.locate(item))
    for site in (site for site in sites if site.was_sent):
        stages = site.stages_to_run()
        objects = [item for part in OWN_PARTS for item in site.shared(part)]
        sending.undo(site, [*objects, *(item for stage in stages for item in site.stage(stage))], stages)
    if is_alone:
        api.delete(CONFIG_MAP, Names(sites[0].family).of_part("runtime"))
