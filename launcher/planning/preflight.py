"""Checks before a submission what can be seen from this machine: paths, records, the Python, a gated model's token.

A dry run looks only for the paths, and notes all checks in the run's folder, for the verb `submit`.
"""

import glob
import json
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import asdict, replace
from typing import Any

from launcher.plan import GitCode, Job, Plan
from launcher.planning import site_checks
from launcher.planning.check import Check, Failure
from launcher.planning.schema import Config
from launcher.rendering import to_json
from launcher.runs.run import Run
from launcher.runs.sources import named_paths
from launcher.runs.stamps import stamp_of
from launcher.settings import dotted
from launcher.settings.data_source import is_hub_name
from launcher.settings.external import BY_DATA_SOURCE
from launcher.settings.kinds import Device
from launcher.stages.base import any_class
from launcher.stages.model_configs import cached_snapshot, holds_a_model, hub_home
from launcher.stages.node_setup import Command
from validations.errors import Fault, UsageError, refuse

CHECKS_FILE = "checks.json"
KINDS = ("paths", "data", "token", "python")

_PATHS_OR_HUB_NAMES = (
    *("data.train_dir", "data.val_dir", "model.data.train_dir", "model.data.val_dir"),
    "model.hf_model_name_or_path",
)
_TOKENIZING_KEYS = (
    *("hf_model_name_or_path", "revision", "trust_remote_code", "do_finetune", "config_overrides"),
    *("tokenizer", "max_context_width", "fit_context_width", "peft", "data"),
)
_OTHER_WAYS_TO_THE_HUB = ("HF_HOME", "HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_TOKEN_PATH", "HF_ENDPOINT")


def checks_of(config: Config, plan: Plan) -> list[Check]:
    checks = (check for job in plan.jobs for check in _checks_of_job(config, plan, job))
    return [check for check in checks if check.kind not in config.launch.skip_checks]


def saved(checks: Iterable[Check]) -> dict[str, str]:
    listed = list(map(asdict, checks))
    return {CHECKS_FILE: to_json({"format": 1, "checks": listed})} if listed else {}


def before_launch(planned: Iterable[tuple[Config, Plan]]) -> list[str]:
    """Runs the checks of these plans. Raises the faults together, and returns the warnings."""
    secrets, checks = dict[str, str](), list[Check]()
    for config, plan in planned:
        secrets.update((secret.variable, secret.value) for secret in config.secrets())
        found = checks_of(config, plan)
        checks += _for_a_dry_run(config, found) if config.launch.dry_run else found
    return _perform(checks, secrets, "skip_checks=")


def before_submit(runs: Iterable[Run], skipped: Collection[str] = ()) -> list[str]:
    """Runs the checks that a dry run has saved. Raises the faults together, and returns the warnings."""
    checks: list[Check] = []
    for run in runs:
        _require_unchanged_files(run)
        file = run.folder / CHECKS_FILE
        try:
            listed = json.loads(file.read_bytes())["checks"] if file.exists() else []
            checks += (Check(**check) for check in listed)
        except (OSError, ValueError, LookupError, TypeError) as error:
            cure = "Delete it to submit without its checks"
            raise UsageError(f"{file} is damaged ({error}). {cure}.") from None
    return _perform((check for check in checks if check.kind not in skipped), {}, "--skip-checks ")


def _require_unchanged_files(run: Run) -> None:
    """Refuses a run that takes over the work of another, if a file that went into that work has changed since."""
    for stage in (
        stage for stage in run.record.stages if stage.name in run.record.taken and not run.job_ids()
    ):
        for path, stamp in stage.fingerprint.files.items():
            # A stamp with a host in front is of a file on the cluster.
            if stamp and ":" not in stamp and stamp_of(path) not in (stamp, None):
                raise UsageError(
                    f"{path} has changed since {run.folder.name} was planned, and its stage {stage.name} would "
                    "build on the old contents. Launch again."
                )


