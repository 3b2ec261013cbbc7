"""Builds a sequencer's objects, and what it is told, for a run or for a whole sweep."""

from collections.abc import Sequence
from dataclasses import dataclass

from launcher.bootstrap.k8s import turns
from launcher.bootstrap.k8s.turns import Object
from launcher.clusters.base import awaited_jobs
from launcher.clusters.k8s import names
from launcher.clusters.k8s.kinds import KINDS, parse_job_id
from launcher.clusters.k8s.kinds.base import Kind, seconds_to_live
from launcher.clusters.k8s.kinds.job import failure_policy
from launcher.clusters.k8s.merging import merged
from launcher.clusters.k8s.names import PREFETCH, SEQUENCER, Names, Resource, without_empty
from launcher.clusters.k8s.settings import QUEUE_LABEL, KubernetesSettings
from launcher.plan import Plan

_RESTARTS = 1000
_NAMES_A_ROLE = 5000
"""The cluster stores no object of more than about a megabyte."""


@dataclass(frozen=True)
class Sequencing:
    settings: KubernetesSettings
    owner: Names
    """This names the run or the sweep that the sequencer belongs to."""
    prefetches: bool = False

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
        } | (self._prefetch() if self.prefetches else {})

    def _prefetch(self) -> Object:
        name = self.owner.of_part(PREFETCH)
        return {
            "prefetch": {"name": name, "path": names.JOB.path(name), "release": self._release(KINDS["Job"])}
        }

    def _release(self, kind: Kind) -> Object:
        # With Kueue, `suspend` is Kueue's to lift: the object only joins the queue.
        queue = self.settings.queue
        go = {"metadata": {"labels": {QUEUE_LABEL: queue}}} if queue else kind.suspension(False)
        return dict(merged({"metadata": {"annotations": {turns.TURN: turns.RELEASED}}}, go))

    def parts(self, plans: Sequence[Plan], pod: Object) -> dict[str, list[Object]]:
        """Returns the objects of a sequencer for these runs, by file name."""
        spec = {
            "backoffLimit": _RESTARTS,
            "podFailurePolicy": failure_policy(),
            "ttlSecondsAfterFinished": seconds_to_live(self.settings),
            "template": {"metadata": self.owner.marks(self.settings, SEQUENCER), "spec": pod},
        }
        job = names.JOB.new(self.owner.metadata(self.settings, SEQUENCER), spec=without_empty(spec))
        return ({} if self.settings.sequencer_service_account else self._access(plans)) | {SEQUENCER: [job]}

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
            if self.prefetches and not number:
                rules.append(_rule(names.JOB, [self.owner.of_part(PREFETCH)], "get", "patch"))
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


def may_have_a_secret(plan: Plan) -> bool:
    """The nodes of a stage know each other by a secret too."""
    return bool(plan.secrets or plan.optional_secrets) or any(job.nodes > 1 for job in plan.jobs)


def _awaited(plan: Plan) -> list[tuple[Resource, str]]:
    return list(filter(None, map(parse_job_id, awaited_jobs(plan, "k8s"))))


def _rule(resource: Resource, named: list[str], *verbs: str) -> Object:
    where = {"apiGroups": [resource.group], "resources": [resource.plural]}
    return where | {"resourceNames": named, "verbs": list(verbs)}
