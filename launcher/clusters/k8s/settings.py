"""Defines the keys of `cluster=k8s`."""

import posixpath
import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, model_validator

from validations.types import Duration, Items, Line, Passthrough, Settings, Text, spell

QUEUE_LABEL = "kueue.x-k8s.io/queue-name"

_DNS_LABEL = r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"
_DNS_NAME = r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?"
_WORD = r"[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?"


def is_object_name(name: str) -> bool:
    return bool(re.fullmatch(_DNS_NAME, name))


def _matching(pattern: str, rule: str) -> AfterValidator:
    def check(value: str) -> str:
        if not re.fullmatch(pattern, value, re.ASCII):
            raise ValueError(rule)
        return value

    return AfterValidator(check)


def _pod_path(value: str) -> str:
    if not value.startswith("/") or ":" in value:
        raise ValueError("must be an absolute path with no colon, such as /data")
    return posixpath.normpath("/" + value.lstrip("/"))


ShortName = Annotated[
    Line, _matching(_DNS_LABEL, "must be at most 63 lower-case letters, digits and inner dashes")
]
ObjectName = Annotated[
    Line, _matching(_DNS_NAME, "must be lower-case letters, digits, inner dashes and dots")
]
Key = Annotated[
    Line,
    _matching(f"({_DNS_NAME}/)?{_WORD}", "is not a Kubernetes key, such as team or example.com/team"),
]
LabelValue = Annotated[
    Line,
    _matching(
        f"({_WORD})?", "a label holds at most 63 letters, digits and inner -_. Put free text in annotations"
    ),
]
Quantity = Annotated[
    Line,
    _matching(r"\d+(\.\d+)?([mkMGTP]|[KMGTP]i)?", "is not a Kubernetes quantity, such as 4, 500m or 64Gi"),
]
Bytes = Annotated[Line, _matching(r"\d+(\.\d+)?([kMGTP]|[KMGTP]i)", "needs a unit, as in 512Mi or 64Gi")]
PodPath = Annotated[Line, AfterValidator(_pod_path)]


def _values_as_text(part: object) -> object:
    """Keeps the `value` of a variable or a toleration as it was typed. Kubernetes takes only text there."""
    if isinstance(part, list):
        return list(map(_values_as_text, part))
    if not isinstance(part, dict):
        return part
    own = {"value": spell(part["value"])} if isinstance(part.get("value"), str | int | float) else {}
    return {key: _values_as_text(child) for key, child in part.items()} | own


def _pod_patch(patch: dict[str, Any]) -> dict[str, Any]:
    if "spec" in patch:
        raise ValueError("is merged into the pod's spec itself, so leave the level `spec` out")
    for container in _listed(patch, "containers", "name") + _listed(patch, "initContainers", "name"):
        _listed(container, "volumeMounts", "name", "mountPath")
        _listed(container, "env", "name")
    return patch


def _listed(parent: dict[str, Any], key: str, *fields: str) -> list[dict[str, Any]]:
    items = parent.get(key) or []
    if not isinstance(items, list) or not all(
        isinstance(item, dict) and isinstance(item.get(field), str) for item in items for field in fields
    ):
        raise ValueError(f"its {key} must be a list whose items have a {' and a '.join(fields)}")
    return items


class Claim(Settings):
    claimName: ObjectName
    """An existing PersistentVolumeClaim."""
    mountPath: PodPath
    """Where the pods see it."""
    readOnly: bool = False
    """Mount it for reading only."""


class HostVolume(Settings):
    volumeName: ShortName | None = None
    """Its name in the pod."""
    hostPath: PodPath
    """A folder on each node. The `baseline` and `restricted` Pod Security levels forbid these."""
    mountPath: PodPath | None = None
    """Where the pods see it. By default the same path."""
    readOnly: bool = False
    """Mount it for reading only."""


class LabelSelector(Settings):
    required: dict[Key, Annotated[Items[LabelValue], Field(min_length=1)]] = Field(default_factory=dict)
    """Node labels, each with the values that it may have."""
    preferred: dict[Key, Annotated[Items[LabelValue], Field(min_length=1)]] = Field(default_factory=dict)
    """Likewise, but other nodes serve too."""
    weights: Items[Annotated[int, Field(ge=1, le=100)]] = ()
    """One for each preferred label, from 1 to 100. By default 100."""

    @model_validator(mode="after")
    def _a_weight_each(self) -> Self:
        if self.weights and len(self.weights) != len(self.preferred):
            raise ValueError(
                f"has {len(self.weights)} weights for {len(self.preferred)} preferred labels. Give one for each"
            )
        return self


