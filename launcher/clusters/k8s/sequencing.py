"""Builds a sequencer's objects, and what it is told, for a run or for a whole sweep."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from launcher.bootstrap.k8s import turns
from launcher.bootstrap.k8s.turns import Object
from launcher.clusters.base import awaited_jobs
from launcher.clusters.k8s import names, placeholders
from launcher.clusters.k8s.kinds import KINDS, parse_job_id
from launcher.clusters.k8s.kinds.base import Kind, seconds_to_live
from launcher.clusters.k8s.kinds.job import failure_policy
from launcher.clusters.k8s.merging import merged
from launcher.clusters.k8s.names import PREFETCH, SEQUENCER, Names, Resource, without_empty
from launcher.clusters.k8s.pods import Pods
from launcher.clusters.k8s.settings import QUEUE_LABEL, KubernetesSettings
from launcher.clusters.k8s.storage import Storage
from launcher.plan import Plan

_RESTARTS = 1000
_NAMES_A_ROLE = 5000
"""The cluster stores no object of more than about a megabyte."""


@dataclass(frozen=True)
class Sequencing:
    pods: Pods
    """These are the pods of the run or the sweep that the sequencer belongs to."""
    plans: Sequence[Plan]
    prefetches: bool

    @property
    def settings(self) -> KubernetesSettings:
        return self.pods.settings

    @property
    def owner(self) -> Names:
        return self.pods.names

    @cached_property
    def _watched(self) -> set[str]:
        return {plan.run_id for plan in self.plans if placeholders.is_watched(Storage(self.settings, plan))}

    @property
    def _resource(self) -> Resource:
        return KINDS[self.settings.kind].resource

    def chain(self, plan: Plan) -> Object:
        """Returns the run as bootstrap/k8s/chains.py takes it."""
        own = Names(plan.run_id)
        return {
            "dependency": plan.dependency,
            "after": [{"name": name, "path": resource.path(name)} for resource, name in _awaited(plan)],
            "stages": [
                {"name": stage, "path": self._resource.path(own.of(stage)), "needs": list(needs)}
                for stage, needs in plan.edges.items()
            ],
            "release": self._release(KINDS[self.settings.kind]),
        } | ({"watched": own.run} if plan.run_id in self._watched else {})

    def helpers(self) -> Object:
        """Returns what the sequencer is told of the prefetch Job and of the placeholders, if it has them."""
        name, told = self.owner.of_part(PREFETCH), {}
        if self.prefetches:
            told["prefetch"] = {
                "name": name,
                "path": names.JOB.path(name),
                "release": self._release(KINDS["Job"]),
            }
        if self._watched:
            told["placeholders"] = placeholders.spec(self.pods)
        return told

    def _release(self, kind: Kind) -> Object:
        # With Kueue, `suspend` is Kueue's to lift: the object only joins the queue.
        queue = self.settings.queue
        go = {"metadata": {"labels": {QUEUE_LABEL: queue}}} if queue else kind.suspension(False)
        return dict(merged({"metadata": {"annotations": {turns.TURN: turns.RELEASED}}}, go))

    def parts(self, pod: Object) -> dict[str, list[Object]]:
        """Returns the objects of the sequencer, by file name."""
        spec = {
            "backoffLimit": _RESTARTS,
            "podFailurePolicy": failure_policy(),
            "ttlSecondsAfterFinished": seconds_to_live(self.settings),
            "template": {"metadata": self.owner.marks(self.settings, SEQUENCER), "spec": pod},
        }
        job = names.JOB.new(self.owner.metadata(self.settings, SEQUENCER), spec=without_empty(spec))
        return ({} if self.settings.sequencer_service_account else self._access(self.plans)) | {
            SEQUENCER: [job]
        }

    def _access(self, plans: Sequence[Plan]) -> dict[str, list[Object]]:
        stages = [Names(plan.run_id).of(job.name) for plan in plans for job in plan.to_run]
        secrets = [Names(plan.run_id).of_part("secrets") for plan in plans if may_have_a_secret(plan)]
        awaited = dict.fromkeys(earlier for plan in plans for earlier in _awaited(plan))
        metadata = self.owner.metadata(self.settings, SEQUENCER)
        roles, bindings = [names.ACCOUNT.new(metadata)], []
        for number, start in enumerate(range(0, len(stages), _NAMES_A_ROLE)):
            rules = [_rule(self._resource, stages[start : start + _NAMES_A_ROLE], "get", "patch")]
            if some := secrets[start : start + _NAMES_A_ROLE]:  # a rule without names would hold for all
                rules.append(_rule(names.SECRET, some, "delete"))
            rules += [_rule(resource, [earlier], "get") for resource, earlier in awaited if not number]
            if not number:
                rules += self._rules_for_helpers()
            own = metadata | {"name": f"{metadata['name']}-{number + 1}"} if number else metadata
            roles.append(names.ROLE.new(own, rules=rules))
            bindings.append(
                names.ROLE_BINDING.new(
                    own,
                    roleRef={"apiGroup": names.ROLE.group, "kind": "Role", "name": own["name"]},
                    subjects=[{"kind": "ServiceAccount", "name": metadata["name"]}],
                )
            )
        return {"role": roles, "binding": bindings}

    def _rules_for_helpers(self) -> list[Object]:
        rules = []
        if self.prefetches:
            rules.append(_rule(names.JOB, [self.owner.of_part(PREFETCH)], "get", "patch"))
        if self.prefetches and self.owner.run_id != self.plans[0].run_id:  # a sweep's Job has its own Secret
            rules.append(_rule(names.SECRET, [self.owner.of_part("secrets")], "delete"))
        if self._watched:
            rules.append(
                _rule(names.JOB, placeholders.job_names(self.owner), "get", "create", "patch", "delete")
            )
            # Pods have random names, so a rule cannot name them.
            rules.append({"apiGroups": [""], "resources": [names.POD.plural], "verbs": ["list"]})
        return rules


def may_have_a_secret(plan: Plan) -> bool:
    """The nodes of a stage know each other by a secret too."""
    return bool(plan.secrets or plan.optional_secrets) or any(job.nodes > 1 for job in plan.jobs)


def _awaited(plan: Plan) -> list[tuple[Resource, str]]:
    return list(filter(None, map(parse_job_id, awaited_jobs(plan, "k8s"))))


def _rule(resource: Resource, named: list[str], *verbs: str) -> Object:
    where = {"apiGroups": [resource.group], "resources": [resource.plural]}
    return where | {"resourceNames": named, "verbs": list(verbs)}
