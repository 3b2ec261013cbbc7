"""Holds the steps by which a run's objects get into the cluster: filling, checking, making room, and undoing."""

import base64
import json
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from launcher.agent import contract, records
from launcher.agent.contract import RUNTIME_FILE
from launcher.agent.group_secret import new_secret
from launcher.bootstrap.k8s import turns
from launcher.bootstrap.k8s.turns import Object
from launcher.clusters.errors import RefusalError
from launcher.clusters.k8s import kueue, names, payload, run_secret
from launcher.clusters.k8s.api import Api
from launcher.clusters.k8s.kinds import parse_job_id
from launcher.clusters.k8s.names import Resource
from launcher.clusters.k8s.pods import literal
from launcher.clusters.k8s.quota import Quota, excess, excess_in_refusal, quotas_of
from launcher.clusters.k8s.settings import QUEUE_LABEL
from launcher.clusters.k8s.site import Site, noted_place
from launcher.runs.run import RECORD_FILE, Run
from validations.errors import ClusterError, UsageError, suggest


class RefusedError(ClusterError):
    """The cluster has refused an object for good, and the message names the cure."""


class FullError(RefusedError):
    """The namespace's quota has no room for the run."""


class NoRoleError(RefusedError):
    """The user may not give a sequencer its rights."""


def refuse_if_unfit(site: Site) -> None:
    with suppress(FileNotFoundError):
        if refusal := (site.run.folder / names.REFUSAL_FILE).read_text(encoding="utf-8").strip():
            raise UsageError(refusal)


def check(site: Site, objects: Sequence[Object], stages: Sequence[Sequence[Object]]) -> None:
    """Has the server judge all objects, and the pods that the stages among them will make."""
    _check_awaited(site)
    for item in objects:
        _hold_against_kueue(site, item, dry_run(site.api, item))
    by_object = {site.names.of(stage.name): stage for stage in site.run.record.stages}
    for *_, item in stages:
        stage = by_object[item["metadata"]["name"]]
        dry_run_stage_pod(site.api, site.kind.pod_template(item), stage.name, stage.nodes)
    if stages and site.settings.queue:
        _check_queue(site.api, site.settings.queue)
    for item in objects:
        if item["kind"] == names.JOB.kind and (names.is_sequencer(item) or names.is_prefetch(item)):
            dry_run_pod(site.api, item["spec"]["template"])


def _check_queue(api: Api, name: str) -> None:
    """Refuses a queue that does not exist, in which a stage would wait for good."""
    versions = kueue.versions_of("LocalQueue")
    with suppress(RefusalError):  # a launch does not need the right to look at queues
        if any(api.get(version, name) for version in versions):
            return
        known: list[str] = []
        with suppress(RefusalError):
            known = sorted({queue["metadata"]["name"] for version in versions for queue in api.find(version)})
        cure = (
            suggest(name, known)
            if known
            else "`kubectl get localqueues` lists them; without Kueue, remove the key."
        )
        raise RefusedError(f"cluster.queue_name: {api.namespace} has no LocalQueue {name}. {cure}")


def check_quotas(sites: Sequence[Site]) -> None:
    """Refuses runs of one namespace if a stage would not fit its quota even with nothing else there."""
    quotas = quotas_of(sites[0].api)
    for site in sites if quotas else ():
        for stage in site.stages_to_run():
            template = site.kind.pod_template(site.stage(stage)[-1])
            refuse_excess(stage, excess(quotas, template, site.run.stage(stage).nodes))


def refuse_excess(stage: str, arithmetic: str | None) -> None:
    if arithmetic:
        raise RefusedError(
            f"{stage} can never start in this namespace: {arithmetic}. Ask for less (instance_type, the nodes, "
            "cluster.cpu, cluster.memory, cluster.resources), or have the quota raised."
        )


def check_beside_sequencer(site: Site, prefetch: Object, sequencer: Object) -> None:
    """Refuses a prefetch Job whose pod might never start while the sequencer's waits for it."""
    if not Quota(site.api, sequencer).holds(prefetch["spec"]["template"]):
        raise FullError(f"the quota of {site.api.namespace} has no room for that beside the sequencer.")
    for volume in sequencer["spec"]["template"]["spec"]["volumes"]:
        if name := volume.get("persistentVolumeClaim", {}).get("claimName"):
            with suppress(RefusalError):  # a launch does not need the right to look at claims
                claim = site.api.get(names.CLAIM, name)
                if claim and not any(mode.endswith("Many") for mode in claim["spec"]["accessModes"]):
                    raise RefusedError(
                        f"the claim {name} attaches to one node only, and with `python` set the sequencer mounts it."
                    )


