"""Asks the cluster for what a launch on Kubernetes will need."""

from collections.abc import Callable, Iterator
from functools import partial

from launcher.bootstrap.k8s.turns import Object
from launcher.clusters.base import Finding
from launcher.clusters.errors import RefusalError
from launcher.clusters.k8s import kueue, names
from launcher.clusters.k8s.api import Api
from launcher.clusters.k8s.manifests import Manifests
from launcher.clusters.k8s.names import Resource
from launcher.clusters.k8s.quota import excess, quotas_of
from launcher.clusters.k8s.sending import dry_run, dry_run_pod, dry_run_stage_pod, refuse_excess
from launcher.plan import Job
from validations.errors import ClusterError

_QUEUES = kueue.versions_of("LocalQueue")
_ACCEPTED = True, "passes a dry run on the server", ""
_REVIEW = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"


def diagnose(manifests: Manifests) -> Iterator[Finding]:
    settings = manifests.settings
    try:
        api = Api(settings.context, settings.namespace)
        version = api.call("GET", "/version")["gitVersion"]
    except ClusterError as error:
        yield Finding("the Kubernetes API", False, str(error), "Mend your kubeconfig, or set cluster.context")
        return
    yield Finding("the Kubernetes API", True, f"{version}, context {api.context}, namespace {api.namespace}")
    checks: dict[str, Callable[[], tuple[bool, str, str]]] = {
        "permissions": partial(_permissions, api, manifests)
    }
    for job in manifests.plan.to_run:
        checks[f"the {settings.kind} of {job.name}"] = partial(_accepted, api, manifests, job)
        checks[f"{job.nodes} x {job.instance.name} for {job.name}"] = partial(_nodes, api, manifests, job)
    shared = manifests.shared()
    if manifests.is_sequenced:
        pod = shared[names.SEQUENCER][0]["spec"]["template"]
        checks["the sequencer's pod"] = partial(_pod_is_accepted, api, pod)
    for pod in shared.get(names.READER, ()):
        checks["the pod that reads results"] = partial(_pod_is_accepted, api, pod)
    for claim in settings.persistent_volume_claims:
        checks[f"the claim {claim.claimName}"] = partial(_claim, api, manifests, claim.claimName)
    for name in settings.image_pull_secrets:
        checks[f"the Secret {name}"] = partial(_exists, api, [names.SECRET], name, "image_pull_secrets")
    if name := settings.sequencer_service_account or "":
        checks[f"the account {name}"] = partial(
            _exists, api, [names.ACCOUNT], name, "sequencer_service_account"
        )
    if settings.queue:
        checks[f"the queue {settings.queue}"] = partial(_exists, api, _QUEUES, settings.queue, "queue_name")
    for subject, check in checks.items():
        try:
            yield Finding(subject, *check())
        except ClusterError as error:
            # A launch does not need the right to look at nodes, claims or queues.
            unseen = isinstance(error, RefusalError) and error.status == 403
            detail = "not checked: you may not look" if unseen else str(error)
            yield Finding(subject, unseen, detail, "Mend that, then ask again")


def _permissions(api: Api, manifests: Manifests) -> tuple[bool, str, str]:
    optional = [names.PREFETCH, *(() if manifests.is_sequenced else (*names.ACCESS_PARTS, names.SEQUENCER))]
    shared = (
        item for part, objects in manifests.shared().items() if part not in optional for item in objects
    )
    made = dict.fromkeys(
        map(Resource.of, (*manifests.stage((manifests.plan.to_run or manifests.plan.jobs)[0]), *shared))
    )
    needs = [(verb, r.group, r.plural) for r in made for verb in ("create", "get", "delete")]
    needs += [
        ("list", r.group, r.plural) for r in (manifests.kind.resource, names.JOB, names.POD, names.SERVICE)
    ]
    needs += [("get", "", "pods/log"), ("get", "", "pods/exec")]
    lacking = []
    for verb, group, path in dict.fromkeys(needs):
        resource, _, part = path.partition("/")
        asked = {
            "namespace": api.namespace,
            "verb": verb,
            "group": group,
            "resource": resource,
            "subresource": part,
        }
        if not api.call("POST", _REVIEW, {"spec": {"resourceAttributes": asked}})["status"]["allowed"]:
            lacking.append(f"{verb} {path}")
    cure = f"Ask for the role `edit` in {api.namespace}"
    if any("role" in need for need in lacking):
        cure += ", and for an account that may get and patch the stages: cluster.sequencer_service_account"
    return not lacking, f"you may not {', '.join(lacking)}" if lacking else "", cure