class Toleration(Settings):
    key: Key | None = None
    """The taint's key. Without one, every taint."""
    operator: Literal["Equal", "Exists"] | None = None
    """By default `Equal` with a value, and `Exists` without."""
    value: LabelValue | None = None
    """The taint's value."""
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"] | None = None
    """By default all."""
    tolerationSeconds: NonNegativeInt | None = None
    """How long a pod stays on a node with a `NoExecute` taint."""

    def with_operator(self) -> dict[str, Any]:
        return self.saved() | {"operator": self.operator or ("Equal" if self.value else "Exists")}


class KubernetesSettings(Settings):
    kind: Literal["Job", "PyTorchJob", "TrainJob", "JobSet", "RayJob"] = "Job"
    """What each stage becomes. All but `Job` need their operator in the cluster."""
    context: Line | None = None
    """A context of your kubeconfig. By default the current one, or the pod's own account inside a cluster."""
    namespace: ShortName | None = None
    """By default the context's."""
    results_dir: PodPath | None = None
    """Where run folders lie inside the pods. By default `base_results_dir` if a volume holds that path, else
    `results` on the first writable claim."""
    allow_ephemeral_results: bool = False
    """Submit a stage although no volume holds its outputs and checkpoints, which then go with its pods."""
    prefetch: bool = True
    """Fetch hub models and hub data in a CPU Job, before any stage holds an accelerator."""
    persistent_volume_claims: Items[Claim] = ()
    """Claims to mount."""
    volumes: Items[HostVolume] = ()
    """Folders of the nodes to mount."""
    custom_labels: dict[Key, LabelValue] = Field(default_factory=dict)
    """For every object and pod."""
    annotations: dict[Key, Text] = Field(default_factory=dict)
    """For every object and pod."""
    service_account_name: ObjectName | None = None
    """The account of the stages' pods."""
    sequencer_service_account: ObjectName | None = None
    """An existing account that may get and patch the stages' objects, for users who may not create Roles."""
    priority_class_name: ObjectName | None = None
    """The pods' PriorityClass."""
    queue_name: ShortName | None = None
    """A Kueue LocalQueue, for every Job and pod. Each stage joins it when its turn comes."""
    label_selector: LabelSelector = LabelSelector()
    """Which nodes to use."""
    tolerations: Items[Toleration] = ()
    """Taints to tolerate, beside that of the accelerator."""
    image_pull_secrets: Items[ObjectName] = ()
    """Existing Secrets that give access to the image."""
    pullPolicy: Literal["Always", "IfNotPresent", "Never"] | None = None
    """By default Kubernetes' own choice."""
    restartPolicy: Literal["Never", "OnFailure"] | None = None
    """By default a lost pod is replaced, and one whose stage has failed is not."""
    cleanPodPolicy: Literal["None", "Running", "All"] | None = None
    """`All` removes a stage's pods after its end. By default those that have ended stay until `cancel`."""
    cpu: Quantity | None = None
    """CPUs that each pod asks for. It may use more. By default, what a large model needs."""
    memory: Bytes | None = None
    """Memory that each pod asks for, and its limit. By default, what a large model needs, and no limit."""
    shm_size: Bytes | None = None
    """The size of /dev/shm. By default 8Gi a process, up to half the instance's memory."""
    resources: dict[Key, Quantity] = Field(default_factory=dict)
    """Further resources for each pod, or other amounts of those that follow from the instance; 0 drops one."""
    run_as_user: NonNegativeInt | None = None
    """By default 1000, as the `restricted` level needs; with folders of the nodes mounted, the image's own."""
    grace_period: Duration | None = None
    """How long a pod that must go has for a checkpoint, and how long `cancel` waits for one. By default 2 minutes,
    or what a large checkpoint needs."""
    rejoin_timeout: Duration = Field("30m", validate_default=True)
    """How long the other pods wait for a lost one's replacement."""
    training_runtime: ObjectName = "torch-distributed"
    """The ClusterTrainingRuntime that a TrainJob builds on."""
    pod_patch: Annotated[Passthrough, BeforeValidator(_values_as_text), AfterValidator(_pod_patch)] = Field(
        default_factory=dict
    )
    """Merged into each pod's `spec`. Lists grow, items of the same name merge, null removes; ours is `main`."""

    @property
    def queue(self) -> str | None:
        return self.queue_name or self.custom_labels.get(QUEUE_LABEL)

    def grace(self, needed: int = 0) -> int:
        """Returns the seconds that a stage gets whose last checkpoint takes `needed`."""
        return self.grace_period or max(120, needed)
