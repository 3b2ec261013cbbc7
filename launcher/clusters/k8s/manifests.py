"""Renders a run's manifests and submit.sh."""

import re
from collections.abc import Mapping, Sequence

import yaml

from launcher.bootstrap.k8s import turns
from launcher.bootstrap.k8s.turns import Object
from launcher.clusters.base import awaited_jobs
from launcher.clusters.k8s import names, payload
from launcher.clusters.k8s.kinds import KINDS, parse_job_id
from launcher.clusters.k8s.kinds.base import Workload, seconds_to_live
from launcher.clusters.k8s.kinds.job import failure_policy
from launcher.clusters.k8s.merging import merged
from launcher.clusters.k8s.names import REFUSAL_FILE, STAGE_FILE, Names, Resource, without_empty
from launcher.clusters.k8s.pods import Pods
from launcher.clusters.k8s.settings import QUEUE_LABEL, KubernetesSettings
from launcher.clusters.k8s.storage import Storage
from launcher.plan import Job, Plan
from launcher.rendering import PlainDumper, render_template

_SEQUENCER_RESTARTS = 1000


class _Dumper(PlainDumper):
    def text(self, value: str) -> yaml.ScalarNode:
        # kubectl reads more as numbers and flags than PyYAML does: 1e5, 0o7, y.
        style = "|" if "\n" in value else '"' if re.fullmatch(r"[-+.\d].*|[yYnN]", value) else None
        return self.represent_scalar("tag:yaml.org,2002:str", value, style)


_Dumper.add_representer(str, _Dumper.text)


def _documents(objects: Sequence[Object]) -> str:
    return yaml.dump_all(objects, Dumper=_Dumper, sort_keys=False, width=1000)


class Manifests:
    def __init__(self, settings: KubernetesSettings, plan: Plan) -> None:
        self.settings, self.plan, self.kind = settings, plan, KINDS[settings.kind]
        self.names, self.storage = Names(plan.run_id), Storage(settings, plan)
        self.pods = Pods(self.storage)
        self.after = awaited_jobs(plan, "k8s")
        self.is_sequenced = len(plan.jobs) > 1 or bool(self.after)
        self.has_groups = any(job.nodes > 1 for job in plan.jobs)

    def files(self) -> Mapping[str, str]:
        files = {f"{job.name}/{STAGE_FILE}": _documents(self.stage(job)) for job in self.plan.jobs}
        files |= {f"k8s/{name}.yaml": _documents(objects) for name, objects in self.shared().items()}
        plan = self.plan
        files["submit.sh"] = render_template(
            "k8s/submit.sh.j2", plan.templates_dir, plan=plan, secrets=plan.secrets
        )
        loss = self.storage.unaccepted_loss
        files[REFUSAL_FILE] = f"nothing was submitted: {loss}\n" if loss else ""
        return files | payload.rendered(self.storage)

    def stage(self, job: Job) -> list[Object]:
        settings = self.settings
        workload = Workload(
            settings,
            job,
            self.plan.max_restarts,
            self.names.metadata(settings, job.name),
            self.names.marks(settings, job.name),
            self.pods.stage(job),
        )
        *others, own = self.kind.objects(workload)
        if self.is_sequenced or settings.queue:
            own = merged(own, self.kind.suspension(True))
        if self.is_sequenced:
            own = merged(own, {"metadata": {"annotations": {turns.TURN: turns.WAITING}}})
        elif settings.queue:
            own = merged(own, {"metadata": {"labels": {QUEUE_LABEL: settings.queue}}})
        return [*others, own]

    def shared(self) -> dict[str, list[Object]]:
        """Returns the objects of no one stage, by file name.

        ConfigMaps and the Secret are filled when they are sent.
        """
        parts = {part: [names.CONFIG_MAP.new(self._metadata(part))] for part in ("runtime", "files")}
        if self.plan.secrets or self.plan.optional_secrets or self.has_groups:
            parts["secrets"] = [names.SECRET.new(self._metadata("secrets"))]
        if self.is_sequenced and not self.settings.sequencer_service_account:
            parts |= self._access()
        if self.is_sequenced:
            parts["sequencer"] = [self._sequencer()]
        if self.storage.lasts:
            metadata = self._metadata("reader")
            metadata["generateName"] = metadata.pop("name") + "-"
            parts["reader"] = [names.POD.new(metadata, spec=self.pods.reader())]
        return parts

    def _metadata(self, part: str) -> Object:
        return self.pods.names_for(part).metadata(self.settings, part)

    def _awaited(self) -> list[tuple[Resource, str]]:
        return list(filter(None, map(parse_job_id, self.after)))

    def _access(self) -> dict[str, list[Object]]:
        def rule(resource: Resource, named: list[str], *verbs: str) -> Object:
            where = {"apiGroups": [resource.group], "resources": [resource.plural]}
            return where | {"resourceNames": named, "verbs": list(verbs)}

        metadata, name = self._metadata("sequencer"), self.names.of("sequencer")
        rules = [
            rule(self.kind.resource, [self.names.of(job.name) for job in self.plan.jobs], "get", "patch")
        ]
        rules += [rule(resource, [earlier], "get") for resource, earlier in self._awaited()]
        binding = names.ROLE_BINDING.new(
            metadata,
            roleRef={"apiGroup": names.ROLE.group, "kind": "Role", "name": name},
            subjects=[{"kind": "ServiceAccount", "name": name}],
        )
        return {
            "role": [names.ACCOUNT.new(metadata), names.ROLE.new(metadata, rules=rules)],
            "binding": [binding],
        }

    def _sequencer(self) -> Object:
        queue = self.settings.queue
        # With Kueue, `suspend` is Kueue's to lift: the stage only joins the queue.
        go = {"metadata": {"labels": {QUEUE_LABEL: queue}}} if queue else self.kind.suspension(False)
        chain = {
            "dependency": self.plan.dependency,
            "after": [{"name": name, "path": resource.path(name)} for resource, name in self._awaited()],
            "stages": [
                {"name": job.name, "path": self.kind.resource.path(self.names.of(job.name))}
                for job in self.plan.to_run
            ],
            "release": merged({"metadata": {"annotations": {turns.TURN: turns.RELEASED}}}, go),
        }
        spec = {
            "backoffLimit": _SEQUENCER_RESTARTS,
            "podFailurePolicy": failure_policy(),
            "ttlSecondsAfterFinished": seconds_to_live(self.settings),
            "template": {
                "metadata": self.names.marks(self.settings, "sequencer"),
                "spec": self.pods.sequencer(chain),
            },
        }
        return names.JOB.new(self._metadata("sequencer"), spec=without_empty(spec))
