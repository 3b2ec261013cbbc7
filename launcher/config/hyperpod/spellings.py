"""Lists the keys that HyperPod recipes spell in another way than we do, or that have no effect here."""

from collections.abc import Mapping

from launcher.clusters.registry import CLUSTERS
from launcher.stages.registry import STAGES

CLUSTER_TYPE = "cluster_type"
TYPE_KEYS = (CLUSTER_TYPE, "cluster.cluster_type")
"""On the command line, these keys choose a back end as `cluster=` does."""

JOBS = "cluster.sm_jobs_config"
ESTIMATOR = f"{JOBS}.additional_estimator_kwargs"
RECIPE_OVERRIDES = f"{JOBS}.recipe_overrides"
_BACK_ENDS = {"bcm": "slurm", "sagemaker": "sm_jobs"}
MOVED = {
    CLUSTER_TYPE: "cluster.cluster_type",
    "cluster.instance_type": "instance_type",
    f"{JOBS}.environment": "env_vars",
    f"{ESTIMATOR}.environment": "env_vars",
    f"{ESTIMATOR}.image_uri": "container",
    "entry_module": "git.entry_module",
    "cluster.kube_context": "cluster.context",
    "slurm_docker_cfg": "cluster.slurm_docker_cfg",
    "slurm_create_submission_file_only": "cluster.slurm_create_submission_file_only",
}
WITHOUT_EFFECT = {
    "debug": "For a config's values, use --cfg job",
    "hydra": "Hydra writes no files and no log",
    "launch_json": "A dry run writes every manifest and request",
    "wandb_api_bcp_secret_key": "Use wandb_api_key_file or env_vars.WANDB_API_KEY",
    f"{ESTIMATOR}.disable_output_compression": "Outputs are never compressed",
    "launcher_scripts_path": "The launcher's runtime travels with each run",
    f"{JOBS}.pysdk_launch_executor": "Jobs are submitted with boto3",
    **dict.fromkeys(
        (f"{ESTIMATOR}.{name}" for name in ("base_job_name", "container_log_level", "use_training_recipe")),
        "Jobs are submitted without an estimator",
    ),
}
"""These keys change nothing about a job, in HyperPod recipes or here."""
NOT_APPLIED = {
    "instance_types": "Each stage has its own run.instance_type",
    "cluster.cpu_instance_type": "Each stage has its own run.instance_type",
    "cluster.use_hyperpod_pytorch_job": "See cluster.kind",
    "cluster.ray_submission_mode": "See cluster=ray",
}


def back_end(name: object) -> str:
    return _BACK_ENDS.get(str(name), str(name))


def is_their_key(key: str) -> bool:
    """Returns whether this top-level key is one of those that are rewritten here."""
    is_choice = key.endswith("_config") and key.removesuffix("_config") in STAGES
    return is_choice or key in (*MOVED, *WITHOUT_EFFECT, *NOT_APPLIED, "wandb_api_key_file")


def cluster_to_select(typed: Mapping[str, str], choices: Mapping[str, str | None]) -> str | None:
    """Returns the config that a bare `cluster_type=k8s` selects. It replaces a default one, never a site's own."""
    wanted = back_end(next(filter(None, map(typed.get, TYPE_KEYS)), ""))
    chosen = back_end(choices.get("cluster"))
    differs = "cluster" not in typed and wanted != chosen
    return wanted if differs and wanted in CLUSTERS and chosen in CLUSTERS else None


def our_path(path: tuple[str, ...]) -> tuple[str, ...]:
    """Returns the key that an override ends up under, which decides whether its value is text."""
    if path[:2] == ("cluster", "cluster_config"):
        path = ("cluster", *path[2:])
    if path[:3] == ("cluster", "sm_jobs_config", "recipe_overrides"):
        return ("recipes", *path[3:])
    for theirs, ours in MOVED.items():
        if path[: theirs.count(".") + 1] == tuple(theirs.split(".")):
            return (*ours.split("."), *path[theirs.count(".") + 1 :])
    return path
