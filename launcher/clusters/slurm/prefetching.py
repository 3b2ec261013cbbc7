"""Has the login node fetch what the jobs need from the hub and from package indexes, before they are queued."""

import json
import sys
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from launcher.agent import contract, requirements
from launcher.agent.files import read_json
from launcher.bootstrap import prefetch
from launcher.clusters.machine import Done, Machine
from launcher.clusters.prefetch_list import prefetch_list
from launcher.clusters.slurm.settings import SlurmSettings
from launcher.plan import Plan
from launcher.rendering import to_json
from validations.errors import UsageError

_WAY_OUT = "To leave that to the jobs, add cluster.prefetch=false."
# The job's working folder is on its Python's path, and so decides what counts as installed.
_INSTALL = (
    f'cd "${contract.STAGE_DIR}" || exit; [[ ! -d code ]] || cd code; '
    f"PYTHONPATH=${{{contract.STAGE_DIR}%/*}}/{contract.RUNTIME_FILE}${{PYTHONPATH:+:$PYTHONPATH}} "
    f'exec "$0" -m {requirements.__name__}'
)


def rendered(settings: SlurmSettings, plan: Plan) -> dict[str, str]:
    """Returns the file that says what to fetch. `pre_script` is not run on a login node, and may move things."""
    jobs = plan.to_run if settings.prefetch else ()
    wanted = prefetch_list(plan, jobs)
    is_same_python = (plan.requirements or plan.install_stack) and not plan.pre_script
    installs = [job.name for job in jobs if is_same_python and not job.container]
    if not (wanted["hub"] or installs or plan.round):
        return {}
    return {prefetch.FILE: to_json(wanted | {"installs": installs, "python": plan.python})}


def fetch_ahead(machine: Machine, folders: Mapping[Path, str], secrets: Mapping[str, str]) -> None:
    """`folders` maps each run's folder here to the one on `machine`. Raises UsageError for what no job would get."""
    by_env, installs = defaultdict[str, list[str]](list), dict[tuple[str, str, str], str]()
    for here, there in folders.items():
        wanted = read_json(here / prefetch.FILE)
        env = json.dumps(wanted.get("env"))
        if wanted.get("hub"):
            by_env[env].append(there)
        for stage in wanted.get("installs", ()):
            lines = json.dumps(read_json(here / stage / requirements.FILE))
            installs.setdefault((wanted["python"], env, lines), f"{there}/{stage}")
    for (python, env, _), stage_dir in installs.items():
        variables = {**json.loads(env), **secrets, contract.STAGE_DIR: stage_dir}
        _judge_install(machine.run(["bash", "-c", _INSTALL, python], variables, _announce_install))
    for env, run_dirs in by_env.items():
        variables = {**json.loads(env), **secrets, "PYTHONPATH": f"{run_dirs[0]}/{contract.RUNTIME_FILE}"}
        done = machine.run([machine.python, "-m", prefetch.__name__, *run_dirs], variables, _relay)
        if done.status == prefetch.REFUSED:
            raise UsageError(f"{done.output.strip()}. Nothing was submitted. {_WAY_OUT}")
        if done.status:
            _relay(f"warning: fetching ahead has failed, so the jobs will try: {_last_lines(done, 1)}\n")


def _relay(line: str) -> None:
    if line.startswith(("Fetching ", "warning: ")) or "so the job streams it" in line:
        sys.stderr.write(line)


def _announce_install(line: str) -> None:
    if line.startswith("installing the requirements"):
        sys.stderr.write(line.replace("i", "I", 1))


def _judge_install(done: Done) -> None:
    if "No solution found" in done.errors:
        said = " ".join(
            done.errors[done.errors.index("No solution found") :].partition("\nerror: ")[0].split()
        )
        raise UsageError(f"requirements: they cannot be installed. {said} Nothing was submitted. {_WAY_OUT}")
    if done.status:
        _relay(
            f"warning: the requirements were not installed ahead, so the jobs will try: {_last_lines(done, 3)}\n"
        )


def _last_lines(done: Done, count: int) -> str:
    return " ".join(line.strip() for line in done.errors.splitlines()[-count:])
