"""The Kubernetes back end."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from launcher.agent import records
from launcher.clusters.base import Cluster, Finding, LogChunk
from launcher.clusters.image import DEFAULT_IMAGE
from launcher.clusters.k8s import last_checkpoint, listing, payload, submission
from launcher.clusters.k8s.doctor import examine
from launcher.clusters.k8s.kinds import KINDS, parse_job_id
from launcher.clusters.k8s.manifests import Manifests
from launcher.clusters.k8s.names import CONFIG_MAP
from launcher.clusters.k8s.nodes import every_node
from launcher.clusters.k8s.observing import Look
from launcher.clusters.k8s.pods import accelerator
from launcher.clusters.k8s.results import Results
from launcher.clusters.k8s.settings import KubernetesSettings
from launcher.clusters.k8s.site import Site
from launcher.clusters.k8s.storage import ADD_A_CLAIM, Storage
from launcher.plan import Plan
from launcher.runs.run import Run
from launcher.runs.status import Observation
from validations.errors import ClusterError, Fault


class KubernetesCluster(Cluster[KubernetesSettings]):
    name = "k8s"
    settings_model = KubernetesSettings
    shares_files = False
    default_image = DEFAULT_IMAGE
    poll_seconds = 5
    fixed_keys = ("context", "namespace", "kind", "results_dir", "persistent_volume_claims")

    def check(self, plan: Plan) -> Iterator[Fault]:
        storage = Storage(self.settings, plan)
        yield from list(storage.faults()) or payload.too_large(storage)
        yield from KINDS[self.settings.kind].check(self.settings)
        yield from KINDS[self.settings.kind].check_storage(storage)
        if plan.after and not plan.after.run_dir and not parse_job_id(plan.after.job_ids[0]):
            problem = "is neither a run nor the name of a Job"
            yield Fault("after", problem, "`runs` lists the runs", plan.after.job_ids[0])

    def warnings(self, plan: Plan) -> Iterator[str]:
        storage = Storage(self.settings, plan)
        if loss := storage.unaccepted_loss:
            yield f"{loss} Until then, submission is refused."
        elif not storage.lasts and not self.settings.allow_ephemeral_results:
            yield f"no volume holds the results, so outputs and checkpoints go with the pods. Add {ADD_A_CLAIM}."
        for job in plan.jobs if plan.jobs[0].container == DEFAULT_IMAGE else ():
            if accelerator(job) not in (None, "nvidia.com/gpu"):
                yield f"the default image is for NVIDIA GPUs. For {job.instance.name}, set `container` to its maker's."
            elif job.nodes > 1 and accelerator(job) and job.instance.efa_interfaces:
                yield (
                    f"the default image lacks the EFA libraries, so the nodes of {job.name} will talk over TCP. "
                    "docs/kubernetes.md shows how to bake one that has them."
                )

    def doctor(self, plan: Plan) -> Iterable[Finding]:
        return examine(Manifests(self.settings, plan))

    def follows_itself(self) -> bool:
        return True

    def every_node(self, gpus_only: bool) -> tuple[int, Mapping[str, object]]:
        return every_node(self.settings, gpus_only)

    def render(self, plan: Plan) -> Mapping[str, str]:
        return Manifests(self.settings, plan).files()

    def submit(self, run: Run, secrets: Mapping[str, str]) -> None:
        submission.submit(Site(self.settings, run), secrets)

    def observe(self, run: Run) -> Mapping[str, Observation]:
        site, results = _connected(run.folder)
        return Look(site, results).stages() if site.was_sent else {}

    def grace_period(self) -> int:
        return self.settings.grace_period

    def cancel(self, run: Run) -> None:
        site, results = _connected(run.folder)
        if not site.was_sent:
            return
        [observed] = last_checkpoint.take([(site, results, Look(site, results).stages())])
        _rescue(run, results, observed)
        submission.remove(site)

    def observe_many(self, runs: Sequence[Run]) -> Sequence[Mapping[str, Observation]]:
        return listing.observe([Site(self.settings, run) for run in runs])

    def cancel_many(self, runs: Sequence[Run]) -> None:
        """All pods are told to go before any is waited for."""
        sites = [site for run in runs if (site := Site(self.settings, run)).was_sent]
        looks = list(zip(sites, map(Results, sites), listing.observe(sites), strict=True))
        for (site, results, _), observed in zip(looks, last_checkpoint.take(looks), strict=True):
            _rescue(site.run, results, observed)
            submission.stop(site)
        for site in sites:
            submission.remove(site)
        # Only a whole sweep is cancelled this way, so nothing needs its runtime any more.
        for site in sites[:1]:
            for item in site.shared("runtime"):
                site.api.delete(CONFIG_MAP, item["metadata"]["name"])

    def logs(self, run: Run, stage: str, node: int, cursor: Any = None) -> LogChunk:
        site, results = _connected(run.folder)
        if not site.was_sent or isinstance(cursor, int):
            return super().logs(run, stage, node, cursor)
        has_copy = not cursor and records.log_file(run.folder / stage, node).exists()
        try:
            chunk = results.log(stage, node, cursor)
        except ClusterError:
            # A copy that `fetch` made serves when the cluster is no more.
            if not (has_copy and records.is_final(records.read_record(run.folder / stage))):
                raise
            chunk = None
        return chunk or (super().logs(run, stage, node) if has_copy else LogChunk("", cursor))

    def fetch(self, run: Run, stages: Sequence[str]) -> None:
        site, results = _connected(run.folder)
        if site.was_sent:
            self.observe(run)
            for stage in stages:
                results.fetch(stage)


def _rescue(run: Run, results: Results, observed: Mapping[str, Observation]) -> None:
    """Brings here what only the pods know, before they go."""
    for stage, seen in observed.items():
        if seen.record and not records.read_record(run.folder / stage):
            records.write_record(run.folder / stage, seen.record)
        if not results.are_on_a_volume:
            with suppress(ClusterError):
                results.keep_pod_logs(stage)


@cache
def _connected(folder: Path) -> tuple[Site, Results]:
    """One connection, and at most one reader pod, for each run or sweep in a process."""
    run = Run.open(folder)
    site = Site(KubernetesSettings.model_validate(run.record.cluster_settings), run)
    return site, Results(site)
