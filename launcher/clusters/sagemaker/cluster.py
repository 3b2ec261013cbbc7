"""Implements `cluster=sm_jobs`."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from launcher.bootstrap.sagemaker import layout
from launcher.bootstrap.sagemaker.aws import AwsError
from launcher.clusters import listing
from launcher.clusters.base import Cluster, Finding, LogChunk, check_after
from launcher.clusters.errors import RefusalError
from launcher.clusters.sagemaker import images, pipeline, requests, sweep_states
from launcher.clusters.sagemaker.channels import check_data, data_warnings
from launcher.clusters.sagemaker.settings import SageMakerSettings
from launcher.clusters.sagemaker.submitted import Submitted
from launcher.plan import Plan
from launcher.rendering import render_template, to_json
from launcher.runs.run import Run
from launcher.runs.status import Observation
from validations.errors import Fault, UsageError

_JOB_NAME = re.compile(r"[a-zA-Z0-9][a-zA-Z0-9-]{0,62}")
_TAKEN_IN_S3 = (layout.CODE_CHANNEL, layout.RECIPES, "data", "artifacts")


class SageMakerCluster(Cluster[SageMakerSettings]):
    name = "sm_jobs"
    settings_model = SageMakerSettings
    shares_files = False
    default_image = images.DEFAULT
    poll_seconds = 15
    fixed_keys = ("sm_jobs_config.role", "sm_jobs_config.output_path", "sm_jobs_config.region")

    def shared_place(self, plan: Plan) -> str:
        """The entry point keeps the board in S3. The default bucket is one for each region."""
        config = self.settings.sm_jobs_config
        return (config.output_path or f"the bucket of {config.region}").rstrip("/")

    def check(self, plan: Plan) -> Iterable[Fault]:
        yield from check_after(plan, _JOB_NAME.fullmatch, "the name of a training job")
        for name in (job.name for job in plan.jobs if job.name in _TAKEN_IN_S3):
            problem = "on SageMaker, the run's folder in S3 has a folder of that name already"
            yield Fault("stages", problem, "Give the stage another name", name)
        for job in plan.to_run:
            yield from check_data(self.settings.sm_jobs_config, job)
            yield from requests.check_request(self.settings.sm_jobs_config, plan, job)

    def warnings(self, plan: Plan) -> Iterable[str]:
        for job in plan.to_run:
            yield from data_warnings(job)
        for job in (job for job in plan.to_run if job.instance.device_count):
            if large := dict.fromkeys(item.name for item in job.hub if item.part != "tokenizer"):
                yield (
                    f"{job.name} fetches {', '.join(large)} from the hub while its accelerators wait, since "
                    "SageMaker's jobs share no cache. To spare them, name it in a `download` stage instead."
                )

    def render(self, plan: Plan) -> Mapping[str, str]:
        config = self.settings.sm_jobs_config
        built = {job.name: requests.request(config, plan, job) for job in plan.to_run}
        files = {f"{stage}/{layout.REQUEST}": to_json(request) for stage, request in built.items()}
        if len(built) > 1:
            files["pipeline.json"] = to_json(pipeline.definition(built, plan.edges, plan.dependency))
        earlier = plan.after if plan.after and plan.after.run_dir else None
        script = render_template(
            "sagemaker/submit.sh.j2",
            plan.templates_dir,
            plan=plan,
            secrets=plan.secrets,
            after=list(dict.fromkeys(earlier.job_ids)) if earlier else (),
            foreign_run=earlier and earlier.job_ids and earlier.cluster != self.name,
        )
        return files | {
            layout.MANIFEST: to_json(asdict(requests.manifest(config, plan))),
            "submit.sh": script,
        }

    def submit(self, run: Run, secrets: Mapping[str, str]) -> None:
        from launcher.clusters.sagemaker import submission

        submission.submit(run.folder, secrets)

    def stays_to_watch(self) -> bool:
        return self.settings.sm_jobs_config.wait

    def doctor(self, plan: Plan) -> Iterable[Finding]:
        from launcher.clusters.sagemaker.doctor import diagnose

        return diagnose(self.settings.sm_jobs_config, plan)

    def observe(self, run: Run) -> Mapping[str, Observation]:
        submitted = Submitted.find(run)
        return submitted.observe() if submitted else {}

    def observe_many(self, runs: Sequence[Run]) -> Sequence[Mapping[str, Observation]]:
        return listing.observe_many(runs, sweep_states.list_states, self.observe)

    def is_full(self, refusal: Exception) -> bool:
        return isinstance(refusal, AwsError) and refusal.code == "ResourceLimitExceeded"

    def grace_period(self) -> int:
        return layout.GRACE_SECONDS

    def cancel(self, run: Run) -> None:
        if submitted := Submitted.find(run):
            submitted.cancel()

    def logs(self, run: Run, stage: str, node: int, cursor: Any = None) -> LogChunk:
        try:
            submitted = Submitted.find(run)
            return submitted.logs(stage, node, cursor) if submitted else LogChunk("", cursor)
        except AwsError as error:
            if error.is_denial:  # `logs -f` retries all else
                raise RefusalError(403, str(error)) from error
            raise

    def fetch(self, run: Run, stages: Sequence[str]) -> None:
        if all(origins := [stage.reused_from for stage in run.record.stages]):
            raise UsageError(f"every stage of {run.folder.name} is reused, so fetch {origins[-1]} instead.")
        submitted = Submitted.find(run)
        if not submitted or not submitted.job_ids:
            raise UsageError(f"{run.folder.name} has not been submitted, so there is nothing to fetch.")
        submitted.fetch(stages)