def _for_a_dry_run(config: Config, checks: Iterable[Check]) -> Iterator[Check]:
    """Keeps only the checks of paths, which take no time. Only missing data for a local run is refused."""
    for check in checks:
        if check.kind != "paths" or "host" in check.details:
            continue
        if config.cluster_name != "local":
            yield replace(check, doubt=check.doubt or "it may exist only on the cluster")
        elif check.key.endswith((".train_dir", ".val_dir")):
            yield check
        else:
            yield replace(check, doubt=check.doubt or "it is needed only once the run is submitted")


def _checks_of_job(config: Config, plan: Plan, job: Job) -> Iterator[Check]:
    launch, shares_files = config.launch, config.cluster.shares_files
    # Back ends that do not share this machine's files check for themselves what they ship or mount.
    for key, paths in job.reads.items() if shares_files else ():
        for path in paths:
            place = {"here": job.on_host(path), "is_model": key in job.model_folders}
            yield Check("paths", key, path, _who_may_make(config, plan, job, path), place)
    section = next(stage.key for stage in config.stages if stage.name == job.name)
    if config.cluster.login_host:
        yield from _paths_there(config, plan, job, section)
    yield from _interpreter(config, plan, job)
    yield from _vllm_interpreter(config, plan, job, section)
    for key in _PATHS_OR_HUB_NAMES:
        # `data/a.cvs` has the form of a hub name. With a folder `data` here, it is more likely a slip.
        name = dotted.get(job.config, key)
        if isinstance(name, str) and is_hub_name(name) and os.path.isdir(os.path.dirname(name)):
            here = {"here": os.path.abspath(name)}
            yield Check("paths", f"{section}.{key}", name, "it will be looked for on the hub", here)
    for key, records in job.records.items():
        for name, path in _places(records["source"]).items():
            if path in job.reads.get(f"{key}.{name}", ()):
                details = {
                    **records,
                    "here": job.on_host(path),
                    "side": name,
                    "strict": _is_strict(plan, job),
                }
                if str(dotted.get(job.config, "grpo.function")).endswith(BY_DATA_SOURCE):
                    details["needs_rules"] = True
                yield Check("data", f"{key}.{name}", path, _who_may_write(config, plan, job), details)
        if forecast := _forecast_details(config, plan, job, key):
            name, path = next(iter(_places(records["source"]).items()))
            name = "mixture" if name.startswith("mixture.") else name
            yield Check("data", f"{key}.{name}", path, _who_may_write(config, plan, job), forecast)
    for key, name in job.gated.items():
        has_own_way = any(variable in job.env for variable in _OTHER_WAYS_TO_THE_HUB)
        # A login node may have a token of its own, and finds that out as it fetches the model.
        has_own_way |= bool(config.cluster.login_host)
        if not has_own_way and "HF_TOKEN" not in json.dumps(config.cluster.settings.saved()):
            doubt = "pre_script may give it one" if launch.pre_script else ""
            yield Check("token", key, name, doubt, {"shares_files": shares_files})


def _paths_there(config: Config, plan: Plan, job: Job, section: str) -> Iterator[Check]:
    host, travelling = config.cluster.login_host, config.cluster.travelling(plan)
    common = {"host": host, "is_ambiguous": config.cluster.settings.send_inputs is None}
    for key, path in ((key, path) for key, paths in job.reads.items() for path in paths):
        is_model, travels = key in job.model_folders, path in travelling
        details = {"here": job.on_host(path), "is_model": is_model, "travels": travels}
        if travels and is_model and os.path.exists(path):
            yield Check("paths", key, path, "", details)
        yield Check("paths", key, path, _who_may_write(config, plan, job), common | details)
    is_script = "script_args" in job.config and not job.container
    script = None if job.code or job.container else job.config.get("entry_script")
    never_travelling = [
        ("git.repo_url_or_path", job.code.url if isinstance(job.code, GitCode) else None),
        ("container", job.container),
        *(("container_mounts", mount.source) for mount in job.mounts),
        (f"{section}.entry_script", script),
        *(
            (f"{section}.script_args", path)
            for path in named_paths(job)
            if is_script and os.path.exists(path)
        ),
    ]
    for key, named in never_travelling:
        if named and named.startswith("/"):
            yield Check("paths", key, named, _who_may_write(config, plan, job), {"host": host, "here": named})
    if job.storage:
        exp_dir = job.storage.rsplit("/", 2)[0]
        yield Check(
            "paths", "exp_manager.exp_dir", exp_dir, "", {"host": host, "here": exp_dir, "is_written": True}
        )


