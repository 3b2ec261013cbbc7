"""Chooses the CPUs and memory that a large stage's pods request where the user has named none."""

from launcher.clusters.k8s.settings import KubernetesSettings
from launcher.plan import Job

_CPUS_OF_ANY_NODE = 2


def derived_requests(settings: KubernetesSettings, job: Job) -> dict[str, str]:
    """These are no limits, so a pod may use more. Of nodes whose size is unknown, it asks only the least."""
    wanted, instance = job.resources, job.instance
    # Kueue never admits a pod that requests a resource for which its queue has no quota.
    if settings.queue or "resources" in settings.pod_patch or not (wanted.cpus and wanted.memory_gib):
        return {}
    cpus = wanted.cpus if instance.vcpus else min(wanted.cpus, max(_CPUS_OF_ANY_NODE, job.processes_per_node))
    gib = wanted.memory_gib if instance.memory_mib else wanted.least_memory_gib or wanted.memory_gib
    typed = set(settings.resources) | patched_resources(settings)
    requests = {"cpu": str(cpus), "memory": f"{gib}Gi"}
    return {name: amount for name, amount in requests.items() if name not in typed}


def patched_resources(settings: KubernetesSettings) -> set[str]:
    """Returns the names of the resources that pod_patch gives to a stage's container."""
    named: set[str] = set()
    for container in settings.pod_patch.get("containers") or ():
        if container["name"] == "main" and isinstance(resources := container.get("resources"), dict):
            named.update(name for part in resources.values() if isinstance(part, dict) for name in part)
    return named
