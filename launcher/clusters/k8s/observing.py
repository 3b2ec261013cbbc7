"""Works out each stage's state from its object, its pods and the agent's record."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from launcher.agent import records
from launcher.agent.records import State
from launcher.bootstrap.k8s import turns
from launcher.bootstrap.k8s.turns import Object
from launcher.clusters.base import Observed
from launcher.clusters.k8s import diagnosis, faulty_nodes, kueue, run_secret
from launcher.clusters.k8s.api import Api
from launcher.clusters.k8s.names import JOB, POD, PREFETCH, RUN_LABEL, SEQUENCER, Names, Resource
from launcher.clusters.k8s.results import Results
from launcher.clusters.k8s.site import Site, labelled
from launcher.runs.status import Observation
from launcher.settings.kinds import Device
from validations.errors import ClusterError

_CUT_SHORT = "its submission is not complete; if that was cut short, `submit` finishes it"
_NAMES_A_REQUEST = 200
"""No request holds more, since the names travel in its URL."""

Record = dict[str, Any]


def observe(sites: Sequence[Site]) -> list[Observed]:
    """Returns each run's stages. Each kind of object is listed once for all runs that share a connection."""
    groups: dict[Api, list[Site]] = defaultdict(list)
    for site in filter(lambda site: site.was_sent, sites):
        groups[site.api].append(site)
    seen: dict[Site, Observed] = {}
    for api, group in groups.items():
        # Noted first, since the Secret of a submission that begins meanwhile must stay.
        secrets = {site: run_secret.noted(site) for site in group}
        listing = _Listing(api, group)
        seen |= {site: _Observer(site, listing).stages() for site in group}
        for site, secret in secrets.items():
            if secret and site in listing.submitted and all(map(_is_over, seen[site].values())):
                run_secret.delete(site, secret)
    return [seen.get(site, {}) for site in sites]


def _is_over(seen: Observation) -> bool:
    return seen.state.is_over or records.is_final(seen.record)