def warn_of_no_prefetch(refusal: RefusedError) -> None:
    print(f"warning: nothing is fetched ahead, so the stages will do that: {refusal}", file=sys.stderr)


def filled(site: Site, environment: Mapping[str, str]) -> list[Object]:
    """Returns the objects that go before the stages', with their contents. Secrets are taken from `environment`."""
    folder, record = site.run.folder, site.run.record
    wanted = (*record.secrets, *record.optional_secrets)
    secrets = {name: environment[name] for name in wanted if environment.get(name)}
    if any(stage.nodes > 1 for stage in record.stages):
        secrets[contract.GROUP_SECRET] = new_secret()
    content = {
        "runtime": ("binaryData", {RUNTIME_FILE: (folder / RUNTIME_FILE).read_bytes()}),
        "files": ("binaryData", payload.packed(folder)),
        "secrets": (
            "data",
            {name: value.encode(errors="surrogateescape") for name, value in secrets.items()},
        ),
    }
    objects = []
    for part, (field, data) in content.items():
        for item in site.shared(part):
            if not site.owns(item) and site.api.get(*Resource.locate(item)):
                continue
            item[field] = {key: base64.b64encode(value).decode() for key, value in data.items()}
            if part != "secrets" or secrets:
                objects.append(item)
    return objects


def _command_of(sequencer: Object) -> list[str]:
    command: list[str] = sequencer["spec"]["template"]["spec"]["containers"][0]["command"]
    return command


def chain_of(sequencer: Object) -> Object:
    """Returns what a run's sequencer is told."""
    return dict(json.loads(_command_of(sequencer)[-1].replace("$$", "$")))


def informed(site: Site, sequencer: Object, may_stay: bool) -> Object:
    """Tells a run's sequencer what is known only now, and has it stay to the run's end if it may."""
    chain, done = chain_of(sequencer), _succeeded_before(site)
    chain["after"] = [target for target in chain["after"] if target["name"] not in done]
    chain["secret"] = run_secret.noted(site) if may_stay else None
    if not may_stay:
        chain.pop("watched", None)
    _command_of(sequencer)[-1] = literal(json.dumps(chain))
    return sequencer


def _succeeded_before(site: Site) -> set[str]:
    """Names the objects of `after` that need not be waited for. One that is gone would count as failed."""
    after = site.run.record.after
    if not after or not after.run_dir or not Path(after.run_dir, RECORD_FILE).exists():
        return set()
    earlier = Run.open(Path(after.run_dir))
    return {
        job_id.rpartition("/")[2]
        for stage, job_id in earlier.job_ids().items()
        if (records.read_record(earlier.folder / stage) or {}).get("state") == records.State.SUCCEEDED
    }


def _check_awaited(site: Site) -> None:
    """Refuses an `after` that the sequencer could not find, since it would take that for over."""
    after = site.run.record.after
    if not after or after.cluster not in (None, "k8s") or not after.job_ids:
        return
    if after.run_dir:
        noted = noted_place(Path(after.run_dir))
        if any(value and value != getattr(site.api, name) for name, value in noted.items()):
            raise UsageError(
                f"after: that run is in the namespace {noted['namespace']} of {noted['context']}, where this one "
                "cannot see it. Use the same ones, or `wait` for it and then launch."
            )
    elif (awaited := parse_job_id(after.job_ids[0])) and not site.api.get(*awaited):
        raise UsageError(
            f"after={after.job_ids[0]}: that is neither a run nor a {awaited[0].kind} in the namespace "
            f"{site.api.namespace}. `runs` lists the runs."
        )


def dry_run(api: Api, item: Object) -> Object:
    """Has the server check an object, and returns it as it would be stored."""
    try:
        return api.create(item, dry_run=True)
    except RefusalError as refusal:
        # A binding is judged by its Role, which is not there yet.
        if refusal.status == 409 or (refusal.status == 404 and item["kind"] == names.ROLE_BINDING.kind):
            return item
        raise explained(item, refusal) from refusal


def dry_run_stage_pod(api: Api, template: Object, stage: str, nodes: int) -> None:
    refuse_excess(stage, excess_in_refusal(dry_run_pod(api, template), nodes))


