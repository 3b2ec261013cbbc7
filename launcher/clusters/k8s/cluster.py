"""Implements `cluster=k8s`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from launcher.agent import records
from launcher.clusters.base import Cluster, Finding, LogChunk, check_after
from launcher.clusters.image import DEFAULT_IMAGE
from launcher.clusters.k8s import cancelling, leftovers, observing, payload, recovery, submission
from launcher.clusters.k8s.doctor import diagnose
from launcher.clusters.k8s.kinds import KINDS, parse_job_id
from launcher.clusters.k8s.manifests import Manifests
from launcher.clusters.k8s.nodes import every_node
from launcher.clusters.k8s.pods import accelerator
from launcher.clusters.k8s.point_submission import submit_point
from launcher.clusters.k8s.results import Results
from launcher.clusters.k8s.sending import FullError
from launcher.clusters.k8s.settings import KubernetesSettings
from launcher.clusters.k8s.site import Site
from launcher.clusters.k8s.storage import ADD_A_CLAIM, Storage
from launcher.clusters.k8s.sweep_manifests import render_sweep
from launcher.clusters.k8s.sweep_submission import submit_sweep
from launcher.clusters.whole_sweeps import lies_together
from launcher.plan import Plan, SweepPlan
from launcher.runs.run import Run
from launcher.runs.status import Observation
from validations.errors import ClusterError, Fault


class KubernetesCluster(Cluster[KubernetesSettings]):
    name = "k8s"
    settings_model = KubernetesSettings
    shares_files = False
    default_image = DEFAULT_IMAGE
    poll_seconds = 5
    how_to_share = f"Put the results on a volume: add {ADD_A_CLAIM}"
    fixed_keys = ("context", "namespace", "kind", "results_dir", "persistent_volume_claims")

    def shared_place(self, plan: Plan) -> str | None:
        settings, storage = self.settings, Storage(self.settings, plan)
        volume = storage.volume_of(storage.results_dir)
        if not (volume and storage.lasts):
            return None
        return f"{settings.context} {settings.namespace} {volume.source} {storage.results_dir}"

    def check(self, plan: Plan) -> Iterator[Fault]:
        storage = Storage(self.settings, plan)
        yield from list(storage.faults()) or payload.too_large(storage)
        yield from KINDS[self.settings.kind].check(self.settings)
        yield from KINDS[self.settings.kind].check_storage(storage)
        yield from check_after(plan, parse_job_id, "the name of a Job")

    def warnings(self, plan: Plan) -> Iterator[str]:
        storage = Storage(self.settings, plan)
        yield from storage.warnings()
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
        return diagnose(Manifests(self.settings, plan))

    def follows_itself(self) -> bool:
        return True

    def every_node(self, gpus_only: bool) -> tuple[int, Mapping[str, object]]:
        return every_node(self.settings, gpus_only)

    def render(self, plan: Plan) -> Mapping[str, str]:
        return Manifests(self.settings, plan).files()

    def submit(self, run: Run, secrets: Mapping[str, str]) -> None:
        (submit_point if run.record.sweep else submission.submit)(Site(self.settings, run), secrets)

    def is_full(self, refusal: Exception) -> bool:
        return isinstance(refusal, FullError)

    def render_sweep(self, sweep: SweepPlan) -> Mapping[str, str]:
        # Also if no point has to wait: with a sequencer each, the points could fill a quota and run nothing.
        return render_sweep(self.settings, sweep) if lies_together(sweep) else {}

    def submit_sweep(self, folder: Path, secrets: Mapping[str, str]) -> None:
        submit_sweep(folder, secrets)

    def observe(self, run: Run) -> Mapping[str, Observation]:
        return self.observe_many([run])[0]

    def observe_many(self, runs: Sequence[Run]) -> Sequence[Mapping[str, Observation]]:
        return observing.observe(self._sites(runs))

    def _sites(self, runs: Sequence[Run]) -> list[Site]:
        return [_site(runs[0].folder)] if len(runs) == 1 else [Site(self.settings, run) for run in runs]

    def recover_records(self, run: Run) -> None:
        if (site := _site(run.folder)).was_sent:
            site.require_its_cluster()
            recovery.recover_records(site)

    def grace_period(self) -> int:
        return self.settings.grace()

    def cancel(self, run: Run) -> None:
        if (site := _site(run.folder)).was_sent:
            cancelling.cancel([site])

    def cancel_many(self, runs: Sequence[Run]) -> None:
        # Only a whole sweep is cancelled this way.
        if sites := [site for site in self._sites(runs) if site.was_sent]:
            cancelling.cancel_sweep(sites)

    def cancel_finished(self, runs: Sequence[Run]) -> None:
        if sites := [site for site in self._sites(runs) if site.was_sent]:
            cancelling.cancel_finished(sites)

    def logs(self, run: Run, stage: str, node: int, cursor: Any = None) -> LogChunk:
        site = _site(run.folder)
        if not site.was_sent or isinstance(cursor, int):
            return super().logs(run, stage, node, cursor)
        has_copy = not cursor and records.log_file(run.folder / stage, node).exists()
        try:
            chunk = Results(site).log(stage, node, cursor)
        except ClusterError:
            # A copy that `fetch` made serves when the cluster is no more.
            if not (has_copy and records.is_final(records.read_record(run.folder / stage))):
                raise
            chunk = None
        return chunk or (super().logs(run, stage, node) if has_copy else LogChunk("", cursor))

    def fetch(self, run: Run, stages: Sequence[str]) -> None:
        site = _site(run.folder)
        if site.was_sent:
            self.observe(run)
            for stage in stages:
                Results(site).fetch(stage)

    def leftovers(self, run: Run) -> list[str]:
        return leftovers.leftovers(Site.of(run))

    def remove_leftovers(self, run: Run) -> None:
        leftovers.remove_leftovers(Site.of(run))

    def stored_sizes(self, run: Run, patterns: Sequence[str]) -> dict[str, int]:
        site = _site(run.folder)
        return Results(site).sizes(patterns) if site.was_sent and patterns else {}

    def remove_stored(self, run: Run, paths: Sequence[str]) -> None:
        if (site := _site(run.folder)).was_sent:
            Results(site).remove(paths)


@cache
def _site(folder: Path) -> Site:
    """Returns the same Site each time, so that a process connects once for each run."""
    return Site.open(folder)