def _interpreter(config: Config, plan: Plan, job: Job) -> Iterator[Check]:
    """Checks the Python of a job that waits in a queue, unless something may change it on the node."""
    cluster = config.cluster
    is_in_sight = cluster.login_host or (cluster.shares_files and not cluster.single_machine)
    if is_in_sight and not (job.container or plan.pre_script or {"PATH", "PYTHONPATH"} & job.env.keys()):
        installs = plan.install_stack or plan.requirements or config.launch.node_setup
        # A shell script may not use the Python at all.
        of_a_script = ["torch"] if "torch" in job.packages and job.command[0] != "bash" else []
        details = {
            "host": cluster.login_host,
            "packages": [] if installs else job.needed_packages or of_a_script,
            "oldest": [3, 11 if job.needed_packages else 9],
        }
        yield Check("python", "python", plan.python, "", details)


def _vllm_interpreter(config: Config, plan: Plan, job: Job, section: str) -> Iterator[Check]:
    for key in ("grpo.vllm.python", "ppo.vllm.python"):
        if not str(path := dotted.get(job.config, key)).startswith("/"):
            continue
        details = {"here": job.on_host(path), "is_program": True}
        if host := config.cluster.login_host:
            details["host"] = host
        if host or config.cluster.shares_files:
            yield Check("paths", f"{section}.{key}", path, _who_may_make(config, plan, job, path), details)


def _is_strict(plan: Plan, job: Job) -> bool:
    """Says whether unused columns are refused. A resumed run is past that, and a reward function may read any."""
    return not (plan.round or dotted.get(job.config, "grpo.function"))


def _places(source: Mapping[str, Any]) -> dict[str, str]:
    """Returns the locations in a data section by their keys, the training data first."""
    parts = {f"mixture.{name}.path": part["path"] for name, part in source.get("mixture", {}).items()}
    places = {"train_dir": source["train_dir"], **parts, "val_dir": source["val_dir"]}
    return {key: path for key, path in places.items() if path}


def _forecast_details(config: Config, plan: Plan, job: Job, key: str) -> dict[str, Any] | None:
    """Returns what decides which records are cut or dropped, if all lie in files. A sweep's points share it."""
    records, trains = job.records[key], key.endswith(".model.data")
    source = dict(records["source"])
    places = _places(source)
    is_local = all(path in job.reads.get(f"{key}.{name}", ()) for name, path in places.items())
    if not is_local or not places.keys() - {"val_dir"} or not (trains or records.get("drops_empty_text")):
        return None
    if plan.round and not config.cluster.shares_files:
        return None  # The stage may have a checkpoint, which cannot be seen from here.
    here = {name: job.on_host(path) for name, path in places.items()}
    details: dict[str, Any] = {"forecast": key, "shape": records["shape"], "source": source, "here": here}
    if not trains:
        return details
    if "ppo" in job.config or job.device is Device.TRAINIUM:
        source["val_share"] = 0
    model = {name: value for name, value in job.config["model"].items() if name in _TOKENIZING_KEYS}
    for name in ("hf_model_name_or_path", "tokenizer"):
        model[name] = model.get(name) and job.on_host(model[name])
    if template := model["data"]["chat_template"]:
        model["data"] = {**model["data"], "chat_template": job.on_host(template)}
    for options in (job.config.get(section, {}) for section in ("rm", "dpo", "grpo", "ppo")):
        details |= {
            name: options[name] for name in ("apply_chat_template", "max_new_tokens") if name in options
        }
    details["imitates_pairs"] = "dpo" in job.config and not plan.round
    if plan.round:
        details["model_key"] = f"{key.removesuffix('.data')}.hf_model_name_or_path"
        details["checkpoints"] = str(plan.run_dir / job.name / "checkpoints")
    return {**details, "model": model, "strict": _is_strict(plan, job)}


def _who_may_make(config: Config, plan: Plan, job: Job, path: str) -> str:
    in_image = "the image may hold it" if job.container and not job.is_mounted(path) else ""
    return _who_may_write(config, plan, job) or in_image


