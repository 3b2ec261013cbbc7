"""Each stage's state, from its object, its pods and the agent's record."""

import json
from contextlib import suppress
from dataclasses import replace
from typing import Any

from launcher.agent import records
from launcher.agent.records import State
from launcher.bootstrap.k8s import turns
from launcher.bootstrap.k8s.turns import Object
from launcher.clusters.k8s import diagnosis
from launcher.clusters.k8s.names import JOB
from launcher.clusters.k8s.results import Results
from launcher.clusters.k8s.site import Site
from launcher.runs.status import Observation

_CUT_SHORT = "its submission is not complete; if that was cut short, `submit` finishes it"

Record = dict[str, Any]


class Look:
    """One look at a run. The record of a stage that is over is kept in the run folder here, and outlives the pods."""

    def __init__(self, site: Site, results: Results) -> None:
        self._site, self._results, self._run = site, results, site.run
        self._is_whole = site.submitted_file.exists()
        self._objects = {item["metadata"]["name"]: item for item in site.find(site.kind.resource)}
        self._pods = site.pods()
        # A volume that attaches to one node only must be free for a pod that is to start.
        if any(diagnosis.is_yet_to_start(pod) for pods in self._pods.values() for pod in pods):
            results.dismiss_reader()

    def stages(self) -> dict[str, Observation]:
        observed = {stage: self._stage(stage) for stage in self._run.stage_names}
        return {stage: seen for stage, seen in observed.items() if seen}

    def _stage(self, stage: str) -> Observation | None:
        item, pods = self._objects.get(self._site.names.of(stage)), self._pods[stage]
        if not self._run.job_id(stage):
            return Observation(State.PENDING, _CUT_SHORT) if item else None
        if not item:
            return self._gone(stage)
        if turns.turn(item) == turns.SKIPPED:
            at_fault = item["metadata"]["annotations"][turns.SKIPPED_BECAUSE]
            return Observation(State.SKIPPED, f"{at_fault} did not succeed, and dependency=afterok")
        if turns.turn(item) == turns.WAITING:
            return self._waiting()
        if ending := turns.ending(item):
            return self._ended(stage, ending, pods)
        return self._active(stage, item, pods)

    def _gone(self, stage: str) -> Observation | None:
        if self._run.cancelled:
            return None
        if not self._is_whole:
            return Observation(State.PENDING, _CUT_SHORT)
        if any(map(diagnosis.is_running, self._pods[stage])):
            return Observation(State.RUNNING, "deleted, and stopping")
        self._last_record(stage)
        return None

    def _waiting(self) -> Observation:
        site, pods = self._site, self._pods["sequencer"]
        sequencer = site.api.get(JOB, site.names.of("sequencer"))
        if not sequencer:
            if self._is_whole:
                return Observation(
                    State.CANCELLED, "the sequencer's Job was deleted before this stage's turn"
                )
            return Observation(State.PENDING, _CUT_SHORT)
        last_death = diagnosis.death(pods[-1]) if pods else ""
        if turns.is_over(sequencer) and not turns.succeeded(sequencer):
            return Observation(State.FAILED, f"the sequencer failed: {last_death}")
        problem = (
            diagnosis.obstacle(site.api, pods[-1]) if pods else diagnosis.last_warning(site.api, sequencer)
        )
        if problem := problem or last_death:
            return Observation(State.PENDING, f"the sequencer is stuck: {problem}")
        return Observation(State.PENDING, "waits for its turn")

    def _active(self, stage: str, item: Object, pods: list[Object]) -> Observation:
        site = self._site
        running = sorted(filter(diagnosis.is_running, pods), key=site.kind.node_of)
        record = self._results.record(stage, running[0]) if running else _carried(pods)
        if running and record and records.is_final(record) and record["state"] == State.FAILED:
            # Only a pod that has ended tells whether it ran out of memory.
            record = {**record, "state": State.RUNNING.value, "reason": "stopping"}
        if records.is_final(record):
            self._keep(stage, record)
        stuck = filter(diagnosis.is_yet_to_start, pods)
        problem = next(filter(None, (diagnosis.obstacle(site.api, pod) for pod in stuck)), "")
        if running:
            lost = next(filter(None, map(diagnosis.death, pods)), "")
            note = f"a pod was replaced: {lost}" if lost else ""
            return Observation(State.RUNNING, problem or note, record)
        if not pods:
            queue = site.settings.queue
            problem = diagnosis.last_warning(site.api, item) or (
                f"waits in the queue {queue}" if queue else ""
            )
        elif not problem and any(map(diagnosis.terminations, pods)):
            return Observation(State.RUNNING, diagnosis.death(pods[-1]), record)
        return Observation(State.PENDING, problem or "starting", record)

    def _ended(self, stage: str, ending: Object, pods: list[Object]) -> Observation:
        seen = Observation(State.SUCCEEDED, record=self._last_record(stage))
        if ending["type"] != "Failed":
            return seen
        said = f"{ending.get('reason', '')} {ending.get('message', '')}".strip()
        if "deadline" in said.lower():
            saved = "saved its work" in (seen.record or {}).get("reason", "")
            reason = "reached its time limit" + ", and saved its work" * saved
        else:
            reason = next(filter(None, map(diagnosis.death, reversed(pods))), "")
            reason = reason or (seen.record or {}).get("reason") or said
        return replace(seen, state=State.FAILED, reason=reason)

    def _last_record(self, stage: str) -> Record | None:
        kept = records.read_record(self._run.folder / stage)
        if kept and State(kept["state"]).is_over:
            return kept
        record = _carried(self._pods[stage])
        if not records.is_final(record) and self._results.are_on_a_volume:
            record = self._results.record(stage) or record
        if record and State(record["state"]).is_over:
            self._keep(stage, record)
        return record

    def _keep(self, stage: str, record: Record | None) -> None:
        folder = self._run.folder / stage
        if record and not records.is_final(records.read_record(folder)):
            with suppress(OSError):  # somebody else's run can be looked at too
                records.write_record(folder, record)


def _carried(pods: list[Object]) -> Record | None:
    """The record that a pod left in its termination message: a final one, else the newest."""
    found = []
    for end in (end for pod in pods for end in diagnosis.terminations(pod)):
        with suppress(ValueError):
            record = json.loads(end.get("message", ""))
            if isinstance(record, dict) and {"state", "attempts"} <= record.keys():
                found.append(record)
    # A pod that ran out of memory has added that to the reason.
    final = max(filter(records.is_final, found), key=lambda record: len(record["reason"]), default=None)
    return final or (found[-1] if found else None)