def dry_run_pod(api: Api, template: Object) -> str:
    """Has the server check a pod, and returns its objection if that need not stop a submission.

    Pod Security, accounts and priority classes judge only pods, and operators' schemas judge little.
    """
    pod = names.POD.new({**template["metadata"], "generateName": "trial-"}, spec=dict(template["spec"]))
    if names.is_sequencer(pod):
        del pod["spec"]["serviceAccountName"]  # it is made with the run
    try:
        api.create(pod, dry_run=True)
    except RefusalError as refusal:
        # The user need not be allowed to make pods, and a full quota is a reason to wait.
        if "cannot create resource" not in str(refusal) and "exceeded quota" not in str(refusal):
            raise explained(pod, refusal) from refusal
        return str(refusal)
    return ""


def lacks_resources(refusal: RefusalError) -> bool:
    """Returns whether a quota has refused a pod for naming no amount of something that it counts."""
    return "failed quota" in str(refusal) and "must specify" in str(refusal)


def explained(item: Object, refusal: RefusalError) -> RefusedError:
    kind, message, error = item["kind"], str(refusal), RefusedError
    cure = "Check the cluster.* keys; `doctor` with the same arguments looks at them all"
    if refusal.status == 404:
        cure = (
            "Set cluster.namespace"
            if "namespaces" in message
            else "Install its operator, or use cluster.kind=Job"
        )
    elif "exceeded quota" in message:
        cure, error = "Wait for room; a finished run's Jobs count until `clean` or `cancel`", FullError
    elif lacks_resources(refusal):
        cure = "The quota counts these, so set cluster.cpu and cluster.memory"
        if "limits.cpu" in message:
            cure += ", and cluster.resources.cpu for the limit on CPUs"
    elif refusal.status == 403 and kind in (names.ACCOUNT.kind, names.ROLE.kind, names.ROLE_BINDING.kind):
        cure = "Set cluster.sequencer_service_account to an account that may get and patch the stages"
        error = NoRoleError
    elif QUEUE_LABEL in message:
        cure = "Set cluster.queue_name to your LocalQueue; `kubectl get localqueues` lists them"
    elif "must be less than or equal to" in message and "resources.requests" in message:
        cure = "Set cluster.memory and cluster.resources.cpu, which replace the namespace's default limits"
    elif "PodSecurity" in message:
        cure = "Use claims in place of the nodes' folders, and leave cluster.run_as_user out"
    return error(f"the cluster refused a {kind}: {message.rstrip('.')}. {cure}.")


def _hold_against_kueue(site: Site, item: Object, stored: Object) -> None:
    """Where a namespace has a default queue, Kueue would admit every stage at once."""
    queue = stored["metadata"].get("labels", {}).get(QUEUE_LABEL)
    if queue and turns.turn(item) == turns.WAITING:
        if not site.settings.queue:
            raise RefusedError(
                f"Kueue manages this namespace, and would start all stages at once. Add cluster.queue_name={queue}."
            )
        item["metadata"]["labels"][QUEUE_LABEL] = kueue.NO_SUCH_QUEUE


def make_room(site: Site, objects: Sequence[Object]) -> None:
    api = site.api
    there = [item for item in filter(site.owns, objects) if api.get(*Resource.locate(item))]
    if not there:
        return
    going = [
        job for kind in {site.kind.resource, names.JOB} for job in site.find(kind) if not turns.is_over(job)
    ]
    going = [job for job in going if not (names.is_prefetch(job) or names.is_placeholder(job))]
    for job in going:
        # A sequencer outlives the last stage by a moment.
        if turns.turn(job) == turns.RELEASED and not all(map(names.is_sequencer, going)):
            raise UsageError(f"{site.run.folder.name} is running already, as {job['metadata']['name']}.")
    for item in reversed(there):
        api.delete(*Resource.locate(item))
    replaced = {item["metadata"]["labels"].get(names.STAGE_LABEL) for item in there}
    site.wait_until(
        lambda: (
            not any(api.get(*Resource.locate(item)) for item in there)
            and not any(
                pod["metadata"]["labels"].get(names.STAGE_LABEL) in replaced for pod in site.find(names.POD)
            )
        )
    )


def create(site: Site, item: Object) -> None:
    stored = None
    try:
        stored = site.api.create(item)
    except RefusalError as refusal:
        if refusal.status != 409:  # that is from a submission that was cut short, or a request sent twice
            raise
    if item["kind"] == names.SECRET.kind and (stored := stored or site.api.get(*Resource.locate(item))):
        run_secret.note(site, stored)


def undo(site: Site, created: Sequence[Object], fresh: Sequence[str]) -> None:
    for item in filter(site.owns, reversed(created)):
        site.api.delete(*Resource.locate(item))
    for stage in fresh:
        (site.run.folder / stage / "job_id").unlink(missing_ok=True)
    if not site.run.job_ids():
        site.forget_place()