def _who_may_write(config: Config, plan: Plan, job: Job) -> str:
    launch = config.launch
    scripts = (stage.name for stage in config.stages if any_class(stage.serves).writes_anywhere)
    makers = {
        **{f"the stage {name}": name in job.depends_on for name in scripts},
        "the job that this one waits for": plan.after,
        "pre_script": launch.pre_script,
        "node_setup": any(isinstance(step, Command) for step in launch.node_setup),
        "post_script": launch.post_script and job.depends_on,
    }
    return next((f"{name} may make it" for name, is_there in makers.items() if is_there), "")


def _perform(checks: Iterable[Check], secrets: Mapping[str, str], switch: str) -> list[str]:
    faults, warnings = list[Fault](), []
    for check in {repr(check): check for check in checks}.values():
        forecast = check.details.get("forecast")
        if forecast and any(fault.key.startswith(forecast) for fault in faults):
            continue
        if failure := _failure(check, secrets):
            problem, cure = failure.problem, failure.cure
            if check.doubt or not failure.is_certain:
                doubted = f"{problem}, but {check.doubt}" if check.doubt else problem
                warnings.append(str(Fault(check.key, doubted, "", check.subject)))
            else:
                faults.append(Fault(check.key, problem, f"{cure}, add {switch}{check.kind}", check.subject))
    refuse(faults)
    return list(dict.fromkeys(warnings))


def _failure(check: Check, secrets: Mapping[str, str]) -> Failure | None:
    if "forecast" in check.details:
        return _forecast(check.details)
    if check.kind == "token":
        token = secrets.get("HF_TOKEN") or os.environ.get("HF_TOKEN")
        return _check_token(check.subject, token, check.details["shares_files"])
    if check.kind == "python":
        return site_checks.check_interpreter(check)
    if "host" in check.details:
        return site_checks.check_path_there(check)
    return _check_path(check) if check.kind == "paths" else _check_records(check.details)


def _check_path(check: Check) -> Failure | None:
    path = check.details["here"]
    where = "here" if path == check.subject else f"here, as {path}"
    if not _exists(path):
        return Failure(f"does not exist {where}", "Check the path. If only the nodes have it")
    if check.details.get("is_program") and not (os.path.isfile(path) and os.access(path, os.X_OK)):
        return Failure(
            f"is no program {where}", "Name the environment's bin/python. If the nodes have it there"
        )
    if check.details.get("is_model") and not holds_a_model(path):
        cure = "Name the folder of a model, an adapter or a checkpoint, such as a run's training/output"
        return Failure(f"holds no config.json {where}", f"{cure}. If only the nodes have it")
    return None


def _check_records(details: Mapping[str, Any]) -> Failure | None:
    from launcher.planning.data.forecast import problem_in_first_records
    from launcher.planning.data.reward_sources import source_without_rule

    path = details["here"]
    problem = _exists(path) and problem_in_first_records(details)
    if _exists(path) and not problem and details.get("needs_rules"):
        problem = source_without_rule(details)
    return Failure(problem.rstrip("."), "To submit all the same") if problem else None


def _forecast(details: Mapping[str, Any]) -> Failure | None:
    from launcher.planning.data.forecast import problem_in

    if not all(map(_exists, details["here"].values())):
        return None
    if (problem := problem_in(details["forecast"], details)) is None:
        return None
    return Failure(problem.text.rstrip("."), "To leave this check to the job", problem.is_certain)


def _exists(path: str) -> bool:
    return os.path.exists(path) or any(glob.iglob(path, recursive=True))


def _check_token(name: str, token: str | None, shares_files: bool) -> Failure | None:
    token_file = os.environ.get("HF_TOKEN_PATH") or hub_home() / "token"
    if shares_files and cached_snapshot(name, None):
        return None
    if token:
        return site_checks.check_access(name, token)
    if shares_files and os.path.isfile(token_file):
        return None
    terms = f"Accept its terms at https://huggingface.co/{name} and export HF_TOKEN"
    return Failure("is gated, and the job has no token", f"{terms}. If the nodes have the model or a token")
