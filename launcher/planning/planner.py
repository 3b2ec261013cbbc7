"""Turns a typed config into a Plan: picks hardware and classes, connects inputs, and asks each stage for its Job."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from launcher.clusters.image import for_device
from launcher.hardware.catalogue import UnknownInstanceError, find_instance
from launcher.hardware.instance import CPU, Instance
from launcher.plan import After, Artifact, Fingerprint, GitCode, Input, Job, Mount, Outside, Plan, Taken
from launcher.planning.edges import check_needs, with_edges
from launcher.planning.fabric import fabric_variables
from launcher.planning.fingerprints import Stamps, with_fingerprints
from launcher.planning.forecasting.findings import Findings
from launcher.planning.forecasting.forecaster import Forecaster
from launcher.planning.hub_items import named_by
from launcher.planning.old_gpus import check_gpus
from launcher.planning.outside import outside_stages
from launcher.planning.oversight import with_oversight
from launcher.planning.prices import check_prices, price_of
from launcher.planning.schema import Config, StageConfig, secrets_in
from launcher.runs.names import folder_name
from launcher.runs.stamps import stamp
from launcher.settings.dotted import is_under
from launcher.settings.kinds import Device
from launcher.stages.base import ByDevice, Context, Need, Stage
from launcher.stages.data_flow import nearest_input
from launcher.stages.model_source import MODEL_OR_ADAPTER
from launcher.stages.node_setup import check_steps, with_node_setup
from launcher.stages.resources import host_refusals, resources_for
from validations.errors import Fault, refuse
from validations.types import InputPath, absolute_path

_DEVICE_NAMES = {Device.GPU: "GPUs", Device.TRAINIUM: "Trainium", Device.CPU: "CPUs"}
_EXAMPLE_TYPES = {Device.GPU: "p5.48xlarge or h100x8", Device.TRAINIUM: "trn1.32xlarge", Device.CPU: "cpu"}


@dataclass
class Planner:
    config: Config
    catalogued: Callable[[str], Mapping[str, Any] | None]
    """Finds a model of the catalogue by its hub name."""
    faults: list[Fault] = field(default_factory=list)
    """The faults that were found before planning are reported together with the planner's own."""
    git: GitCode | None = None
    prefers_defaults: bool = False
    """If true, the plan is for the recipe's own hardware rather than for this machine."""
    outside: Sequence[Outside] = ()
    """These are the stages of `from_run`."""
    known: Mapping[str, Fingerprint] = field(default_factory=dict)
    """A resume gives the fingerprints of the stages that it keeps."""
    stamps: Stamps = field(default_factory=dict)
    findings: Findings = field(default_factory=Findings)

    @cached_property
    def _outside_stages(self) -> tuple[Stage[Any], ...]:
        return outside_stages(self.outside)

    def stages(self) -> list[Stage[Any]]:
        """Returns each stage on its hardware, and checks it. One whose hardware is unknown is left out."""
        instance = self._run_instance()
        self.faults += check_prices(self.config.launch)
        stages: list[Stage[Any]] = []
        for config in self.config.stages:
            stages += filter(None, [self._stage(config, instance, (*self._outside_stages, *stages))])
        return stages

    def plan(self, suffix: str, after: After | None, run_id: str | None = None) -> Plan:
        launch, cluster = self.config.launch, self.config.cluster
        stages = self.stages()
        inputs = (
            self._connect([*self._outside_stages, *stages]) if len(stages) == len(self.config.stages) else {}
        )
        self.faults += check_steps(launch.node_setup, stages) if inputs else ()
        self.faults += check_needs(stages) if inputs else ()
        if inputs and run_id is None:
            self.faults += self._discarded_models(stages, inputs)
        refuse(self.faults)

        trainings = {config.name for config in self.config.stages if config.kind == "training"}
        by_precedence = sorted(stages, key=lambda stage: stage.context.name not in trainings)
        name = next(filter(None, (stage.run_name() for stage in by_precedence)), stages[0].context.name)
        run_id = run_id or folder_name(name, suffix)
        jobs = with_edges(
            [self._job(s, inputs[s.context.name], run_id) for s in stages], stages, launch.schedule
        )
        plan = Plan(
            name=name,
            run_id=run_id,
            run_dir=Path(launch.base_results_dir, run_id),
            jobs=jobs,
            python=launch.python or (sys.executable if self._sees_these_files else "python3"),
            python_is_default=launch.python is None,
            install_packages=bool(cluster.default_image)
            and not (launch.container or launch.python or launch.install_stack),
            requirements=launch.requirements,
            install_stack=launch.install_stack,
            dependency=launch.dependency,
            after=after,
            pre_script=launch.pre_script,
            post_script=launch.post_script,
            max_restarts=launch.max_restarts,
            hang_timeout=launch.hang_timeout,
            templates_dir=launch.templates_dir,
            taken=self._taken(jobs, inputs),
            outside=tuple(self.outside),
        )
        plan = with_oversight(self.config, plan, self.faults)
        if self.git and not any(job.code == self.git for job in jobs):
            cure = "Name a script in it with training_cfg.entry_script, or remove git.*"
            self.faults += [Fault("git.repo_url_or_path", "no stage runs code from it", cure, self.git.url)]
        for stage, job in zip(stages, jobs, strict=True):
            if "vllm" in job.packages and (plan.install_packages or plan.install_stack):
                section = "ppo" if "ppo" in job.config else "grpo"
                problem = "must name a Python that has vLLM, which cannot be installed beside our versions"
                cure = "Give vLLM an environment of its own, in the image or on a disk that the nodes share"
                self.faults.append(Fault(f"{stage.context.key}.{section}.vllm.python", problem, cure))
            if job.fewer_nodes and not cluster.starts_on_fewer_nodes:
                problem = (
                    f"a range needs cluster=slurm; {self.config.cluster_name} starts a fixed number of nodes"
                )
                self.faults.append(
                    stage.fault(
                        "trainer.num_nodes", problem, "Give one number", f"{min(job.fewer_nodes)}-{job.nodes}"
                    )
                )
        refuse([*self.faults, *check_gpus(plan), *cluster.check(plan)])
        known = {**{one.name: one.fingerprint for one in self.outside}, **self.known}
        if cluster.login_host:
            self._stamp_on_the_cluster(plan)
        plan = with_fingerprints(plan, stages, known, self.stamps)
        return replace(
            plan, jobs=Forecaster(self.config, self.findings, self.stamps).completed(plan.jobs, stages)
        )

    def lone_jobs(self, stages: Sequence[Stage[Any]]) -> list[Job]:
        """Returns the jobs of checked stages, for `fit`. They have no edges, and may lack inputs."""
        inputs = replace(self, faults=[])._connect(stages)
        return [self._job(stage, inputs[stage.context.name], "") for stage in stages]

    def _stamp_on_the_cluster(self, plan: Plan) -> None:
        """Stamps what the jobs read there, whatever has the same name here. A dry run does not connect."""
        cluster = self.config.cluster
        reads = {job.on_host(path) for job in plan.jobs for paths in job.reads.values() for path in paths}
        for path in reads - self.stamps.keys() - set(cluster.travelling(plan)):
            own = None if self.config.launch.dry_run else stamp(cluster.stats_of(path))
            self.stamps[path] = own and f"{cluster.login_host}:{own}"

    def _taken(self, jobs: Sequence[Job], inputs: Mapping[str, Sequence[Input]]) -> dict[str, Taken]:
        """Returns the stages of `from_run` that a job takes, and those whose models theirs were trained from."""
        wanted = {found.stage for job in jobs for found in job.inputs}
        for stage in reversed(self._outside_stages):
            if stage.context.name in wanted:
                wanted |= {
                    found.stage for found in inputs[stage.context.name] if found.kind in MODEL_OR_ADAPTER
                }
        return {one.name: one.taken for one in self.outside if one.name in wanted}

    @property
    def _sees_these_files(self) -> bool:
        return self.config.cluster.shares_files and not self.config.launch.container

    @property
    def _leaves_this_machine(self) -> bool:
        runs = (stage.settings.run for stage in self.config.stages)
        return self.prefers_defaults and bool(
            self.config.launch.instance_type or any(run.default_instance_type for run in runs)
        )

    def _find(self, key: str, instance_type: str) -> Instance | None:
        try:
            instance = find_instance(instance_type, self.config.launch.instance)
        except UnknownInstanceError as cure:
            self.faults.append(Fault(key, "unknown instance type", str(cure), instance_type))
            return None
        unpaired = self.config.launch.env_vars.get("NEURON_LOGICAL_NC_CONFIG") == "1"
        if unpaired and instance.device_name in ("Trainium2", "Trainium3"):
            return replace(instance, cores_per_device=8)
        return instance

    def _run_instance(self) -> Instance | None:
        if self.config.launch.instance_type:
            return self._find("instance_type", self.config.launch.instance_type)
        if not self._leaves_this_machine and (detected := self.config.cluster.detect_instance()):
            return detected
        for stage in self.config.stages:
            if default := stage.settings.run.default_instance_type:
                return self._find(f"{stage.key}.run.default_instance_type", default)
        return CPU

    def _stage(
        self, config: StageConfig, instance: Instance | None, earlier: tuple[Stage[Any], ...]
    ) -> Stage[Any] | None:
        run, serves = config.settings.run, config.serves
        cpu_only = not isinstance(serves, ByDevice) and serves.cpu_only
        if run.instance_type:
            instance = self._find(f"{config.key}.run.instance_type", run.instance_type)
        elif cpu_only and instance and instance.device is not Device.CPU:
            instance = CPU
        if instance is None:
            return None
        if cpu_only:
            instance = replace(instance, device=Device.CPU, device_count=0, cores_per_device=1)
        devices = [d for d in run.runs_on if not isinstance(serves, ByDevice) or d in serves.classes]
        if instance.device not in devices:
            self.faults.append(self._wrong_device(config, instance, devices))
            return None
        stage_class = serves.classes[instance.device] if isinstance(serves, ByDevice) else serves
        context = Context(
            name=config.name,
            key=config.key,
            instance=instance,
            single_machine=self.config.cluster.single_machine and not self._leaves_this_machine,
            sees_these_files=self._sees_these_files,
            git=self.git,
            earlier=earlier,
            later=lambda: self._later(config, earlier),
            checks_memory="memory" not in self.config.launch.skip_checks,
            checks_names="names" not in self.config.launch.skip_checks,
            catalogued=self.catalogued,
        )
        stage = stage_class(config.settings, context).settled()
        self.faults += list(stage.check()) or host_refusals(stage)
        return stage

    def _later(self, config: StageConfig, earlier: tuple[Stage[Any], ...]) -> tuple[Stage[Any], ...]:
        # Their faults are reported when their turn comes.
        apart, stages = replace(self, faults=[]), earlier
        instance = apart._run_instance()
        for later in self.config.stages[self.config.stages.index(config) + 1 :]:
            stages += tuple(filter(None, [apart._stage(later, instance, stages)]))
        return stages[len(earlier) :]

    def _wrong_device(self, config: StageConfig, instance: Instance, devices: Sequence[Device]) -> Fault:
        detected = self.config.cluster.single_machine and not self.config.launch.instance_type
        return Fault(
            "instance_type",
            f"{self.config.choices.get(config.key) or config.key} runs on "
            f"{' or '.join(f'{_DEVICE_NAMES[d]} ({d})' for d in devices) or 'no device'}, but "
            f"{'this machine' if detected else instance.name} trains on {_DEVICE_NAMES[instance.device]}",
            f"Choose {'another cluster (cluster=slurm) and ' if detected else ''}an instance_type such as "
            f"{_EXAMPLE_TYPES[devices[0] if devices else Device.GPU]}",
            instance.name,
        )

    def _connect(self, stages: Sequence[Stage[Any]]) -> dict[str, tuple[Input, ...]]:
        inputs: dict[str, tuple[Input, ...]] = {}
        by_name = {stage.context.name: stage for stage in stages}
        for position, stage in enumerate(stages):
            found: list[Input] = []
            for need in stage.takes():
                taken = nearest_input(need, stages[:position])
                if taken:
                    found.append(taken)
                elif not (need.optional or stage.context.is_outside):
                    self.faults.append(_unmet(stage, need, stages[position + 1 :]))
                if taken and by_name[taken.stage].makes_an_adapter:
                    found += _base_of(taken, by_name[taken.stage], inputs[taken.stage])
            inputs[stage.context.name] = tuple(found)
        return inputs

    def _discarded_models(
        self, stages: Sequence[Stage[Any]], inputs: Mapping[str, Sequence[Input]]
    ) -> Iterator[Fault]:
        """Refuses a recipe's file that makes a stage throw away the model of the stage before it."""
        taken = {found.stage for own in inputs.values() for found in own if found.kind in MODEL_OR_ADAPTER}
        for position, stage in enumerate(stages):
            name, section = stage.context.name, stage.context.key
            offer = nearest_input(Need("model", MODEL_OR_ADAPTER), stages[:position])
            if not (offer and offer.stage not in taken and (own := stage.own_model_key())):
                continue
            key = f"{section}.{own}"
            if self.config.choices.get(section) and not is_under(key, self.config.typed):
                yield Fault(
                    key,
                    f"{self.config.choices[section]} does not start from the model of {offer.stage}, and no other "
                    "stage takes that",
                    f"To go on from it, give {name} a config that names its model as model.fallback, such as "
                    f"generic/finetune. To keep the config's own start, set {key} on the command line",
                )

    def _job(self, stage: Stage[Any], inputs: tuple[Input, ...], run_id: str) -> Job:
        launch, context = self.config.launch, stage.context
        reads: dict[str, tuple[str, ...]] = {}
        for key, value in stage.settings.leaves(context.key):
            if isinstance(value, InputPath):
                reads[key] = (*reads.get(key, ()), str(value))
        own = next(config for config in self.config.stages if config.name == context.name)
        relative = own.relative_paths
        secrets = [*secrets_in(stage.settings), *launch.secret_env]
        job = stage.job(
            Job(
                name=context.name,
                stage_class=type(stage).__name__,
                instance=context.instance,
                time_limit=stage.settings.run.time_limit,
                config=stage.settings.saved(),
                secrets=tuple(secret.variable for secret in secrets),
                inputs=inputs,
                reads=reads,
                relative_reads=tuple(path for paths in reads.values() for path in paths if path in relative),
                container=launch.container
                or for_device(self.config.cluster.default_image, context.instance.device),
                mounts=tuple(map(_mount, launch.container_mounts)),
            )
        )
        job = with_node_setup(job, launch.node_setup)
        required = dict.fromkeys(job.secrets)
        if launch.git.token and isinstance(job.code, GitCode):
            required[launch.git.token.variable] = None
        defaults = fabric_variables(job.instance) | dict(job.default_env)
        unused = job.device is Device.CPU and job.instance.device_name and not stage.cpu_only
        note = f"{job.instance.name} has {job.instance.device_name} devices, which cannot train here; it runs on CPUs."
        return replace(
            job,
            # A script can write anywhere, so a path that a later stage reads may be its unfinished work.
            requires=tuple(
                s.context.name
                for s in context.earlier
                if job.reads and s.writes_anywhere and not s.context.is_outside
            ),
            env={**job.env, **launch.plain_env},
            default_env={name: value for name, value in defaults.items() if name not in launch.env_vars},
            secrets=tuple(required),
            optional_secrets=tuple(
                dict.fromkeys(name for name in job.optional_secrets if name not in required)
            ),
            packages=tuple(dict.fromkeys(job.packages)),
            resources=(resources := resources_for(stage, job)),
            dollars_per_hour=price_of(
                replace(job, resources=resources), self.config, context.single_machine
            ).dollars_per_hour,
            hub=tuple(item for item in named_by(job) if stage.uses_hub_cache and "://" not in item.name),
            storage=job.storage and f"{job.storage.rstrip('/')}/{run_id}/{job.name}",
            notes=(*job.notes, *own.notes, *([note] if unused else [])),
        )


