"""Implements `cluster=ray`, as the submitting machine sees it."""

import json
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from launcher.agent.records import RECORD_FILE, SAMPLES_FILE, State, read_record
from launcher.bootstrap.ray.layout import ALIVE, CHAIN_FILE, PROGRESS_FILE
from launcher.clusters import listing
from launcher.clusters.base import Cluster, Finding, LogChunk
from launcher.clusters.ray import jobs, leftovers, submission
from launcher.clusters.ray.dashboard import Dashboard
from launcher.clusters.ray.remote_folder import RemoteFolder
from launcher.clusters.ray.request import bundle, render_request, render_sweep
from launcher.clusters.ray.sending import feeders_of, plaintext_problem
from launcher.clusters.ray.settings import RaySettings
from launcher.clusters.whole_sweeps import is_taken_whole
from launcher.plan import Plan, SweepPlan
from launcher.runs.run import Run
from launcher.runs.status import Observation
from validations.errors import ClusterError, Fault


class RayCluster(Cluster[RaySettings]):
    name = "ray"
    settings_model = RaySettings
    shares_files = False
    poll_seconds = 3
    default_cap = 32  # each point's driver takes memory on the head, also while it waits for nodes
    fixed_keys = ("results_dir",)

    @property
    def _dashboard(self) -> Dashboard:
        return Dashboard(self.settings.address)

    def shared_place(self, plan: Plan) -> str | None:
        place = f"{self.settings.address} {self.settings.results_dir or plan.run_dir.parent}"
        return None if self.settings.visit_nodes else place

    def check(self, plan: Plan) -> Iterable[Fault]:
        job, visited = plan.jobs[0], self.settings.visit_nodes
        if job.container or job.mounts:
            cure = "Remove it. Start the Ray cluster on that image, or name an interpreter with `python`"
            key = "container" if job.container else "container_mounts"
            yield Fault(key, "jobs on Ray run in the environment of its nodes", cure)
        if visited and [job.nodes for job in plan.jobs] != [len(visited)]:
            problem = "is for one stage, with as many nodes as it lists"
            yield Fault("cluster.visit_nodes", problem, "Remove it; the verb `on-nodes` sets it")
        if plan.after and plan.after.run_dir and plan.after.cluster == self.name and plan.after.job_ids:
            address = Run.open(plan.after.run_dir).record.cluster_settings["address"]
            if address != self.settings.address:
                problem = f"that run is on another Ray cluster, at {address}"
                yield Fault(
                    "after", problem, "Use the verb `wait` on it, then launch", plan.after.run_dir.name
                )

    def warnings(self, plan: Plan) -> Iterable[str]:
        if plan.secrets and self._dashboard.is_plaintext and not self.settings.allow_plaintext_secrets:
            yield f"submission will be refused: {plaintext_problem(plan.secrets, self.settings.address)}"

    def follows_itself(self) -> bool:
        return True

    def render(self, plan: Plan) -> Mapping[str, str]:
        return render_request(self.settings, plan)

    def submit(self, run: Run, secrets: Mapping[str, str]) -> None:
        submission.submit(run.folder, secrets)

    def render_sweep(self, sweep: SweepPlan) -> Mapping[str, str]:
        return render_sweep(sweep) if is_taken_whole(sweep) else {}

    def submit_sweep(self, folder: Path, secrets: Mapping[str, str]) -> None:
        submission.submit_sweep(folder, secrets)

    def observe(self, run: Run) -> Mapping[str, Observation]:
        # The sweep's job first, then the run's: if one has ended, what it did is then final.
        feeder_id = feeders_of(run.folder).get(self._job_id(run) or "")
        feeder, job = self._dashboard.job(feeder_id) if feeder_id else None, self._job(run)
        if feeder and not job:
            seen = jobs.unfed(run, feeder)
            return {stage["name"]: seen for stage in self._chain(run)["stages"] if seen}
        if self._is_shared(run):
            progress = (run.folder / PROGRESS_FILE).read_bytes()
        else:
            remote = self._remote(job)
            progress = remote.read(PROGRESS_FILE) if remote else b""
        chain, published = self._chain(run), json.loads(progress or "{}")
        # After `resume`, the file is the earlier job's until the new one has started.
        stages = published["stages"] if published.get("job_id") == chain["job_id"] else {}
        observed = {}
        for name in (stage["name"] for stage in chain["stages"]):
            entry = stages.get(name, {})
            state = State(entry.get("state", State.PENDING))
            record = None if self._is_shared(run) else entry.get("record")
            if state.is_over or (job and job["status"] in ALIVE):
                observed[name] = Observation(state, entry.get("reason", ""), record)
            elif job:
                observed[name] = Observation(*jobs.ending(job), record)
        return observed

    def grace_period(self) -> int:
        return self.settings.grace()

    def cancel(self, run: Run) -> None:
        jobs.withdraw(self._dashboard, run)
        jobs.cancel(self._dashboard, [run])

    def observe_many(self, runs: Sequence[Run]) -> Sequence[Mapping[str, Observation]]:
        return listing.observe_many(runs, partial(jobs.list_states, self._dashboard), self.observe)

    def cancel_many(self, runs: Sequence[Run]) -> None:
        # Only a whole sweep is cancelled this way.
        jobs.cancel_sweep(self._dashboard, runs)

    def logs(self, run: Run, stage: str, node: int, cursor: Any = None) -> LogChunk:
        remote = None if self._is_shared(run) else self._remote_folder(run)
        # The cluster need not have the log of a reused stage.
        if not remote or not (log := remote.read(f"{stage}/logs/node-{node}.log")):
            return super().logs(run, stage, node, cursor)
        data = log[cursor or 0 :]
        data = data[: data.rfind(b"\n") + 1]
        return LogChunk(data.decode(errors="replace"), (cursor or 0) + len(data))

    def fetch(self, run: Run, stages: Sequence[str]) -> None:
        if self._is_shared(run) or not run.job_ids():
            return
        remote = self._remote_folder(run)
        if not remote and self._never_had_its_turn(run):
            return
        if not remote:
            folder = self._chain(run)["folder"]
            raise ClusterError(
                f"Ray has not started this run's job, or has forgotten it. Whatever it wrote is in {folder}, "
                "on the cluster's disk."
            )
        for stage in stages:
            # The record is listed first and copied last: one that says `succeeded` has the whole output beside it.
            patterns = (RECORD_FILE, "metrics.jsonl", SAMPLES_FILE, "logs/*", "output/**/*")
            for name in reversed(
                [name for pattern in patterns for name in remote.names(f"{stage}/{pattern}")]
            ):
                remote.copy(name, run.folder)

    def leftovers(self, run: Run) -> list[str]:
        return [f"ray-job/{job_id}" for job_id in leftovers.leftovers(self._dashboard, run)]

    def remove_leftovers(self, run: Run) -> None:
        leftovers.remove_leftovers(self._dashboard, run, self.observe)

    def doctor(self, plan: Plan) -> Iterable[Finding]:
        subject = f"the Ray dashboard at {self.settings.address}"
        try:
            version, nodes = self._dashboard.version(), self._dashboard.live_nodes()
        except ClusterError as error:
            yield Finding(subject, False, "cannot be used", str(error))
            return
        yield Finding(subject, True, f"Ray {version}, live nodes: {len(nodes)}")
        for job in plan.jobs:
            wanted = bundle(self.settings, job)
            fit = sum(all(n["resources_total"].get(k, 0) >= v for k, v in wanted.items()) for n in nodes)
            each = ", ".join(f"{amount:g} {name}" for name, amount in wanted.items())
            cure = "Ask for less, or add nodes. The stage waits for them, which an autoscaler may answer"
            detail = f"needs {job.nodes} with {each}; there are {fit}"
            yield Finding(f"nodes for {job.name}", fit >= job.nodes, detail, cure)

    def every_node(self, gpus_only: bool) -> tuple[int, Mapping[str, Any]]:
        nodes = self._dashboard.live_nodes()
        ids = [node["node_id"] for node in nodes if node["resources_total"].get("GPU") or not gpus_only]
        ids = list(self.settings.visit_nodes) or ids
        return len(ids), {"visit_nodes": ids}

    def _chain(self, run: Run) -> dict[str, Any]:
        return dict(json.loads((run.folder / CHAIN_FILE).read_bytes()))

    def _job_id(self, run: Run) -> str | None:
        return next((run.job_id(stage["name"]) for stage in self._chain(run)["stages"]), None)

    def _job(self, run: Run) -> dict[str, Any] | None:
        return self._dashboard.job(job_id) if (job_id := self._job_id(run)) else None

    def _never_had_its_turn(self, run: Run) -> bool:
        """Says of a run with no folder in sight whether it is a point that its sweep has not started."""
        if not (feeder := feeders_of(run.folder).get(self._job_id(run) or "")):
            return False
        kept = [read_record(run.folder / stage) for stage in run.stage_names]
        return all(record and not record["attempts"] for record in kept) or bool(self._dashboard.job(feeder))

    def _remote_folder(self, run: Run) -> RemoteFolder | None:
        """After `clean` has removed the job, the folder can be read for as long as the driver's node lives."""
        job_id, job = self._job_id(run) or "", self._job(run)
        node_id = None if job else leftovers.removed_driver(run, job_id)
        if node_id and any(node["node_id"] == node_id for node in self._dashboard.live_nodes()):
            return RemoteFolder(self._dashboard, job_id, node_id)
        return self._remote(job)

    def _is_shared(self, run: Run) -> bool:
        """Returns whether the cluster works in this very folder. `fetch` never brings this file."""
        return (run.folder / PROGRESS_FILE).exists()

    def _remote(self, job: Mapping[str, Any] | None) -> RemoteFolder | None:
        if not job or not job.get("driver_node_id"):
            return None
        return RemoteFolder(self._dashboard, job["submission_id"], job["driver_node_id"])