class _Listing:
    """Lists the objects, events and records of several runs together, each when it is first needed."""

    def __init__(self, api: Api, sites: Sequence[Site]) -> None:
        self._api, self._sites = api, sites
        # Noted before anything is listed, since the objects of the other runs may come into being meanwhile.
        self.submitted = {site for site in sites if site.submitted_file.exists()}
        named = f"{RUN_LABEL} in ({','.join(site.names.run for site in sites)})"
        self._selector = named if len(sites) <= _NAMES_A_REQUEST else RUN_LABEL
        self._objects: dict[Resource, dict[str, list[Object]]] = {}
        self._records: dict[str, dict[str, Record]] = {}
        self._tried_a_stage_pod: set[str] = set()
        self._of_sweeps: dict[str, list[list[Object]]] = {}

    def find(self, site: Site, resource: Resource) -> list[Object]:
        if resource not in self._objects:
            by_run = self._objects[resource] = defaultdict(list)
            for item in self._api.find(resource, labelSelector=self._selector):
                by_run[item["metadata"]["labels"][RUN_LABEL]].append(item)
        return self._objects[resource][site.names.run]

    def get(self, site: Site, resource: Resource, name: str) -> Object | None:
        return next((item for item in self.find(site, resource) if item["metadata"]["name"] == name), None)

    def helper(self, site: Site, stage: Object, part: str) -> tuple[Object | None, list[Object]]:
        """Returns a stage's sequencer or prefetch Job, which is the run's own or its sweep's, and its pods."""
        if not turns.holder(stage):
            jobs, pods = self.find(site, JOB), self.find(site, POD)
        else:
            if site.family not in self._of_sweeps:
                selector = Names(site.family).selector
                self._of_sweeps[site.family] = [self._api.find(r, labelSelector=selector) for r in (JOB, POD)]
            jobs, pods = self._of_sweeps[site.family]
        return next(iter(labelled(jobs, part)), None), labelled(pods, part)

    @cached_property
    def _all_warnings(self) -> dict[str, list[Object]]:
        by_uid = defaultdict(list)
        for event in self._api.warnings():
            by_uid[event["involvedObject"].get("uid")].append(event)
        return by_uid

    def warnings(self, item: Object) -> list[Object]:
        return (
            self._all_warnings[item["metadata"]["uid"]] if len(self._sites) > 1 else self._api.warnings(item)
        )

    @cached_property
    def _all_workloads(self) -> dict[str, Object] | None:
        return kueue.workloads(self._api)

    def why_queued(self, item: Object) -> str:
        """Returns what Kueue says of an object that it has not admitted, and nothing for any other."""
        if not kueue.is_queued(item):
            return ""
        known = self._all_workloads if len(self._sites) > 1 else kueue.workloads(self._api, item)
        return kueue.why_queued(item, known)

    def record(self, results: Results, stage: str, running_pod: Object | None = None) -> Record | None:
        """Reads a stage's record. Those of a whole sweep are read along with it, through any point's pod."""
        site, family = results.site, results.site.family
        if len(self._sites) == 1 or results.are_here or site not in self.submitted:
            return results.record(stage, running_pod)
        if not results.are_on_a_volume:
            return None
        if family not in self._tried_a_stage_pod:
            self._tried_a_stage_pod.add(family)
            with suppress(ClusterError):  # it may just have ended
                if pod := next(self._running_pods(family), None):
                    self._records[family] = self._read_records(results, family, stage, pod)
        # A reader pod is made only for a stage that is over.
        if family not in self._records and not running_pod:
            self._records[family] = {}
            with suppress(ClusterError):
                self._records[family] = self._read_records(results, family, stage, None)
        return self._records.get(family, {}).get(results.folder_of(stage))

    def _running_pods(self, family: str) -> Iterator[Object]:
        for site in (site for site in self._sites if site.family == family):
            pods = site.by_stage(self.find(site, POD))
            yield from (
                pod for stage in site.run.stage_names for pod in pods[stage] if diagnosis.is_running(pod)
            )

    def _read_records(
        self, results: Results, family: str, stage: str, pod: Object | None
    ) -> dict[str, Record]:
        folders = [
            Results(site).folder_of(name)
            for site in self._sites
            for name in site.run.stage_names
            if site.family == family and not records.is_final(records.read_record(site.run.folder / name))
        ]
        found: dict[str, Record] = {}
        for start in range(0, len(folders), _NAMES_A_REQUEST):
            found |= results.records_in(folders[start : start + _NAMES_A_REQUEST], stage, pod)
        return found