def _accepted(api: Api, manifests: Manifests, job: Job) -> tuple[bool, str, str]:
    objects = manifests.stage(job)
    for item in objects:
        dry_run(api, item)
    template = manifests.kind.pod_template(objects[-1])
    refuse_excess(job.name, excess(quotas_of(api), template, job.nodes))
    dry_run_stage_pod(api, template, job.name, job.nodes)
    return _ACCEPTED


def _pod_is_accepted(api: Api, template: Object) -> tuple[bool, str, str]:
    dry_run_pod(api, template)
    return _ACCEPTED


def _nodes(api: Api, manifests: Manifests, job: Job) -> tuple[bool, str, str]:
    from kubernetes.utils import parse_quantity

    spec = manifests.pods.stage(job)
    requests = spec["containers"][0].get("resources", {}).get("requests", {})
    wanted = {key: amount for key, value in requests.items() if (amount := parse_quantity(value))}
    labels = {
        **manifests.settings.label_selector.required,
        **{k: [v] for k, v in spec.get("nodeSelector", {}).items()},
    }
    room = 0
    for node in api.call("GET", "/api/v1/nodes")["items"]:
        if admits(node, spec) and all(node["metadata"]["labels"].get(k) in v for k, v in labels.items()):
            has = node["status"]["allocatable"]
            room += min(
                [int(has["pods"]), *(int(parse_quantity(has.get(k, 0)) // n) for k, n in wanted.items())]
            )
    each = ", ".join(f"{value} {key}" for key, value in requests.items())
    cure = (
        "Change instance_type, the nodes, cluster.resources, cluster.label_selector or cluster.tolerations; "
        "or ignore this if the cluster adds nodes on demand"
    )
    return room >= job.nodes, f"the nodes could hold {room} pods{f' with {each}' if each else ''}", cure


def admits(node: Object, spec: Object) -> bool:
    def tolerates(toleration: Object, taint: Object) -> bool:
        compared = ("key", "effect") if toleration.get("operator") == "Exists" else ("key", "effect", "value")
        return all(toleration.get(field) in (None, taint.get(field)) for field in compared)

    return all(
        taint["effect"] == "PreferNoSchedule" or any(tolerates(t, taint) for t in spec.get("tolerations", ()))
        for taint in node["spec"].get("taints", ())
    )


def _claim(api: Api, manifests: Manifests, name: str) -> tuple[bool, str, str]:
    claim = api.get(names.CLAIM, name)
    if not claim:
        return False, f"is not in {api.namespace}", "Create it, or mend cluster.persistent_volume_claims"
    modes = claim["spec"]["accessModes"]
    detail = f"{claim['status']['phase']}, {', '.join(modes)}"
    is_shared = any(mode.endswith("Many") for mode in modes)
    if not is_shared and any(job.nodes > 1 for job in manifests.plan.jobs):
        return False, detail, "Pods on several nodes need a ReadWriteMany claim"
    return claim["status"]["phase"] != "Lost", detail, "Its volume is gone; make a new claim"


def _exists(api: Api, resources: list[Resource], name: str, key: str) -> tuple[bool, str, str]:
    found = any(api.get(resource, name) for resource in resources)
    return found, "" if found else f"is not in {api.namespace}", f"Create it, or mend cluster.{key}"
