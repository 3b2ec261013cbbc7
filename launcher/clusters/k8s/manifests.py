"""Renders a run's manifests and submit.sh."""

import json
import re
from collections.abc import Mapping, Sequence

import yaml

from launcher.bootstrap import prefetch
from launcher.bootstrap.k8s.turns import Object
from launcher.clusters.base import awaited_jobs
from launcher.clusters.k8s import names, payload, placeholders, prefetching
from launcher.clusters.k8s.kinds import KINDS
from launcher.clusters.k8s.kinds.base import Workload
from launcher.clusters.k8s.merging import merged
from launcher.clusters.k8s.names import PREFETCH, READER, REFUSAL_FILE, STAGE_FILE, Names, stage_label
from launcher.clusters.k8s.pods import Pods
from launcher.clusters.k8s.sequencing import Sequencing, may_have_a_secret
from launcher.clusters.k8s.settings import KubernetesSettings
from launcher.clusters.k8s.storage import Storage
from launcher.plan import Job, Plan
from launcher.rendering import PlainDumper, render_template, to_json


class _Dumper(PlainDumper):
    def text(self, value: str) -> yaml.ScalarNode:
        # kubectl reads more as numbers and flags than PyYAML does: 1e5, 0o7, y.
        style = "|" if "\n" in value else '"' if re.fullmatch(r"[-+.\d].*|[yYnN]", value) else None
        return self.represent_scalar("tag:yaml.org,2002:str", value, style)


_Dumper.add_representer(str, _Dumper.text)


def documents(objects: Sequence[Object]) -> str:
    return yaml.dump_all(objects, Dumper=_Dumper, sort_keys=False, width=1000)


class Manifests:
    def __init__(self, settings: KubernetesSettings, plan: Plan) -> None:
        self.settings, self.plan, self.kind = settings, plan, KINDS[settings.kind]
        self.names, self.storage = Names(plan.run_id), Storage(settings, plan)
        self.pods = Pods(self.storage)
        # A resumed run has the sequencer's files of its launch, which must be written anew even for one stage.
        stages = plan.jobs if plan.round else plan.to_run
        self.is_sequenced = len(stages) > 1 or bool(awaited_jobs(plan, "k8s"))
        self.to_fetch = prefetching.wanted(self.storage)
        self.is_watched = placeholders.is_watched(self.storage)

    def files(self) -> Mapping[str, str]:
        files = {f"{job.name}/{STAGE_FILE}": documents(self.stage(job)) for job in self.plan.to_run}
        files |= {f"k8s/{name}.yaml": documents(objects) for name, objects in self.shared().items()}
        plan = self.plan
        files["submit.sh"] = render_template(
            "k8s/submit.sh.j2", plan.templates_dir, plan=plan, secrets=plan.secrets
        )
        loss = self.storage.unaccepted_loss
        files[REFUSAL_FILE] = f"nothing was submitted: {loss}\n" if loss else ""
        to_fetch = {prefetch.FILE: to_json(self.to_fetch)} if self.to_fetch else {}
        return files | to_fetch | payload.rendered(self.storage, list(to_fetch))

    def stage(self, job: Job) -> list[Object]:
        settings = self.settings
        workload = Workload(
            settings,
            job,
            self.plan.max_restarts,
            self.names.metadata(settings, stage_label(job.name)),
            self.names.marks(settings, stage_label(job.name)),
            merged(self.pods.stage(job), placeholders.for_stage(self.storage, job)),
        )
        *others, own = self.kind.objects(workload)
        if self.is_sequenced:
            own = self.kind.held(own)
        elif settings.queue:
            own = merged(own, self.kind.suspension(True))
        return [*others, own]

    def shared(self) -> dict[str, list[Object]]:
        """Returns the objects of no one stage, by file name.

        ConfigMaps and the Secret are filled when they are sent.
        """
        parts = {part: [names.CONFIG_MAP.new(self._metadata(part))] for part in ("runtime", "files")}
        if may_have_a_secret(self.plan):
            parts["secrets"] = [names.SECRET.new(self._metadata("secrets"))]
        if self.to_fetch or self.plan.round:  # that of an earlier round must not be sent again
            parts[PREFETCH] = [prefetching.job(self.pods)] if self.to_fetch else []
        has_secrets = self.plan.secrets or self.plan.optional_secrets
        if self.is_sequenced or self.to_fetch or self.is_watched or has_secrets:
            sequencing = Sequencing(self.pods, [self.plan], prefetches=bool(self.to_fetch))
            told = sequencing.chain(self.plan) | sequencing.helpers()
            parts |= sequencing.parts(self.pods.sequencer(json.dumps(told)))
        if self.storage.lasts:
            metadata = self._metadata(READER)
            metadata["generateName"] = metadata.pop("name") + "-"
            parts[READER] = [names.POD.new(metadata, spec=self.pods.reader())]
        return parts

    def _metadata(self, part: str) -> Object:
        return self.pods.names_for(part).metadata(self.settings, part)
