"""Lists the back ends, by the name that `cluster=` takes."""

from typing import Any

from launcher.clusters.base import Cluster
from launcher.registry import Registry
from launcher.runs.run import Run
from validations.errors import UsageError

CLUSTERS: Registry[type[Cluster[Any]]] = Registry(
    "recipe_launcher.clusters",
    {
        "k8s": "launcher.clusters.k8s.cluster:KubernetesCluster",
        "local": "launcher.clusters.local:LocalCluster",
        "ray": "launcher.clusters.ray.cluster:RayCluster",
        "sagemaker": "launcher.clusters.sagemaker.cluster:SageMakerCluster",
        "slurm": "launcher.clusters.slurm.cluster:SlurmCluster",
        "sm_jobs": "launcher.clusters.sagemaker.cluster:SageMakerCluster",
    },
)


def cluster_with(cluster_class: type[Cluster[Any]], settings: Any) -> Cluster[Any]:
    """Returns the back end with these settings. Slurm behind SSH is a class of its own."""
    if getattr(settings, "ssh", None) and cluster_class is CLUSTERS["slurm"]:
        from launcher.clusters.slurm.remote import RemoteSlurmCluster

        return RemoteSlurmCluster(settings)
    return cluster_class(settings)


def cluster_of(run: Run) -> Cluster[Any]:
    """Returns the back end that a run was written for, with the settings that it had."""
    if run.record.cluster not in CLUSTERS:
        raise UsageError(
            f"{run.folder.name} is for the back end {run.record.cluster}, which is not installed."
        )
    cluster_class = CLUSTERS[run.record.cluster]
    return cluster_with(
        cluster_class, cluster_class.settings_model.model_validate(run.record.cluster_settings)
    )
