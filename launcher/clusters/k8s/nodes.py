"""Finds the nodes that `on-nodes` can reach, and the settings that put one pod on each."""

from collections.abc import Mapping

from launcher.bootstrap.k8s.turns import Object
from launcher.clusters.k8s.api import Api
from launcher.clusters.k8s.doctor import admits
from launcher.clusters.k8s.merging import merged
from launcher.clusters.k8s.settings import KubernetesSettings
from launcher.runs.names import random_suffix

_HOSTNAME = "kubernetes.io/hostname"
_GPUS = ("nvidia.com/gpu", "amd.com/gpu")
_ACCELERATORS = (*_GPUS, "aws.amazon.com/neuron")


def every_node(settings: KubernetesSettings, gpus_only: bool) -> tuple[int, Mapping[str, object]]:
    """Kubernetes taints a node that is cordoned or not ready, which leaves it out."""
    tolerations = [toleration.with_operator() for toleration in settings.tolerations]
    tolerations += [{"key": key, "operator": "Exists"} for key in _ACCELERATORS]
    required = settings.label_selector.required

    def is_wanted(node: Object) -> bool:
        has_gpus = any(node["status"]["allocatable"].get(key, "0") != "0" for key in _GPUS)
        labelled = all(node["metadata"]["labels"].get(key) in values for key, values in required.items())
        return labelled and admits(node, {"tolerations": tolerations}) and (has_gpus or not gpus_only)

    nodes = Api(settings.context, settings.namespace).call("GET", "/api/v1/nodes")["items"]
    hosts = [node["metadata"]["labels"][_HOSTNAME] for node in nodes if is_wanted(node)]
    mark = {"recipe-launcher/visit": random_suffix()}
    apart = {"labelSelector": {"matchLabels": mark}, "topologyKey": _HOSTNAME}
    affinity = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [apart]}}
    return len(hosts), {
        "kind": "Job",
        "tolerations": tolerations,
        "label_selector": {"required": {_HOSTNAME: hosts}},
        "custom_labels": settings.custom_labels | mark,
        "pod_patch": merged(settings.pod_patch, {"affinity": affinity}),
    }