class _Observer:
    """Judges one run's stages. A finished stage's record is kept in the local run folder, and outlives the pods."""

    def __init__(self, site: Site, listing: _Listing) -> None:
        self._site, self._listing, self._run, self._results = site, listing, site.run, Results(site)
        self._is_whole = site in listing.submitted
        self._objects = {
            stage: listing.get(site, site.kind.resource, site.names.of(stage))
            for stage in site.run.stage_names
        }
        self._pods = site.by_stage(listing.find(site, POD))
        waiting = (item for item in self._objects.values() if item and turns.turn(item) == turns.WAITING)
        others = labelled(listing.find(site, POD), SEQUENCER)
        others += [pod for item in waiting for pod in listing.helper(site, item, PREFETCH)[1]]
        # A volume that attaches to one node only must be free for a pod that is to start.
        if any(diagnosis.is_yet_to_start(pod) for pods in (*self._pods.values(), others) for pod in pods):
            self._results.dismiss_reader()

    def stages(self) -> dict[str, Observation]:
        observed = {stage: self._stage(stage) for stage in self._run.stage_names}
        for stage, seen in observed.items():
            if seen and seen.record:
                faulty_nodes.note(self._site, seen.record, self._pods[stage])
        return {stage: seen for stage, seen in observed.items() if seen}

    def _stage(self, stage: str) -> Observation | None:
        item, pods = self._objects[stage], self._pods[stage]
        if not self._run.job_id(stage):
            return Observation(State.PENDING, _CUT_SHORT) if item else None
        if not item:
            return self._gone(stage)
        if turns.HUB_REFUSED in item["metadata"].get("annotations", {}):
            return self._refused(stage, item)
        if turns.turn(item) == turns.SKIPPED:
            at_fault = item["metadata"]["annotations"][turns.SKIPPED_BECAUSE]
            return Observation(State.SKIPPED, f"{at_fault} did not succeed, and dependency=afterok")
        if turns.turn(item) == turns.WAITING:
            return self._waiting(item)
        if ending := turns.ending(item):
            return self._ended(stage, ending, pods)
        return self._active(stage, item, pods)

    def _gone(self, stage: str) -> Observation | None:
        if self._run.cancelled:
            return None
        if not records.is_final(records.read_record(self._run.folder / stage)):
            self._site.require_its_cluster()
        if not self._is_whole:
            return Observation(State.PENDING, _CUT_SHORT)
        if any(map(diagnosis.is_running, self._pods[stage])):
            return Observation(State.RUNNING, "deleted, and stopping")
        self._last_record(stage)
        return None

    def _waiting(self, item: Object) -> Observation:
        (sequencer, pods), warnings = (
            self._listing.helper(self._site, item, SEQUENCER),
            self._listing.warnings,
        )
        if not sequencer:
            if self._is_whole:
                return Observation(
                    State.CANCELLED, "the sequencer's Job was deleted before this stage's turn"
                )
            return Observation(State.PENDING, _CUT_SHORT)
        last_failure = diagnosis.diagnose_failure(pods[-1]) if pods else ""
        if turns.is_over(sequencer) and not turns.succeeded(sequencer):
            return Observation(State.FAILED, f"the sequencer failed: {last_failure}")
        if queued := self._listing.why_queued(sequencer):
            return Observation(State.PENDING, f"the sequencer {queued}")
        problem = (
            diagnosis.diagnose_pending(warnings, pods[-1])
            if pods
            else diagnosis.last_warning(warnings, sequencer)
        )
        if problem := problem or last_failure:
            return Observation(State.PENDING, f"the sequencer is stuck: {problem}")
        return Observation(State.PENDING, self._why_fetching(item) or "waits for its turn")

    def _why_fetching(self, item: Object) -> str:
        """Returns what a waiting stage says while the prefetch Job has its turn, and nothing at other times."""
        listing = self._listing
        job, pods = listing.helper(self._site, item, PREFETCH)
        if not job or turns.turn(job) != turns.RELEASED or turns.is_over(job):
            return ""
        problem = listing.why_queued(job) or (
            diagnosis.diagnose_pending(listing.warnings, pods[-1])
            if pods
            else diagnosis.last_warning(listing.warnings, job)
        )
        waits = f"waits for the Job {job['metadata']['name']} to fetch from the hub"
        return f"{waits}: {problem}" if problem else waits

    def _refused(self, stage: str, item: Object) -> Observation:
        """Keeps the cause as the stage's record, since only the prefetch Job's pod has it."""
        _, pods = self._listing.helper(self._site, item, PREFETCH)
        ends = (end for pod in pods for end in diagnosis.terminations(pod))
        cause = next(
            (end.get("message") for end in ends if end["exitCode"] == turns.EXIT_REFUSED),
            "the hub refused a model or a data set, and the pod that said which is gone. `resume` asks again",
        )
        reason = f"not started: {cause}"
        state = State.SKIPPED if self._run.stage(stage).device == Device.CPU else State.FAILED
        record: Record = {"state": state.value, "reason": reason, "attempts": [], "interrupted": False}
        if state is State.SKIPPED:
            record["at_fault"] = stage
        self._keep(stage, record | {"round": records.round_of(self._run.folder / stage)})
        return Observation(state, reason)

    def _active(self, stage: str, item: Object, pods: list[Object]) -> Observation:
        site, warnings = self._site, self._listing.warnings
        running = sorted(filter(diagnosis.is_running, pods), key=site.kind.node_of)
        record = self._listing.record(self._results, stage, running[0]) if running else _carried(pods)
        if running and record and records.is_final(record) and record["state"] == State.FAILED:
            # Only a pod that has ended tells whether it ran out of memory.
            record = {**record, "state": State.RUNNING.value, "reason": "stopping"}
        if records.is_final(record):
            self._keep(stage, record)
        stuck = filter(diagnosis.is_yet_to_start, pods)
        problem = next(filter(None, (diagnosis.diagnose_pending(warnings, pod) for pod in stuck)), "")
        if "affinity" in problem and (avoided := faulty_nodes.noted(site)):
            problem += f". It avoids {', '.join(avoided)}, as {faulty_nodes.file_of(site)} says"
        if problem and (left := list(filter(turns.left_a_faulty_node, pods))):
            problem = f"{diagnosis.diagnose_failure(left[-1])}, so a pod is replaced: {problem}"
        if running:
            lost = next(filter(None, map(diagnosis.diagnose_failure, pods)), "")
            note = f"a pod was replaced: {lost}" if lost else ""
            return Observation(State.RUNNING, problem or note, record)
        if queued := self._listing.why_queued(item):
            problem = queued
        elif not pods:
            problem = diagnosis.last_warning(warnings, item)
        elif not problem and any(map(diagnosis.terminations, pods)):
            return Observation(State.RUNNING, diagnosis.diagnose_failure(pods[-1]), record)
        return Observation(State.PENDING, problem or "starting", record)

    def _ended(self, stage: str, ending: Object, pods: list[Object]) -> Observation:
        seen = Observation(State.SUCCEEDED, record=self._last_record(stage))
        if ending["type"] != "Failed":
            return seen
        condition = f"{ending.get('reason', '')} {ending.get('message', '')}".strip()
        if "deadline" in condition.lower() and not seen.record and self._results.are_on_a_volume:
            image = self._site.kind.pod_template(self._site.stage(stage)[-1])["spec"]["containers"][0][
                "image"
            ]
            reason = f"left no record in its time. Check that the image {image} can be pulled, and that a node has room"
        elif "deadline" in condition.lower():
            saved = "saved its work" in (seen.record or {}).get("reason", "")
            reason = "reached its time limit, and saved its work" if saved else "reached its time limit"
        else:
            reason = next(filter(None, map(diagnosis.diagnose_failure, reversed(pods))), "")
            reason = reason or (seen.record or {}).get("reason") or condition
        return replace(seen, state=State.FAILED, reason=reason)

    def _last_record(self, stage: str) -> Record | None:
        kept = records.read_record(self._run.folder / stage)
        if kept and State(kept["state"]).is_over:
            return kept
        record = _carried(self._pods[stage])
        if not records.is_final(record) and self._results.are_on_a_volume:
            record = self._listing.record(self._results, stage) or record
        if record and State(record["state"]).is_over:
            self._keep(stage, record)
        return record

    def _keep(self, stage: str, record: Record | None) -> None:
        folder = self._run.folder / stage
        if record and not records.is_final(records.read_record(folder)):
            with suppress(OSError):  # somebody else's run can be looked at too
                records.write_record(folder, record)


def _carried(pods: list[Object]) -> Record | None:
    """Returns the record that a pod left in its termination message: a final one, else the newest."""
    found = []
    for end in (end for pod in pods for end in diagnosis.terminations(pod)):
        with suppress(ValueError):
            record = json.loads(end.get("message", ""))
            if isinstance(record, dict) and {"state", "attempts"} <= record.keys():
                found.append(record)
    # A pod that ran out of memory has added that to the reason.
    final = max(filter(records.is_final, found), key=lambda record: len(record["reason"]), default=None)
    return final or (found[-1] if found else None)
