"""Sends a sweep whole: every run's stages, suspended, and last the one sequencer that releases them."""

import base64
import gzip
import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from launcher.agent import records
from launcher.agent.files import file_lock
from launcher.bootstrap.k8s import turns
from launcher.bootstrap.k8s.chains import SWEEP_KEY
from launcher.bootstrap.k8s.turns import Object
from launcher.clusters.errors import RefusalError
from launcher.clusters.k8s import sending
from launcher.clusters.k8s.api import Api
from launcher.clusters.k8s.names import CONFIG_MAP, OWN_PARTS, SEQUENCER, SWEEP_FILE, Names, Resource
from launcher.clusters.k8s.site import Site, manifest_of
from validations.errors import ClusterError, UsageError

_ONE_BY_ONE = "To have the launcher submit the points one by one, remove the sweep's submit.sh."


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
        api, own = _common_api(folder, sites), _filled(folder, told, sites[0])
        if api.get(*Resource.locate(own[-1])):  # an earlier submission was cut short at its very end
            unsent = [site for site in unsent if site.run.job_ids()]
        else:
            _send(api, unsent, own, secrets, is_alone=len(unsent) == len(sites))
        for site in unsent:
            site.submitted_file.touch()
        (folder / "submitted").touch()
    return len(unsent)


def sweep_objects(folder: Path) -> list[Object]:
    """Returns what a sweep has beside its runs' objects and their runtime. The sequencer comes last."""
    return [item for part in ("files", "role", "binding", SEQUENCER) for item in manifest_of(folder, part)]


def _common_api(folder: Path, sites: Sequence[Site]) -> Api:
    apis = {(site.api.context, site.api.namespace): site.api for site in sites}
    if len(apis) > 1:
        context, namespace = next((s.api.context, s.api.namespace) for s in sites if s.was_sent)
        raise UsageError(
            f"a part of {folder.name} is in the namespace {namespace} of {context}. "
            "Make that your current context and namespace, then submit again."
        )
    return sites[0].api


def _filled(folder: Path, told: Object, first: Site) -> list[Object]:
    """A shared run that was submitted by itself may have succeeded and been cleaned up by now."""
    is_shared = told["shared"] and first.run.folder.name == told["runs"][0]
    succeeded = [
        stage["path"]
        for stage in (told["shared"]["stages"] if is_shared else ())
        if (records.read_record(first.run.folder / stage["name"]) or {}).get("state") == "succeeded"
    ]
    packed = gzip.compress(json.dumps(told | {"succeeded": succeeded}).encode())
    files, *others = sweep_objects(folder)
    return [files | {"binaryData": {SWEEP_KEY: base64.b64encode(packed).decode()}}, *others]


def _send(
    api: Api, sites: Sequence[Site], own: Sequence[Object], secrets: Mapping[str, str], *, is_alone: bool
) -> None:
    for item in own:
        sending.dry_run(api, item)
    try:
        for site in sites:
            _send_held(site, secrets, own[-1]["metadata"]["name"])
        for item in own:
            for site in sites if item is own[-1] else ():
                site.note_job_ids(site.fresh_stages())
            _create(api, item)
    except (sending.RefusedError, UsageError) as refusal:
        _undo(api, sites, own, is_alone=is_alone)
        cure = f" {_ONE_BY_ONE}" if "quota" in str(refusal) else ""
        raise type(refusal)(f"{refusal} Nothing of the sweep was submitted.{cure}") from refusal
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
    objects = [*sending.filled(site, secrets, OWN_PARTS), *(item for stage in stages for item in stage)]
    sending.check(site, objects, stages)
    if site.fresh_stages():
        sending.make_room(site, objects)
    site.note_place()
    for item in objects:
        _create(site.api, item)


def _create(api: Api, item: Object) -> None:
    try:
        sending.create(api, item)
    except RefusalError as refusal:
        raise sending.explained(item, refusal) from refusal


def _undo(api: Api, sites: Sequence[Site], own: Sequence[Object], *, is_alone: bool) -> None:
    for item in reversed(own):
        api.delete(*Resource.locate(item))
    for site in (site for site in sites if site.was_sent):
        stages = site.stages_to_run()
        objects = [item for part in OWN_PARTS for item in site.shared(part)]
        sending.undo(site, [*objects, *(item for stage in stages for item in site.stage(stage))], stages)
    if is_alone:
        api.delete(CONFIG_MAP, Names(sites[0].family).of_part("runtime"))