def _base_of(adapter: Input, maker: Stage[Any], makers_inputs: Sequence[Input]) -> list[Input]:
    """Returns the input for an adapter's base model, unless the adapter's stage merged one and keeps it itself."""
    name = "base_model" if adapter.name == "model" else "reward_base_model"
    if maker.merges_adapters and any(found.kind is Artifact.ADAPTER for found in makers_inputs):
        return []
    return [replace(base, name=name) for base in makers_inputs if base.kind is Artifact.MODEL][:1]


def _unmet(stage: Stage[Any], need: Need, later: Sequence[Stage[Any]]) -> Fault:
    name, key = stage.context.name, f"{stage.context.key}.{need.key}"
    too_late = nearest_input(need, later)
    reorder = f"put {too_late.stage} before {name}" if too_late else "list a stage that makes one before it"
    problem = f"{name} needs a {' or '.join(need.kinds)}, and no earlier stage makes one"
    if not need.key:
        return Fault("stages", problem, f"In `stages`, {reorder}; or name an earlier run in from_run")
    cure = f"Set {key}, choose a config of {name} that has one, or {reorder} in `stages`"
    return Fault(key, problem, f"{cure}. from_run=RUN takes it from an earlier run")


def _mount(text: str) -> Mount:
    parts = text.split(":")
    mode = parts.pop() if len(parts) > 1 and parts[-1] in ("ro", "rw") else "rw"
    source = absolute_path(parts[0])
    return Mount(source, parts[1] if len(parts) > 1 else source, read_only=mode == "ro")
