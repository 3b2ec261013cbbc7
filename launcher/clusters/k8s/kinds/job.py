"""Runs a stage as an Indexed Job with a headless Service, which needs nothing installed."""

from collections.abc import Sequence

from launcher.agent import records
from launcher.bootstrap.k8s.turns import EXIT_FAULTY_NODE, EXIT_REPLACE_ME, Object
from launcher.clusters.k8s.kinds.base import Kind, Workload, seconds_to_live
from launcher.clusters.k8s.names import JOB, RUN_LABEL, SERVICE, STAGE_LABEL, without_empty


def failure_policy(final: Sequence[int] = (records.EXIT_FAILED, records.EXIT_SKIPPED)) -> Object:
    """Makes these exit statuses final. A pod that is terminated, or leaves a faulty node, is replaced for free."""

    def on_exit(action: str, *statuses: int) -> Object:
        codes = {"containerName": "main", "operator": "In", "values": list(statuses)}
        return {"action": action, "onExitCodes": codes}

    return {
        "rules": [
            on_exit("FailJob", *final),
            {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
            on_exit("Ignore", EXIT_REPLACE_ME, EXIT_FAULTY_NODE),
        ]
    }


def indexed_spec(workload: Workload, first_host: str) -> Object:
    job, template = workload.job, workload.template(first_host)
    restart = template["spec"]["restartPolicy"] = workload.settings.restartPolicy or "Never"
    spec = {
        "completionMode": "Indexed",
        "completions": job.nodes,
        "parallelism": job.nodes,
        "backoffLimit": workload.max_restarts * job.nodes,
        "podFailurePolicy": failure_policy() if restart == "Never" else None,
        "activeDeadlineSeconds": job.time_limit,
        "template": template,
    }
    return without_empty(spec)


class IndexedJob(Kind):
    resource = JOB
    pauses_before_replacing = True

    def objects(self, workload: Workload) -> list[Object]:
        spec = indexed_spec(workload, f"{workload.name}-0.{workload.name}")
        spec["template"]["spec"]["subdomain"] = workload.name
        spec |= without_empty({"ttlSecondsAfterFinished": seconds_to_live(workload.settings)})
        selector = {key: workload.metadata["labels"][key] for key in (RUN_LABEL, STAGE_LABEL)}
        service = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": selector}
        return [SERVICE.new(workload.metadata, spec=service), JOB.new(workload.metadata, spec=spec)]

    def pod_template(self, stage: Object) -> Object:
        return dict(stage["spec"]["template"])

    def job_id(self, name: str) -> str:
        return name
